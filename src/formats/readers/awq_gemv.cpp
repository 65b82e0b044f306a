#include <cmath>

#include "base/arithmetic.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// AWQ's other layouts, all of 4 bits. They pad the group axis to 8Z entries.
//
//   GEMV                  qweight [N, K/8] and qzeros [N, Z] of plain fields; scales [N, 8Z]
//   GEMV_FAST, LLM-AWQ    qweight int16 [N/4, K], interleaved; scales [8Z, N]; and, for zero
//   points,
//                         the offsets -scale · zero, named qzeros or scaled_zeros
namespace bitkiln {
namespace {
namespace awq_gemv_reader {

int64_t padded_groups(const ModuleSummary& summary) {
  const int64_t size = summary.group_size;
  const int64_t multiple = size < 0 || size >= 128 ? 8 : round_up(ceil_div(1024, size), 8);
  return round_up(count_groups(summary.in_features, size), multiple);
}

ModuleSummary summarize_gemv(const Module& module) {
  const Tensor& qweight = module.outline("qweight", kWord32Types, 2);
  const int64_t channels = qweight.dim(0);
  ModuleSummary summary = summary_of("awq-gemv", four_bits(module), module.settings.group_size,
                                     channels, 8 * qweight.dim(1));
  const std::string layout = "AWQ's GEMV layout with " + describe_layout(summary);
  module.expect("scales", kFloatTypes, {channels, padded_groups(summary)}, layout);
  module.expect("qzeros", kWord32Types, {channels, padded_groups(summary) / 8}, layout);
  return summary;
}

Weight read_gemv_tables(const Module& module, const ModuleSummary& summary,
                        const Threads& threads) {
  Weight weight = blank_weight(summary);
  weight.scale.values = cropped(module.load("scales"), summary.out_features, weight.groups);
  weight.zero_points = unpacked_fields(module.load("qzeros"), 4, weight.groups, threads);
  return weight;
}

CodePlace find_codes(const Module& /*module*/) { return {"qweight", 0}; }

Tensor read_gemv_codes(const Module& module, const Codes& codes, const Threads& threads) {
  return word_rows(module.load("qweight"), 4 * codes.columns(), threads);
}

std::string_view offsets_name(const Module& module) {
  const bool llm_awq = module.settings.format == "llm-awq";
  return module.has("scaled_zeros") || (llm_awq && !module.has("qzeros")) ? "scaled_zeros"
                                                                          : "qzeros";
}

ModuleSummary summarize_fast(const Module& module) {
  const Tensor& qweight = module.outline("qweight", kWord16Types, 2);
  if (qweight.dim(1) % 64 != 0) {
    refuse("qweight is {}, but this layout has a multiple of 64 inputs", qweight.describe());
  }
  ModuleSummary summary =
      summary_of(module.settings.format == "llm-awq" ? "llm-awq" : "awq-gemv_fast",
                 four_bits(module), module.settings.group_size, 4 * qweight.dim(0), qweight.dim(1));
  const Shape table{padded_groups(summary), summary.out_features};
  module.expect("scales", kFloatTypes, table, describe_layout(summary));
  module.expect(offsets_name(module), kFloatTypes, table, describe_layout(summary));
  return summary;
}

// The integer z for which the offset is -scale · z, but for its rounding.
Tensor recover_zero_points(const Module& module, const Tensor& scales, const Threads& threads) {
  const Tensor offsets = module.load(offsets_name(module));
  const bool coarse = offsets.dtype() == DType::kBF16 || scales.dtype() == DType::kBF16;
  const float precision = coarse ? 0x1p-7F : 0x1p-10F;
  const int64_t channels = scales.dim(1);
  Tensor zero_points = Tensor::zeros(DType::kU8, scales.shape());
  threads.for_each(scales.dim(0), [&](int64_t group) {
    for (int64_t i = group * channels; i < (group + 1) * channels; ++i) {
      const float scale = scales.float_at(i);
      const float offset = offsets.float_at(i);
      const float zero = scale == 0 ? 0 : std::rint(-offset / scale);
      const bool whole =
          std::fabs(offset + scale * zero) <= std::fabs(offset) * precision + 0x1p-25F;
      if (!whole || zero < 0 || zero > 15) {
        refuse(
            "{}[{}, {}] is {}, which is not minus its scale, {}, times a zero point from 0 to 15",
            offsets_name(module), group, i % channels, offset, scale);
      }
      zero_points.mutable_data<uint8_t>()[i] = static_cast<uint8_t>(zero);
    }
  });
  return zero_points;
}

Weight read_fast_tables(const Module& module, const ModuleSummary& summary,
                        const Threads& threads) {
  Weight weight = blank_weight(summary);
  const Tensor scales = cropped(module.load("scales"), weight.groups, summary.out_features);
  weight.scale.values = transposed(scales, threads);
  weight.zero_points = transposed(recover_zero_points(module, scales, threads), threads);
  return weight;
}

// A stored row holds four outputs, which take turns with 64 inputs each. In a run of 32 inputs,
// input 8j + i is nibble j of halfword i.
Tensor read_fast_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const Tensor stored = module.load("qweight");
  const int64_t columns = codes.columns();
  Tensor words = Tensor::zeros(DType::kU32, {codes.channels, columns / 8});
  threads.for_ranges(codes.channels, rows_per_task(columns), [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      const uint16_t* row = stored.data<uint16_t>() + channel / 4 * columns + channel % 4 * 16;
      uint32_t* out = words.mutable_data<uint32_t>() + channel * (columns / 8);
      for (int64_t run = 0; run < columns / 32; ++run) {
        const uint16_t* halfwords = row + run / 2 * 64 + run % 2 * 8;
        for (int j = 0; j < 4; ++j) {
          uint32_t word = 0;
          for (int i = 0; i < 8; ++i) word |= (halfwords[i] >> 4 * j & 15U) << 4 * i;
          *out++ = word;
        }
      }
    }
  });
  return words;
}

}  // namespace awq_gemv_reader
}  // namespace

extern const Reader kAwqGemvReader{awq_gemv_reader::summarize_gemv,
                                   awq_gemv_reader::read_gemv_tables,
                                   awq_gemv_reader::find_codes,
                                   awq_gemv_reader::read_gemv_codes,
                                   {"qweight", "qzeros", "scales"}};
extern const Reader kAwqGemvFastReader{awq_gemv_reader::summarize_fast,
                                       awq_gemv_reader::read_fast_tables,
                                       awq_gemv_reader::find_codes,
                                       awq_gemv_reader::read_fast_codes,
                                       {"qweight", "qzeros", "scaled_zeros", "scales"}};

}  // namespace bitkiln
