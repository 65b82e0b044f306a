#include <algorithm>
#include <vector>

#include "base/arithmetic.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// compressed-tensors. The format says how the codes are stored, and the strategy how weight_scale
// is: [1] (tensor), [N, 1] (channel), [N, G] (group) or a grid (block).
//
//   pack-quantized       weight_packed int32 [N, ceil(K·b/32)], offset by half their range, and
//                        weight_shape. weight_zero_point is packed along N, or else int8 as below
//   int-, float-, naive-quantized, mxfp8-quantized
//                        weight int8 or e4m3 [N, K]; weight_zero_point int8, shaped like the scale
//   nvfp4-, mxfp4-pack-quantized
//                        weight_packed uint8 [N, K/2]; weight_global_scale divides NVFP4's scales
//
// Before mid-2026, a code never straddled two words: at 3, 5, 6 and 7 bits the top of each is
// spare.
namespace bitkiln {
namespace {
namespace compressed_tensors_reader {

enum class Storage : uint8_t { kPackedIntegers, kBytes, kFloat8, kFloat4 };

Storage storage_of(const Module& module) {
  const Settings& settings = module.settings;
  const std::string& format = settings.format;
  const bool packed =
      format.empty() ? module.has("weight_packed") : format.ends_with("pack-quantized");
  const bool labelled_float = format.starts_with("float") || format.find("fp") != std::string::npos;
  const bool labelled_integer = format.starts_with("int") || format.starts_with("pack");
  if (settings.float_codes ? labelled_integer || settings.bits != (packed ? 4 : 8)
                           : labelled_float) {
    refuse("the config's {}-bit {} weights cannot be in its format \"{}\"", settings.bits,
           settings.float_codes ? "float" : "int", format);
  }
  if (settings.float_codes) return packed ? Storage::kFloat4 : Storage::kFloat8;
  return packed ? Storage::kPackedIntegers : Storage::kBytes;
}

int64_t words_for(int64_t count, int bits, bool straddles) {
  return straddles ? ceil_div(count * bits, 32) : ceil_div(count, 32 / bits);
}

bool codes_straddle(const Module& module, int64_t columns) {
  const int bits = module.settings.bits;
  const int64_t stored = module.outline("weight_packed").dim(1);
  return stored == words_for(columns, bits, true) || stored != words_for(columns, bits, false);
}

ModuleSummary summarize_codes(const Module& module, Storage storage) {
  const Settings& settings = module.settings;
  const auto summary_for = [&](std::string_view kind, int64_t channels, int64_t columns) {
    return summary_of(text("compressed-tensors-{}", kind), settings.bits, settings.group_size,
                      channels, columns);
  };
  const bool exponents = has_type(module.outline("weight_scale"), kExponentTypes);
  if (storage == Storage::kFloat4) {
    const Tensor& codes = module.outline("weight_packed", kFloat4Types, 2);
    return summary_for(exponents ? "mxfp4" : "nvfp4", codes.dim(0), 2 * codes.dim(1));
  }
  if (storage == Storage::kFloat8) {
    const Tensor& codes = module.outline("weight", kFloat8Types, 2);
    return summary_for(exponents ? "mxfp8" : "fp8", codes.dim(0), codes.dim(1));
  }
  if (storage == Storage::kBytes) {
    const Tensor& codes = module.outline("weight", {DType::kI8}, 2);
    return summary_for("int", codes.dim(0), codes.dim(1));
  }
  module.outline("weight_packed", kWord32Types, 2);
  module.expect("weight_shape", kIndexTypes, {2});
  const Tensor shape = module.load("weight_shape");
  ModuleSummary summary = summary_for("int", shape.integer_at(0), shape.integer_at(1));
  const bool straddles = codes_straddle(module, summary.in_features);
  module.expect("weight_packed", kWord32Types,
                {summary.out_features, words_for(summary.in_features, settings.bits, straddles)},
                describe_layout(summary) + " in weight_shape");
  return summary;
}

int64_t channel_block(const Settings& settings, int64_t channels) {
  if (settings.strategy == "tensor") return channels;
  return settings.strategy == "block" ? settings.block_channels : 1;
}

Shape scale_grid(const Settings& settings, const ModuleSummary& summary) {
  const int64_t channels = summary.out_features;
  return {ceil_div(channels, channel_block(settings, channels)),
          count_groups(summary.in_features, summary.group_size)};
}

void expect_grid(const Module& module, std::string_view name, DTypes dtypes,
                 const ModuleSummary& summary) {
  if (module.settings.strategy == "tensor") return module.expect_one_element(name, dtypes);
  module.expect(
      name, dtypes, scale_grid(module.settings, summary),
      text("the strategy \"{}\" with {}", module.settings.strategy, describe_layout(summary)));
}

bool has_packed_zero_points(const Module& module) {
  return storage_of(module) == Storage::kPackedIntegers &&
         has_type(module.outline("weight_zero_point"), kWord32Types);
}

ModuleSummary summarize(const Module& module) {
  const Settings& settings = module.settings;
  const Storage storage = storage_of(module);
  only_one_of(module, {"weight_packed", "weight"});
  ModuleSummary summary = summarize_codes(module, storage);
  const bool mx = settings.format.starts_with("mx") ||
                  (settings.format.empty() && summary.format.find("mx") != std::string::npos);
  if (mx) {
    expect_grid(module, "weight_scale", kExponentTypes, summary);
  } else if (storage == Storage::kFloat4) {
    expect_grid(module, "weight_scale", {DType::kE4M3}, summary);
    module.expect_one_element("weight_global_scale", kFloatTypes);
  } else {
    expect_grid(module, "weight_scale", kFloatTypes, summary);
  }
  if (module.has("weight_global_scale") && (mx || storage != Storage::kFloat4)) {
    refuse("weight_global_scale belongs to NVFP4, but the weight is {}", summary.format);
  }
  if (module.has("weight_g_idx")) module.expect("weight_g_idx", kIndexTypes, {summary.in_features});
  if (settings.float_codes || (settings.symmetric == true && !module.has("weight_zero_point"))) {
    return summary;
  }
  if (has_packed_zero_points(module)) {
    const Shape grid = scale_grid(settings, summary);
    const bool straddles = codes_straddle(module, summary.in_features);
    module.expect("weight_zero_point", kWord32Types,
                  {words_for(grid[0], settings.bits, straddles), grid[1]},
                  describe_layout(summary));
  } else {
    expect_grid(module, "weight_zero_point", {DType::kI8}, summary);
  }
  return summary;
}

// Rows of words in the older layout, as rows of plain fields.
Tensor without_spare_bits(const Tensor& words, int bits, int64_t count, const Threads& threads) {
  const int per_word = 32 / bits;
  Tensor result = Tensor::zeros(DType::kU32, {words.dim(0), ceil_div(count * bits, 32)});
  threads.for_ranges(words.dim(0), rows_per_task(count), [&](int64_t begin, int64_t end) {
    std::vector<uint8_t> fields(words.dim(1) * per_word);
    for (int64_t row = begin; row < end; ++row) {
      const uint32_t* word = words.data<uint32_t>() + row * words.dim(1);
      for (auto field = fields.begin(); field != fields.end(); ++word) {
        for (int i = 0; i < per_word; ++i) *field++ = *word >> i * bits & ((1U << bits) - 1);
      }
      pack_fields(fields.data(), count, bits,
                  result.mutable_data<uint32_t>() + row * result.dim(1));
    }
  });
  return result;
}

// Signed bytes as unsigned ones, offset by half the range of `bits`.
Tensor offset_bytes(std::string_view name, const Tensor& matrix, int bits, const Threads& threads) {
  const int64_t width = matrix.dim(1);
  const int middle = 1 << (bits - 1);
  Tensor result = Tensor::zeros(DType::kU8, matrix.shape());
  threads.for_ranges(matrix.dim(0), rows_per_task(width), [&](int64_t begin, int64_t end) {
    const int8_t* first = matrix.data<int8_t>() + begin * width;
    const int8_t* last = matrix.data<int8_t>() + end * width;
    std::transform(first, last, result.mutable_data<uint8_t>() + begin * width,
                   [middle](int8_t value) { return value + middle; });
    if (bits == 8) return;
    const int8_t* wrong =
        std::find_if(first, last, [&](int8_t value) { return value < -middle || value >= middle; });
    if (wrong != last)
      refuse("{} holds {}, which does not fit the config's {} bits", name, *wrong, bits);
  });
  return result;
}

Tensor read_zero_points(const Module& module, const ModuleSummary& summary,
                        const Threads& threads) {
  const int bits = module.settings.bits;
  const Shape grid = scale_grid(module.settings, summary);
  Tensor stored = module.load("weight_zero_point");
  if (has_packed_zero_points(module)) {
    stored = transposed(stored, threads);
    if (!codes_straddle(module, summary.in_features)) {
      stored = without_spare_bits(stored, bits, grid[0], threads);
    }
    stored = transposed(unpacked_fields(stored, bits, grid[0], threads), threads);
  } else {
    stored = offset_bytes("weight_zero_point", stored.reinterpret(DType::kI8, grid), bits, threads);
  }
  const int64_t block = channel_block(module.settings, summary.out_features);
  Tensor zero_points = Tensor::zeros(DType::kU8, {summary.out_features, grid[1]});
  for (int64_t channel = 0; channel < summary.out_features; ++channel) {
    std::copy_n(stored.data() + channel / block * grid[1], grid[1],
                zero_points.mutable_data() + channel * grid[1]);
  }
  return zero_points;
}

void expect_no_float_zero_points(const Module& module) {
  if (module.settings.symmetric == true && !module.has("weight_zero_point")) return;
  const Tensor stored = module.load("weight_zero_point");
  module.expect("weight_zero_point",
                {DType::kE4M3, DType::kE5M2, DType::kE4M3Fnuz, DType::kE5M2Fnuz, DType::kF16,
                 DType::kBF16, DType::kF32, DType::kI8, DType::kU8, DType::kI32},
                stored.shape());
  for (int64_t i = 0, count = stored.size(); i < count; ++i) {
    if (stored.float_at(i) == 0) continue;
    refuse("weight_zero_point holds {}, but float weights with a zero point are not supported",
           stored.float_at(i));
  }
}

// A weight_g_idx that was never filled in holds -1.
bool has_group_index(const Module& module) {
  if (!module.has("weight_g_idx") || module.settings.strategy != "group") return false;
  const Tensor stored = module.load("weight_g_idx");
  for (int64_t i = 0, count = stored.size(); i < count; ++i) {
    if (stored.integer_at(i) != -1) return true;
  }
  return false;
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  const Settings& settings = module.settings;
  const Storage storage = storage_of(module);
  Element element = storage == Storage::kFloat4 ? Element::kE2M1 : Element::kInteger;
  if (storage == Storage::kFloat8) element = element_of(module.outline("weight").dtype());
  Weight weight = blank_weight(summary, element);
  if (has_group_index(module)) {
    weight.group_of = read_group_index(module, "weight_g_idx", weight.groups);
  } else {
    expect_groups_in_order(module, "weight_g_idx", weight.groups);
  }
  const Tensor scales = load_scales(module, "weight_scale");
  weight.scale = {scales.reinterpret(scales.dtype(), scale_grid(settings, summary)),
                  channel_block(settings, summary.out_features)};
  if (scales.dtype() == DType::kE4M3) {
    weight.outer_scale = single_scale(module.load("weight_global_scale"), summary.out_features);
    weight.outer_scale.divides = true;
  }

  if (settings.float_codes) {
    expect_no_float_zero_points(module);
  } else if (module.has("weight_zero_point")) {
    weight.zero_points = read_zero_points(module, summary, threads);
    if (settings.symmetric == true) {
      expect_symmetric(weight, "weight_zero_point",
                       "if that is intended, set \"symmetric\" to false");
    }
  } else {
    weight.codes.runs.front().zero_point = 1 << (settings.bits - 1);
  }
  return weight;
}

CodePlace find_codes(const Module& module) {
  const Storage storage = storage_of(module);
  return {storage == Storage::kBytes || storage == Storage::kFloat8 ? "weight" : "weight_packed",
          0};
}

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const int bits = module.settings.bits;
  const int64_t columns = codes.columns();
  const Storage storage = storage_of(module);
  if (storage == Storage::kBytes) {
    const Tensor fields = offset_bytes("weight", module.load("weight"), bits, threads);
    return bits == 8 ? word_rows(fields, 8 * columns, threads)
                     : packed_fields(fields, bits, threads);
  }
  const Tensor stored = module.load(find_codes(module).tensor);
  if (storage == Storage::kPackedIntegers && !codes_straddle(module, columns)) {
    return without_spare_bits(stored, bits, columns, threads);
  }
  return word_rows(stored, columns * bits, threads);
}

}  // namespace compressed_tensors_reader
}  // namespace

extern const Reader kCompressedTensorsReader{
    compressed_tensors_reader::summarize,
    compressed_tensors_reader::read_tables,
    compressed_tensors_reader::find_codes,
    compressed_tensors_reader::read_codes,
    {"weight", "weight_packed", "weight_shape", "weight_scale", "weight_global_scale",
     "weight_zero_point", "weight_g_idx"}};

}  // namespace bitkiln
