#include <algorithm>
#include <vector>

#include "gptqmodel/operators/foreign_call.hpp"

// AWQ's three layouts. None is prepacked, so each call arranges the codes anew.
namespace bitkiln::torch_ops::gptqmodel {
namespace {

constexpr int64_t kBits = 4;
constexpr int64_t kPerWord = 8;

// Three arguments: kernel, scaling_factors and zeros.
struct Stored {
  TorchTensor words;
  TorchTensor scales;
  TorchTensor zeros;

  static Stored take(const StableIValue* stack) {
    return {TorchTensor::take(stack[0]), TorchTensor::take(stack[1]), TorchTensor::take(stack[2])};
  }

  Foreign as_gemm() {
    Foreign matrix(extent(words, 0, "kernel"), extent(words, 1, "kernel") * kPerWord,
                   words.device());
    matrix.set_awq_codes(words, kBits, "kernel");
    matrix.set_groups_from(scales, "scaling_factors");
    matrix.set_scales(scales, ChannelOrder::kPlain, "scaling_factors");
    matrix.set_awq_zero_points(zeros, ChannelOrder::kPlain, "zeros");
    return matrix;
  }

  // All three have a row for each output.
  Foreign as_gemv(int64_t group_size) {
    const int64_t channels = extent(words, 0, "kernel");
    Foreign matrix(extent(words, 1, "kernel") * kPerWord, channels, words.device());
    words = words.transposed();
    matrix.set_gptq_codes(words, kBits, "kernel, transposed,");
    matrix.set_group_size(group_size);
    const int64_t zero_words =
        std::max(extent(zeros, 1, "zeros"), ceil_div(matrix.groups(), kPerWord));
    matrix.expect(zeros, "zeros", {DType::kI32}, {channels, zero_words});
    matrix.expect(scales, "scaling_factors", {DType::kF16, DType::kBF16},
                  {channels, zero_words * kPerWord});
    const bool halves = scales.dtype() == DType::kF16;
    matrix.product.matrix.scales = {scales.data(), 1, zero_words * kPerWord,
                                    halves ? cuda::Real::kF16 : cuda::Real::kBF16};
    matrix.product.matrix.zeros = {zeros.data(), 1, zero_words * kPerWord};
    matrix.product.format.record.scales = halves ? ScaleKind::kF16 : ScaleKind::kBF16;
    matrix.product.format.record.has_zero_points = true;
    return matrix;
  }

  Foreign as_gemv_fast(int64_t group_size) {
    const int64_t columns = extent(words, 1, "kernel");
    Foreign matrix(columns, 4 * extent(words, 0, "kernel"), words.device());
    if (columns % 64 != 0)
      fail("kernel is {}, but its rows are made of runs of 64", words.describe());
    matrix.expect(words, "kernel", {DType::kI16}, {-1, columns});
    matrix.set_codes(CodeOrder::kAwqFast, kBits, 0, words);
    matrix.set_group_size(group_size);
    matrix.set_scales(scales, ChannelOrder::kPlain, "scaling_factors", /*padded=*/true);
    matrix.set_offsets(zeros, "zeros", /*padded=*/true);
    return matrix;
  }

  // The tables have a row for each group, and are padded with rows of zeros: to what 1024 inputs
  // would need or, for groups of 128 and more, to a multiple of 8. Largest sizes come first.
  std::vector<int64_t> group_sizes_that_fit() const {
    const int64_t columns = extent(words, 1, "kernel");
    const int64_t rows = extent(scales, 0, "scaling_factors");
    std::vector<int64_t> sizes;
    for (int64_t groups = 1; groups <= std::min(rows, columns / 16); ++groups) {
      const int64_t size = columns / groups;
      if (columns % (16 * groups) != 0) continue;
      const bool fits_as_large = (size >= 128 || groups == 1) && rows == round_up(groups, kPerWord);
      const bool fits_as_small = 128 % size == 0 && rows == round_up(columns, 1024) / size;
      if (fits_as_large || fits_as_small) sizes.push_back(size);
    }
    return sizes;
  }

  // Up to the last row of scales that is not all zeros. On a GPU, this waits for the stream.
  int64_t rows_in_use() const {
    const TorchTensor on_host = scales.copy_to({BITKILN_CPU, 0}).converted_to(DType::kF32);
    const auto* values = static_cast<const float*>(on_host.data());
    int64_t count = on_host.size();
    while (count > 0 && values[count - 1] == 0) --count;
    return count == 0 ? 0 : ceil_div(count, extent(scales, 1, "scaling_factors"));
  }

