#include <string>

#include "gptqmodel/operators/foreign_call.hpp"

// Both Marlin extensions, which must agree on the packed weight.
namespace bitkiln::torch_ops::gptqmodel {
namespace {

void gptq_marlin_repack(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const TorchTensor words = TorchTensor::take(stack[0]);
  const TorchTensor perm = TorchTensor::take(stack[1]);
  Foreign matrix(to<int64_t>(stack[2]), to<int64_t>(stack[3]), words.device());
  matrix.set_gptq_codes(words, to<int64_t>(stack[4]), "b_q_weight");
  stack[0] = matrix.prepack(perm).release();
}

void awq_marlin_repack(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor words = TorchTensor::take(stack[0]);
  Foreign matrix(to<int64_t>(stack[1]), to<int64_t>(stack[2]), words.device());
  matrix.set_awq_codes(words, to<int64_t>(stack[3]), "b_q_weight");
  stack[0] = matrix.prepack({}).release();
}

// Sums are always in fp32, and in a fixed order, whatever the flags permit. With is_k_full, g_idx
// says nothing new.
void gemm(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor a = TorchTensor::take(stack[0]);
  TorchTensor c = TorchTensor::take_optional(stack[1]);
  TorchTensor words = TorchTensor::take(stack[2]);
  TorchTensor bias = TorchTensor::take_optional(stack[3]);
  TorchTensor scales = TorchTensor::take(stack[4]);
  const TorchTensor global_scale = TorchTensor::take_optional(stack[5]);
  TorchTensor zeros = TorchTensor::take_optional(stack[6]);
  const TorchTensor g_idx = TorchTensor::take_optional(stack[7]);
  TorchTensor perm = TorchTensor::take_optional(stack[8]);
  const std::array scratch{TorchTensor::take(stack[9]), TorchTensor::take_optional(stack[18]),
                           TorchTensor::take_optional(stack[19])};
  const CodeType type(to<int64_t>(stack[10]), "b_q_type_id");
  const auto channels = to<int64_t>(stack[12]);
  const auto columns = to<int64_t>(stack[13]);
  if (const auto rows = to<int64_t>(stack[11]); extent(a, 0, "a") != rows) {
    fail("a is {}, but size_m is {}", a.describe(), rows);
  }
  if (is_given(global_scale)) fail("global_scale is for FP4 codes, which this does not take");
  if (to<bool>(stack[17])) fail("is_zp_float is set, but zero points must be integers");
  if (is_given(g_idx) != is_given(perm)) fail("g_idx and perm must be given together");
  if (is_given(perm) && !to<bool>(stack[14])) {
    fail("is_k_full is not set, but with act-order every group must be whole");
  }
  if (is_given(zeros) && type.zero_point != 0) fail("b_zeros needs the type uint4 or uint8");

  Foreign matrix(columns, channels, words.device());
  matrix.set_prepacked_codes(words, type.bits, type.zero_point, "b_q_weight");
  matrix.set_groups_from(scales, "b_scales");
  matrix.set_scales(scales, matrix.groups() > 1 ? ChannelOrder::kOf64 : ChannelOrder::kOf32,
                    "b_scales");
  if (is_given(zeros)) matrix.set_awq_zero_points(zeros, ChannelOrder::kOf64, "b_zeros");
  if (is_given(bias)) {
    matrix.product.bias = matrix.vector(bias, channels, ChannelOrder::kOf32, "b_bias");
  }
  if (is_given(perm)) {
    matrix.expect(perm, "perm", {DType::kI32}, {columns});
    matrix.product.sources = static_cast<const int*>(perm.data());
  }
  if (c) matrix.multiply_into(a, "a", c, "c");
  stack[0] = c ? c.release() : matrix.multiply(a, "a").release();
}

// The multiplication takes what it needs from torch's allocator.
void marlin_scratch_sizes(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const TorchTensor a = TorchTensor::take(stack[0]);
  stack[0] = stack[1] = from(int64_t{0});
}

void define_for(std::string_view type) {
  const std::string schema = text(
      "gptq_marlin_gemm_{}(Tensor a, Tensor? c, Tensor b_q_weight, Tensor? b_bias, "
      "Tensor b_scales, Tensor? global_scale, Tensor? b_zeros, Tensor? g_idx, Tensor? perm, "
      "Tensor workspace, int b_q_type_id, int size_m, int size_n, int size_k, bool is_k_full=True, "
      "bool use_atomic_add=False, bool use_fp32_reduce=False, bool is_zp_float=False, "
      "Tensor? c_tmp=None, Tensor? a_tmp=None) -> Tensor",
      type);
  define(text("gptqmodel_marlin_{}", type).c_str(),
         {{schema.c_str(), gemm},
          {"gptq_marlin_repack(Tensor b_q_weight, Tensor perm, int size_k, int size_n, "
           "int num_bits) -> Tensor",
           gptq_marlin_repack},
          {"awq_marlin_repack(Tensor b_q_weight, int size_k, int size_n, int num_bits) -> Tensor",
           awq_marlin_repack},
          {"marlin_scratch_sizes(Tensor a, int size_m, int size_k, bool use_fp32_reduce, "
           "bool has_act_order) -> (int, int)",
           marlin_scratch_sizes}});
}

const StandIn kForHalves("marlin_fp16", [] { define_for("fp16"); });
const StandIn kForBfloats("marlin_bf16", [] { define_for("bf16"); });

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
