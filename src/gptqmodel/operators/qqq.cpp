#include "gptqmodel/operators/foreign_call.hpp"

namespace bitkiln::torch_ops::gptqmodel {
namespace {

// The rows go back to fp16, as they do in a layer. C, workspace and the rest serve the original.
void qqq_gemm(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  auto [a, words, c, d, row_scales, channel_scales, group_scales, workspace] = std::array{
      TorchTensor::take(stack[0]), TorchTensor::take(stack[1]), TorchTensor::take(stack[2]),
      TorchTensor::take(stack[3]), TorchTensor::take(stack[4]), TorchTensor::take(stack[5]),
      TorchTensor::take(stack[6]), TorchTensor::take(stack[7])};
  const int64_t columns = 16 * extent(words, 0, "B");
  const int64_t channels = extent(words, 1, "B") / 2;
  if (extent(words, 1, "B") % 128 != 0) {
    fail("B is {}, but its rows are made of runs of 128", words.describe());
  }
  Foreign matrix(columns, channels, words.device());
  matrix.expect(words, "B", {DType::kI32}, {-1, -1});
  matrix.expect(a, "A", {DType::kI8}, {-1, columns});
  matrix.expect(row_scales, "s1", {DType::kF32}, {a.shape()[0], 1});
  matrix.product.channel_factors =
      matrix.vector(channel_scales, channels, ChannelOrder::kOf32, "s2");
  if (is_given(group_scales)) {
    matrix.set_codes(CodeOrder::kQqq, 4, 8, words);
    matrix.expect(group_scales, "s3", {DType::kF16}, {-1, channels});
    matrix.set_groups_from(group_scales, "s3");
    matrix.set_scales(group_scales, ChannelOrder::kOf64, "s3");
    matrix.product.format.record.rounds_to_int8 = true;
  } else {
    matrix.set_codes(CodeOrder::kQqqSigned, 4, 8, words);
    matrix.product.channel_gain = 16;  // the code is the top half of an int8
  }
  TorchTensor x = a.times(row_scales).converted_to(DType::kF16);
  matrix.multiply_into(x, "A", d, "D");
}

const StandIn kQqq("qqq", [] {
  define("gptqmodel_qqq",
         {{"qqq_gemm(Tensor A, Tensor B, Tensor(a!) C, Tensor(a!) D, Tensor s1, Tensor s2, "
           "Tensor s3, Tensor(a!) workspace, int thread_k=-1, int thread_n=-1, int sms=-1, "
           "int max_par=8) -> ()",
           qqq_gemm}});
});

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
