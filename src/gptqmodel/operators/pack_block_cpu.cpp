#include "base/error.hpp"
#include "gptqmodel/operators/stand_in.hpp"
#include "torch/c_api.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln::torch_ops::gptqmodel {
namespace {

constexpr int64_t kWordBits = 32;

// pack_gptq widens 16-bit floats as it reads them, so those need no copy.
Operand matrix(TorchTensor tensor, std::string_view name) {
  check_on_cpu(tensor, name);
  if (tensor.shape().size() != 2) fail("{} is {}, but must be a matrix", name, tensor.describe());
  return Operand(is_float(tensor.dtype()) ? std::move(tensor) : tensor.converted_to(DType::kF32));
}

Operand integers(const TorchTensor& tensor, std::string_view name) {
  check_on_cpu(tensor, name);
  return Operand(tensor.converted_to(DType::kI32));
}

Operand words(int64_t rows, int64_t columns) {
  return Operand(TorchTensor::empty(std::array{rows, columns}, DType::kI32, {BITKILN_CPU, 0}));
}

// block_in and threads are hints, and torch's threads do better.
void pack_block_cpu(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  std::array tensors{TorchTensor::take(stack[0]), TorchTensor::take(stack[1]),
                     TorchTensor::take(stack[2]), TorchTensor::take(stack[3])};
  const auto bits = to<int64_t>(stack[4]);
  if (bits != 2 && bits != 3 && bits != 4 && bits != 8) {
    fail("bits is {}; expected 2, 3, 4 or 8", bits);
  }
  if (const auto word_bits = to<int64_t>(stack[5]); word_bits != kWordBits) {
    fail("word_bits is {}; expected {}", word_bits, kWordBits);
  }
  const Operand weight = matrix(std::move(tensors[0]), "weight");
  const Operand scales = matrix(std::move(tensors[1]), "scales");
  Operand qweight = words(ceil_div(weight.shape()[1] * bits, kWordBits), weight.shape()[0]);
  Operand qzeros = words(scales.shape()[0], ceil_div(weight.shape()[0] * bits, kWordBits));
  const bitkiln_threads threads = threads_for_c_api();
  if (bitkiln_pack_gptq(weight, scales, integers(tensors[2], "zeros"),
                        integers(tensors[3], "g_idx"), static_cast<int32_t>(bits), /*planar=*/0,
                        &threads, qweight, qzeros) != BITKILN_OK) {
    fail("{}", bitkiln_last_error());
  }
  stack[0] = qweight.release();
  stack[1] = qzeros.release();
}

const StandIn kPackBlockCpuStandIn("pack_block_cpu", [] {
  define("gptqmodel",
         {{"pack_block_cpu(Tensor weight, Tensor scales, Tensor zeros, Tensor g_idx, int bits, "
           "int word_bits, int block_in, int threads) -> (Tensor, Tensor)",
           pack_block_cpu}});
});

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