  int64_t implied_group_size() const {
    const int64_t columns = extent(words, 1, "kernel");
    std::vector<int64_t> sizes = group_sizes_that_fit();
    if (sizes.size() > 1) {
      const int64_t used = rows_in_use();
      std::erase_if(sizes, [&](int64_t size) { return columns / size < used; });
    }
    if (sizes.empty()) {
      fail("scaling_factors is {}, which suits no group size of {} inputs", scales.describe(),
           columns);
    }
    // Rows of zeros are padding, unless they could be groups of 128, which the original assumes.
    if (sizes.size() > 1 && sizes.back() <= 128) {
      fail(
          "scaling_factors, {}, ends in rows of zeros, so the group size of {} inputs may be {} or "
          "{}; use gemv_fast_forward_decode, which is told the size",
          scales.describe(), columns, sizes.front(), sizes.back());
    }
    return sizes.front();
  }
};

// Each slice of whole groups is rounded to x's type before they are added up.
TorchTensor sum_of_slices(const Stored& stored, const Foreign& whole, const TorchTensor& x,
                          int64_t slices) {
  const int64_t size = whole.product.matrix.group_size;
  const int64_t rows = extent(x, 0, "in_feats");
  const TorchTensor partial = TorchTensor::empty(
      std::array{slices, rows, int64_t{whole.product.matrix.channels}}, x.dtype(), x.device());
  for (int64_t slice = 0; slice < slices; ++slice) {
    const int64_t first = whole.groups() * slice / slices;
    const int64_t count = whole.groups() * (slice + 1) / slices - first;
    Stored part{stored.words.narrowed(0, first * size, count * size),
                stored.scales.narrowed(0, first, count), stored.zeros.narrowed(0, first, count)};
    TorchTensor inputs = x.narrowed(1, first * size, count * size);
    part.as_gemm().multiply_into(inputs, "in_feats", partial.narrowed(0, slice, 1), "a slice");
  }
  return partial.summed(0);
}

void gemm(StableIValue* stack, bool sums_in_fp32) {
  TorchTensor x = TorchTensor::take(stack[0]);
  Stored stored = Stored::take(stack + 1);
  const auto split = to<int64_t>(stack[4]);
  if (split < 1) fail("split_k_iters is {}, but must be positive", split);
  const Foreign matrix = stored.as_gemm();
  const int64_t slices = sums_in_fp32 ? 1 : std::min(split, matrix.groups());
  const bool sliced = slices > 1 && width(x, "in_feats") == matrix.product.matrix.columns;
  stack[0] = (sliced ? sum_of_slices(stored, matrix, x, slices) : matrix.multiply(x, "in_feats"))
                 .release();
}

void gemm_forward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  gemm(stack, to<bool>(stack[5]));
}

void gemm_forward_fp32_reduce(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  gemm(stack, true);
}

// The other arguments are hints for the original's launch.
void dequantize_weights(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stored stored = Stored::take(stack);
  int64_t experts = 1;
  if (stored.words.shape().size() == 3) {  // one expert's rows follow another's
    experts = stored.words.shape()[0];
    for (TorchTensor* tensor : {&stored.words, &stored.scales, &stored.zeros}) {
      if (tensor->shape().size() != 3 || tensor->shape()[0] != experts) {
        fail("there are {} experts, but one tensor is {}", experts, tensor->describe());
      }
      if (!tensor->is_contiguous()) *tensor = tensor->copy_to(tensor->device());
      const auto shape = tensor->shape();
      *tensor = tensor->viewed_as(std::array{experts * shape[1], shape[2]},
                                  std::array{shape[2], int64_t{1}});
    }
  }
  const Foreign matrix = stored.as_gemm();
  Shape shape{matrix.product.matrix.columns / experts, matrix.product.matrix.channels};
  if (experts > 1) shape.insert(shape.begin(), experts);
  TorchTensor dense = TorchTensor::empty(shape, stored.scales.dtype(), stored.words.device());
  matrix.expand(dense.data(), dense.dtype());
  stack[0] = dense.release();
}

void gemv_forward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor x = TorchTensor::take(stack[0]);
  Stored stored = Stored::take(stack + 1);
  stack[0] = stored.as_gemv(to<int64_t>(stack[4])).multiply(x, "in_feats").release();
}

void gemm_fast_forward_prefill(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor x = TorchTensor::take(stack[0]);
  Stored stored = Stored::take(stack + 1);
  stack[0] = stored.as_gemv_fast(stored.implied_group_size()).multiply(x, "in_feats").release();
}

// The tensors say what m, n and k do.
void gemv_fast_forward_decode(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor x = TorchTensor::take(stack[0]);
  Stored stored = Stored::take(stack + 1);
  stack[0] = stored.as_gemv_fast(to<int64_t>(stack[7])).multiply(x, "in_feats").release();
}

const StandIn kAwq("awq", [] {
  define("gptqmodel_awq",
         {{"gemm_forward(Tensor in_feats, Tensor kernel, Tensor scaling_factors, Tensor zeros, "
           "int split_k_iters, bool fp32_accum=False) -> Tensor",
           gemm_forward},
          {"gemm_forward_fp32_reduce(Tensor in_feats, Tensor kernel, Tensor scaling_factors, "
           "Tensor zeros, int split_k_iters) -> Tensor",
           gemm_forward_fp32_reduce},
          {"dequantize_weights(Tensor kernel, Tensor scaling_factors, Tensor zeros, "
           "int split_k_iters, int thx, int thy, bool dbg) -> Tensor",
           dequantize_weights},
          {"gemv_forward(Tensor in_feats, Tensor kernel, Tensor scaling_factors, Tensor zeros, "
           "int group_size) -> Tensor",
           gemv_forward},
          {"gemmv2_forward(Tensor in_feats, Tensor kernel, Tensor scaling_factors, Tensor zeros, "
           "int group_size, int split_k_iters) -> Tensor",
           gemv_forward},
          {"gemm_fast_forward_prefill(Tensor in_feats, Tensor kernel, Tensor scaling_factors, "
           "Tensor zeros) -> Tensor",
           gemm_fast_forward_prefill},
          {"gemv_fast_forward_decode(Tensor in_feats, Tensor kernel, Tensor scaling_factors, "
           "Tensor zeros, int m, int n, int k, int group_size) -> Tensor",
           gemv_fast_forward_decode}});
});

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
