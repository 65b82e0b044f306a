#include "formats/shuffle.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/vectorized.hpp"

namespace bitkiln {
namespace {

constexpr int64_t kTile = 32;

// Columns [begin, end) of the source. kSize is the size of an element, or 0 to take `size`.
template <int kSize>
void transpose_columns(const std::byte* source, int64_t rows, int64_t columns, int64_t size,
                       int64_t begin, int64_t end, std::byte* out) {
  if constexpr (kSize == 0) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = begin; column < end; ++column) {
        std::memcpy(out + (column * rows + row) * size, source + (row * columns + column) * size,
                    size);
      }
    }
  } else {
    // Strides are mostly powers of two, at which a column's elements evict each other from the
    // cache. So both matrices are only ever walked along their rows, by way of a tile.
    std::array<std::array<std::array<std::byte, kSize>, kTile>, kTile> tile{};
    for (int64_t first = 0; first < rows; first += kTile) {
      const int64_t height = std::min(kTile, rows - first);
      for (int64_t i = 0; i < height; ++i) {
        const std::byte* row = source + ((first + i) * columns + begin) * kSize;
        for (int64_t j = 0; j < end - begin; ++j) std::memcpy(&tile[j][i], row + j * kSize, kSize);
      }
      for (int64_t j = 0; j < end - begin; ++j) {
        std::memcpy(out + ((begin + j) * rows + first) * kSize, &tile[j], height * kSize);
      }
    }
  }
}

// Squeezes eight bytes into eight fields, halving the number of gaps at each step.
template <int kBits>
uint64_t squeeze(uint64_t bytes) {
  constexpr uint64_t kEvenBytes = 0x00FF00FF00FF00FF;
  constexpr uint64_t kEvenPairs = 0x0000FFFF0000FFFF;
  bytes = (bytes & kEvenBytes) | (bytes & ~kEvenBytes) >> (8 - kBits);
  bytes = (bytes & kEvenPairs) | (bytes & ~kEvenPairs) >> (16 - 2 * kBits);
  return (bytes & 0xFFFFFFFF) | (bytes >> 32) << 4 * kBits;
}

template <int kBits>
void pack_octets(const uint8_t* fields, int64_t count, std::byte* out) {
  if constexpr (kBits == 4) {
    // The common width, in a form that is vectorized.
    const int64_t pairs = count / 8 * 4;
    run_vectorized([=] {
      for (int64_t i = 0; i < pairs; ++i)
        out[i] = static_cast<std::byte>(fields[2 * i] | fields[2 * i + 1] << 4);
    });
    fields += 2 * pairs;
    out += pairs;
    count -= 2 * pairs;
  }
  for (; count >= 8; count -= 8, fields += 8, out += kBits) {
    uint64_t octet = 0;
    std::memcpy(&octet, fields, 8);
    octet = squeeze<kBits>(octet);
    std::memcpy(out, &octet, kBits);
  }
  uint64_t rest = 0;
  std::memcpy(&rest, fields, count);
  rest = squeeze<kBits>(rest);
  std::memcpy(out, &rest, ceil_div(count * kBits, 8));
}

}  // namespace

int64_t rows_per_task(int64_t row_bytes) { return ceil_div(1 << 16, row_bytes + 1); }

Tensor transposed(const Tensor& tensor, const Threads& threads) {
  const int64_t rows = tensor.dim(0);
  const int64_t columns = tensor.dim(1);
  Shape shape = tensor.shape();
  std::swap(shape[0], shape[1]);
  if (rows <= 1 || columns <= 1) return tensor.reinterpret(tensor.dtype(), shape);
  Tensor result = Tensor::zeros(tensor.dtype(), shape);
  const int64_t size = tensor.bytes() / (rows * columns);
  auto* transpose = transpose_columns<0>;
  if (size == 1) transpose = transpose_columns<1>;
  if (size == 2) transpose = transpose_columns<2>;
  if (size == 4) transpose = transpose_columns<4>;
  threads.for_ranges(columns, round_up(rows_per_task(rows * size), kTile),
                     [&](int64_t begin, int64_t end) {
                       for (; begin < end; begin += kTile) {
                         transpose(tensor.data(), rows, columns, size, begin,
                                   std::min(end, begin + kTile), result.mutable_data());
                       }
                     });
  return result;
}

Tensor cropped(const Tensor& matrix, int64_t rows, int64_t columns) {
  if (matrix.dim(0) == rows && matrix.dim(1) == columns) return matrix;
  Tensor result = Tensor::zeros(matrix.dtype(), {rows, columns});
  const int64_t size = size_of(matrix.dtype());
  for (int64_t row = 0; row < rows; ++row) {
    std::memcpy(result.mutable_data() + row * columns * size,
                matrix.data() + row * matrix.dim(1) * size, columns * size);
  }
  return result;
}

Tensor word_rows(const Tensor& matrix, int64_t bits, const Threads& threads) {
  const int64_t rows = matrix.dim(0);
  const int64_t row_bytes = matrix.bytes() / rows;
  const int64_t words = ceil_div(bits, 32);
  if (bits == 8 * row_bytes && bits % 32 == 0)
    return matrix.reinterpret(DType::kU32, {rows, words});
  Tensor result = Tensor::zeros(DType::kU32, {rows, words});
  threads.for_ranges(rows, rows_per_task(row_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      uint32_t* out = result.mutable_data<uint32_t>() + row * words;
      std::memcpy(out, matrix.data() + row * row_bytes, ceil_div(bits, 8));
      if (bits % 32 != 0) out[words - 1] &= (1U << bits % 32) - 1;
    }
  });
  return result;
}

Tensor unpacked_fields(const Tensor& words, int bits, int64_t count, const Threads& threads) {
  Tensor fields = Tensor::zeros(DType::kU8, {words.dim(0), count});
  threads.for_ranges(words.dim(0), rows_per_task(count),
                     [&, bits, count](int64_t begin, int64_t end) {
                       for (int64_t row = begin; row < end; ++row) {
                         const uint32_t* source = words.data<uint32_t>() + row * words.dim(1);
                         uint8_t* out = fields.mutable_data<uint8_t>() + row * count;
                         for (int64_t i = 0; i < count; ++i) out[i] = get_field(source, bits, i);
                       }
                     });
  return fields;
}

void pack_fields(const uint8_t* fields, int64_t count, int bits, void* out) {
  constexpr std::array kByWidth{pack_octets<1>, pack_octets<2>, pack_octets<3>, pack_octets<4>,
                                pack_octets<5>, pack_octets<6>, pack_octets<7>, pack_octets<8>};
  kByWidth.at(bits - 1)(fields, count, static_cast<std::byte*>(out));
}

Tensor packed_fields(const Tensor& fields, int bits, const Threads& threads) {
  const int64_t count = fields.dim(1);
  Tensor words = Tensor::zeros(DType::kU32, {fields.dim(0), ceil_div(count * bits, 32)});
  threads.for_ranges(fields.dim(0), rows_per_task(count), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      pack_fields(fields.data<uint8_t>() + row * count, count, bits,
                  words.mutable_data<uint32_t>() + row * words.dim(1));
    }
  });
  return words;
}

}  // namespace bitkiln
