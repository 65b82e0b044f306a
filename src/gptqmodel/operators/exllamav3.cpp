#include <algorithm>

#include "gptqmodel/operators/foreign_call.hpp"

// The operators of EXL3 that know its trellis. The others are a few of torch's, in the Python
// package.
namespace bitkiln::torch_ops::gptqmodel {
namespace {

constexpr int64_t kSide = trellis::kTileSide;

cuda::ForeignFormat trellis_format(StableIValue bits, StableIValue mcg, StableIValue mul1) {
  const auto width = to<int64_t>(bits);
  if (width < 1 || width > 8) fail("K is {}, but codes have 1 to 8 bits", width);
  if (to<bool>(mcg) && to<bool>(mul1)) fail("mcg and mul1 are both set; there is one codebook");
  cuda::ForeignFormat format{CodeOrder::kTrellis};
  format.record.element = to<bool>(mcg)    ? Element::kTrellisMcg
                          : to<bool>(mul1) ? Element::kTrellisMul1
                                           : Element::kTrellis3Inst;
  format.record.bits = static_cast<int>(width);
  return format;
}

Foreign trellis_matrix(TorchTensor& tiles, const cuda::ForeignFormat& format) {
  if (tiles.shape().size() != 3) {
    fail("the trellis is {}, but must have three dimensions", tiles.describe());
  }
  Foreign matrix(kSide * tiles.shape()[0], kSide * tiles.shape()[1], tiles.device());
  matrix.expect(tiles, "the trellis", {DType::kI16}, {-1, -1, kSide * format.record.bits});
  matrix.product.format = format;
  matrix.set_codes(CodeOrder::kTrellis, format.record.bits, 0, tiles);
  return matrix;
}

void expect_contiguous(const TorchTensor& output, std::string_view name) {
  if (!output.is_contiguous()) fail("{}, {}, is not contiguous", name, output.describe());
}

void reconstruct(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor dense = TorchTensor::take(stack[0]);
  TorchTensor tiles = TorchTensor::take(stack[1]);
  const Foreign matrix = trellis_matrix(tiles, trellis_format(stack[2], stack[3], stack[4]));
  expect_contiguous(dense, "unpacked");
  matrix.expect(dense, "unpacked", {DType::kF16},
                {matrix.product.matrix.columns, matrix.product.matrix.channels});
  matrix.expand(dense.data(), dense.dtype());
}

// torch multiplies a tensor on any device by one of these.
TorchTensor scalar(float value) {
  TorchTensor tensor = TorchTensor::empty({}, DType::kF32, {BITKILN_CPU, 0});
  *static_cast<float*>(tensor.data()) = value;
  return tensor;
}

// The kernels write x's type. Results that overflowed float16 are taken from a second product,
// scaled down, since callers ask for float32 where they expect such results.
void restore_overflows(Foreign& matrix, TorchTensor& x, const TorchTensor& svh,
                       const TorchTensor& bias, const TorchTensor& y) {
  constexpr float kHeadroom = 0x1p28F;  // takes float16's largest number to a normal one
  const auto scaled_down = [&](const TorchTensor& vector) {
    return vector ? vector.converted_to(DType::kF32).times(scalar(1 / kHeadroom)) : TorchTensor{};
  };
  TorchTensor small_svh = scaled_down(svh);
  TorchTensor small_bias = scaled_down(bias);
  cuda::ForeignProduct& product = matrix.product;
  const int channels = product.matrix.channels;
  product.output_scales = matrix.vector(small_svh, channels, ChannelOrder::kPlain, "svh");
  if (bias) product.bias = matrix.vector(small_bias, channels, ChannelOrder::kPlain, "bias");
  const TorchTensor small = TorchTensor::empty(y.shape(), DType::kF32, y.device());
  matrix.multiply_into(x, "x", small, "y");
  y.copy_from(y.with_infinities_replaced_by(small.times(scalar(kHeadroom))));
}

void bc_linear_exl3_run(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  auto [tiles, suh, svh, bias, scratch, x, y] =
      std::array{TorchTensor::take(stack[0]), TorchTensor::take(stack[1]),
                 TorchTensor::take(stack[2]), TorchTensor::take_optional(stack[4]),
                 TorchTensor::take(stack[7]), TorchTensor::take(stack[8]),
                 TorchTensor::take(stack[9])};
  Foreign matrix = trellis_matrix(tiles, trellis_format(stack[3], stack[5], stack[6]));
  cuda::ForeignProduct& product = matrix.product;
  const int columns = product.matrix.columns;
  const int channels = product.matrix.channels;
  if (columns % product.kHadamardBlock != 0 || channels % product.kHadamardBlock != 0) {
    fail("the trellis has {} inputs and {} outputs, but both must be multiples of {}", columns,
         channels, product.kHadamardBlock);
  }
  product.input_scales = matrix.vector(suh, columns, ChannelOrder::kPlain, "suh");
  product.output_scales = matrix.vector(svh, channels, ChannelOrder::kPlain, "svh");
  if (bias) product.bias = matrix.vector(bias, channels, ChannelOrder::kPlain, "bias");
  matrix.multiply_into(x, "x", y, "y");
  if (x.dtype() == DType::kF16 && y.dtype() != DType::kF16) {
    restore_overflows(matrix, x, svh, bias, y);
  }
}

// temp_edges has room for the costs too.
void quantize_tiles(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  constexpr int64_t kStates = cuda::TrellisSearch::kStates;
  auto [weights, values, states, costs, edges] = std::array{
      TorchTensor::take(stack[0]), TorchTensor::take(stack[1]), TorchTensor::take(stack[2]),
      TorchTensor::take(stack[3]), TorchTensor::take(stack[4])};
  const cuda::ForeignFormat format = trellis_format(stack[5], stack[6], stack[7]);
  const int64_t tiles = extent(weights, 0, "input_tiles");
  if (!std::in_range<int>(tiles)) fail("input_tiles is {}, which is too many", weights.describe());
  expect_contiguous(values, "output_tiles");
  expect_contiguous(states, "output_indices");
  expect_contiguous(edges, "temp_edges");
  const Foreign tile(kSide, kSide, weights.device());
  tile.expect(weights, "input_tiles", {DType::kF32}, {tiles, kStates});
  tile.expect(values, "output_tiles", {DType::kF32}, {tiles, kStates});
  tile.expect(states, "output_indices", {DType::kI16}, {tiles, kStates});
  cuda::TrellisSearch job{static_cast<const float*>(weights.data()),
                          static_cast<float*>(values.data()),
                          static_cast<uint16_t*>(states.data()),
                          static_cast<char*>(edges.data()),
                          static_cast<int>(tiles),
                          0,
                          format.record.bits};
  tile.expect(edges, "temp_edges", {DType::kI16}, {-1, kStates, job.overlaps()});
  if (edges.size() == 0 || reinterpret_cast<uintptr_t>(edges.data()) % 4 != 0) {
    fail("temp_edges, {}, is empty or not aligned to 4 bytes", edges.describe());
  }
  job.task_count =
      static_cast<int>(std::min<int64_t>(tiles, 2 * edges.size() / job.scratch_bytes()));
  api::bitkiln_private_foreign.search_trellis(format, {job, {}, {}, false},
                                              context_of(weights.device()));
}

const StandIn kExllamaV3("exllamav3", [] {
  define("gptqmodel_exllamav3",
         {{"quantize_tiles(Tensor input_tiles, Tensor(a!) output_tiles, Tensor(b!) output_indices, "
           "Tensor(c!) temp_costs, Tensor(d!) temp_edges, int K, bool mcg, bool mul1) -> ()",
           quantize_tiles},
          {"reconstruct(Tensor(a!) unpacked, Tensor packed, int K, bool mcg, bool mul1) -> ()",
           reconstruct},
          {"bc_linear_exl3_run(Tensor trellis, Tensor suh, Tensor svh, int K, Tensor? bias, "
           "bool mcg, bool mul1, Tensor(a!) xh, Tensor x, Tensor(b!) y) -> ()",
           bc_linear_exl3_run}});
});

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
