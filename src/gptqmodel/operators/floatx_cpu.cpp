#include <algorithm>
#include <span>
#include <vector>

#include "base/error.hpp"
#include "base/vectorized.hpp"
#include "gptqmodel/operators/stand_in.hpp"
#include "weight/float_rows.hpp"

// Unlike a Weight's, these results round both the decoded value and the scale to the target type
// before they meet. GPTQModel's tests demand those bits.
namespace bitkiln::torch_ops::gptqmodel {
namespace {

// In the order of the operators' codes for them.
constexpr std::array kFormats{DType::kE4M3, DType::kE5M2, DType::kE4M3Fnuz, DType::kE5M2Fnuz,
                              DType::kE8M0};
constexpr std::array kTargets{DType::kBF16, DType::kF16};
enum class Scaling : uint8_t { kNone, kMultiply, kDivide };
constexpr std::array kScalings{Scaling::kNone, Scaling::kMultiply, Scaling::kDivide};

constexpr int64_t kPiece = 2048;  // of a row: its floats and their scales stay in the first cache
constexpr int64_t kPiecesPerTask = 32;

template <class T, size_t kCount>
T choice(const std::array<T, kCount>& choices, StableIValue argument, std::string_view name) {
  const auto code = to<int64_t>(argument);
  if (code < 0 || code >= std::ssize(choices)) {
    fail("{} is {}; expected 0 to {}", name, code, kCount - 1);
  }
  return choices[code];
}

// One scale to each block of the result, which is a single row if it is a vector.
struct Grid {
  const float* scales = nullptr;
  int64_t columns = 1;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
};

Grid grid_of(const TorchTensor& scale, const Shape& result, int64_t axis) {
  check_on_cpu(scale, "scale");
  const std::span<const int64_t> shape = scale.shape();
  if (scale.dtype() != DType::kF32 || shape.size() > result.size()) {
    fail("scale is {}, but must be float32, with no more dimensions than the result {}",
         scale.describe(), describe(result));
  }
  std::array<int64_t, 2> blocks{1, 1};
  if (shape.size() == result.size()) {
    std::ranges::copy_backward(shape, blocks.end());
  } else if (shape.size() == 1) {
    if (axis != 0 && axis != 1) fail("axis is {}; expected 0 or 1", axis);
    blocks[axis] = shape[0];
  }
  const int64_t rows = result.size() == 2 ? result[0] : 1;
  if (scale.size() == 0 || rows % blocks[0] != 0 || result.back() % blocks[1] != 0) {
    fail("scale is {}, which does not cut the result {} into equal parts", scale.describe(),
         describe(result));
  }
  return {static_cast<const float*>(scale.data()), blocks[1], rows / blocks[0],
          result.back() / blocks[1]};
}

// Rounds up to kPiece floats at a time to a 16-bit type, and widens them again.
class Rounder {
 public:
  explicit Rounder(DType dtype) : narrow_(Tensor::zeros(dtype, {kPiece})) {}

  void round(std::span<const float> values, float* out) {
    store_floats(values, narrow_.dtype(), narrow_.mutable_data());
    load_floats(narrow_, 0, {out, values.size()});
  }

 private:
  Tensor narrow_;
};

// `values` starts `skipped` entries into the run of the first scale.
template <class Combine>
void scale_runs(std::span<float> values, const float* scales, int64_t run, int64_t skipped,
                Combine combine) {
  run_vectorized([=] {
    float* out = values.data();
    const int64_t count = std::ssize(values);
    if (run == 1) {
      std::transform(out, out + count, scales, out, combine);
      return;
    }
    for (int64_t i = 0, block = 0; i < count; ++block) {
      const float scale = scales[block];
      for (const int64_t end = std::min(count, (block + 1) * run - skipped); i < end; ++i) {
        out[i] = combine(out[i], scale);
      }
    }
  });
}

struct Decoding {
  const uint8_t* source;
  int bits;
  CodeValues values;
  Scaling scaling;
  Grid grid;
  int64_t columns;
  DType target;
  uint16_t* result;

  int64_t pieces_per_row() const { return ceil_div(columns, kPiece); }

