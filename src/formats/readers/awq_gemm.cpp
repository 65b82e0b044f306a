#include <algorithm>
#include <array>
#include <utility>

#include "base/arithmetic.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// AWQ's GEMM layout: always 4 bits, with zero points stored as they are.
//
//   qweight  [K, N/8]  nibbles 0 to 7 of a word hold outputs 0, 2, 4, 6, 1, 3, 5, 7 of a run of 8
//   qzeros   [G, N/8]  the same
//   scales   [G, N]
namespace bitkiln {
namespace {
namespace awq_gemm_reader {

constexpr std::array<int, 8> kOutputOfNibble{0, 2, 4, 6, 1, 3, 5, 7};

// A cache line each way: 16 words of 128 inputs become 16 words of 128 outputs.
constexpr int64_t kLineWords = 16;
using Line = std::array<uint32_t, kLineWords>;

// Afterwards, nibble i of lines[j] is what nibble j of lines[i] was, in every word of the lines.
void transpose_nibbles(std::array<Line, 8>& lines) {
  constexpr std::array<std::pair<int, uint32_t>, 3> kSteps{
      {{1, 0x0F0F0F0F}, {2, 0x00FF00FF}, {4, 0x0000FFFF}}};
  for (const auto& [distance, mask] : kSteps) {
    for (int i = 0; i < 8; ++i) {
      if ((i & distance) != 0) continue;
      Line low = lines[i];
      Line high = lines[i + distance];
      for (int word = 0; word < kLineWords; ++word) {
        const uint32_t swapped = (low[word] >> 4 * distance ^ high[word]) & mask;
        low[word] ^= swapped << 4 * distance;
        high[word] ^= swapped;
      }
      lines[i] = low;
      lines[i + distance] = high;
    }
  }
}

// [rows, N/8] in AWQ's order to [N, ceil(rows/8)] of plain fields.
Tensor by_channel(const Tensor& stored, const Threads& threads) {
  const int64_t rows = stored.dim(0);
  const int64_t width = stored.dim(1);
  const int64_t words = ceil_div(rows, 8);
  Tensor result = Tensor::zeros(DType::kU32, {8 * width, words});
  threads.for_ranges(width, kLineWords, [&](int64_t begin, int64_t end) {
    std::array<std::array<Line, 8>, kLineWords> tile{};
    for (int64_t first = 0; first < words; first += kLineWords) {
      const int64_t count = std::min(kLineWords, words - first);
      for (int64_t word = 0; word < count; ++word) {
        for (int64_t i = 0, row = 8 * (first + word); i < 8; ++i, ++row) {
          const uint32_t* source = stored.data<uint32_t>() + std::min(row, rows - 1) * width;
          std::copy(source + begin, source + end, tile[word][i].begin());
          if (row >= rows) tile[word][i] = {};
        }
        transpose_nibbles(tile[word]);
      }
      for (int64_t run = begin; run < end; ++run) {
        for (int nibble = 0; nibble < 8; ++nibble) {
          uint32_t* out =
              result.mutable_data<uint32_t>() + (8 * run + kOutputOfNibble[nibble]) * words + first;
          for (int64_t word = 0; word < count; ++word) out[word] = tile[word][nibble][run - begin];
        }
      }
    }
  });
  return result;
}

ModuleSummary summarize(const Module& module) {
  const Tensor& qweight = module.outline("qweight", kWord32Types, 2);
  const Tensor& scales = module.outline("scales", kFloatTypes, 2);
  if (scales.dim(1) == qweight.dim(1)) {
    refuse("qweight is {} and scales is {}, which is not AWQ's GEMM layout; is this GPTQ?",
           qweight.describe(), scales.describe());
  }
  const int64_t group_size = module.settings.group_size;
  ModuleSummary summary =
      summary_of("awq-gemm", four_bits(module), group_size, 8 * qweight.dim(1), qweight.dim(0));
  const int64_t groups = count_groups(summary.in_features, group_size);
  const std::string layout = describe_layout(summary);
  module.expect("scales", kFloatTypes, {groups, summary.out_features}, layout);
  module.expect("qzeros", kWord32Types, {groups, qweight.dim(1)}, layout);
  return summary;
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  Weight weight = blank_weight(summary);
  weight.scale.values = transposed(module.load("scales"), threads);
  weight.zero_points =
      unpacked_fields(by_channel(module.load("qzeros"), threads), 4, weight.groups, threads);
  return weight;
}

CodePlace find_codes(const Module& /*module*/) { return {"qweight", 1}; }

Tensor read_codes(const Module& module, const Codes& /*codes*/, const Threads& threads) {
  return by_channel(module.load("qweight"), threads);
}

}  // namespace awq_gemm_reader
}  // namespace

extern const Reader kAwqGemmReader{awq_gemm_reader::summarize,
                                   awq_gemm_reader::read_tables,
                                   awq_gemm_reader::find_codes,
                                   awq_gemm_reader::read_codes,
                                   {"qweight", "qzeros", "scales"}};

}  // namespace bitkiln