  void decode(int64_t first_piece, int64_t end_piece) const {
    Rounder rounder(target);
    std::array<float, kPiece> floats;
    std::array<float, kPiece> scales;
    for (int64_t piece = first_piece; piece < end_piece; ++piece) {
      const int64_t row = piece / pieces_per_row();
      const int64_t column = piece % pieces_per_row() * kPiece;
      const int64_t at = row * columns + column;
      const std::span out(floats.data(), std::min(kPiece, columns - column));
      look_up_fields(source + at * bits / 8, bits, values, out);
      if (scaling != Scaling::kNone) {
        const int64_t run = grid.block_columns;
        const int64_t skipped = column % run;
        const float* first = grid.scales + row / grid.block_rows * grid.columns + column / run;
        rounder.round({first, first + ceil_div(skipped + std::ssize(out), run)}, scales.data());
        if (scaling == Scaling::kMultiply) {
          scale_runs(out, scales.data(), run, skipped, std::multiplies());
        } else {
          scale_runs(out, scales.data(), run, skipped, std::divides());
        }
      }
      store_floats(out, target, result + at);
    }
  }
};

// Takes the arguments that both operators have. `threads` is a hint, and torch's threads do better.
void dequantize(StableIValue* stack, TorchTensor source, TorchTensor scale, DType format) {
  check_on_cpu(source, "src");
  if (size_of(source.dtype()) != 1 || source.shape().empty() || source.shape().size() > 2) {
    fail("src is {}, but must be a vector or a matrix of bytes", source.describe());
  }
  const Scaling scaling = choice(kScalings, stack[2], "scale_mode");
  const DType target = choice(kTargets, stack[5], "target_dtype");
  if (scaling != Scaling::kNone && !scale) fail("scale_mode is not 0, but there is no scale");
  const int bits = format == DType::kE2M1Pair ? 4 : 8;
  Shape shape(source.shape().begin(), source.shape().end());
  shape.back() *= 8 / bits;
  TorchTensor result = TorchTensor::empty(shape, target, source.device());
  if (result.size() > 0) {
    if (!source.is_contiguous()) source = source.copy_to(source.device());
    if (scale && !scale.is_contiguous()) scale = scale.copy_to(scale.device());
    const int64_t axis = to<bool>(stack[4]) ? 0 : to<int64_t>(stack[3]);
    Decoding decoding{.source = static_cast<const uint8_t*>(source.data()),
                      .bits = bits,
                      .values = {},
                      .scaling = scaling,
                      .grid = scaling == Scaling::kNone ? Grid{} : grid_of(scale, shape, axis),
                      .columns = shape.back(),
                      .target = target,
                      .result = static_cast<uint16_t*>(result.data())};
    for (int code = 0; code < 1 << bits; ++code) {
      decoding.values[code] = minifloat_to_float(format, code);
    }
    Rounder(target).round(decoding.values, decoding.values.data());
    torch_threads().for_ranges(result.size() / shape.back() * decoding.pieces_per_row(),
                               kPiecesPerTask,
                               [&](int64_t begin, int64_t end) { decoding.decode(begin, end); });
  }
  stack[0] = result.release();
}

void dequantize_fp8_cpu(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor source = TorchTensor::take(stack[0]);
  TorchTensor scale = TorchTensor::take_optional(stack[1]);
  dequantize(stack, std::move(source), std::move(scale), choice(kFormats, stack[6], "format_code"));
}

void dequantize_fp4_cpu(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  dequantize(stack, TorchTensor::take(stack[0]), TorchTensor::take_optional(stack[1]),
             DType::kE2M1Pair);
}

const StandIn kFloatxCpuStandIn("floatx_cpu", [] {
  define("gptqmodel_floatx",
         {{"dequantize_fp8_cpu(Tensor src, Tensor? scale, int scale_mode, int axis, "
           "bool axis_is_none, int target_dtype, int format_code, int threads) -> Tensor",
           dequantize_fp8_cpu},
          {"dequantize_fp4_cpu(Tensor src, Tensor? scale, int scale_mode, int axis, "
           "bool axis_is_none, int target_dtype, int threads) -> Tensor",
           dequantize_fp4_cpu}});
});

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
