#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"
#include "weight/trellis.hpp"

// EXL3: y = H(H(x ∘ suh) · Q) ∘ svh, where H is a Hadamard transform of each 128 entries. K and N
// are padded to multiples of 128.
//
//   trellis    [K/16, N/16, 16b]  the tiles of Q (see weight/trellis.hpp). With mul1, b may be 1.5,
//                                 2.5 or 3.5
//   suh, svh   [K], [N]           old files have only signs instead, a bit each, in su and sv
//   mcg, mul1  one number         selects that codebook, and holds its multiplier
namespace bitkiln {
namespace {
namespace exl3_reader {

constexpr int64_t kHadamardBlock = 128;

std::string scales_name(const std::string& side) { return side + "h"; }

bool has_only_signs(const Module& module, const std::string& side) {
  return module.has(side) && !module.has(scales_name(side));
}

void expect_scales(const Module& module, const std::string& side, int64_t count) {
  const std::string reason = "the trellis " + describe(module.outline("trellis").shape());
  if (has_only_signs(module, side)) {
    module.expect(side, kWord16Types, {count / 16}, reason);
  } else {
    module.expect(scales_name(side), kFloatTypes, {count}, reason);
  }
}

bool stores_half_bits(const Module& module) { return module.outline("trellis").dim(2) % 16 == 8; }

ModuleSummary summarize(const Module& module) {
  const Tensor& tiles = module.outline("trellis", kWord16Types, 3);
  const int64_t columns = tiles.dim(0) * trellis::kTileSide;
  const int64_t channels = tiles.dim(1) * trellis::kTileSide;
  const int64_t whole_bits = tiles.dim(2) / 16;
  const double bits = static_cast<double>(tiles.dim(2)) / 16;
  if (columns % kHadamardBlock != 0 || channels % kHadamardBlock != 0 || tiles.dim(2) % 8 != 0 ||
      whole_bits < 1 || whole_bits > (stores_half_bits(module) ? trellis::kMostBitsWithAHalf : 8)) {
    refuse(
        "trellis is {}; expected [K/16, N/16, 16 · bits] for multiples of 128 inputs and "
        "outputs, and 1 to 8 bits, or 1.5, 2.5 or 3.5",
        tiles.describe());
  }
  if (stores_half_bits(module) && !module.has("mul1")) {
    refuse("trellis is {}, which means {} bits, but only the codebook mul1 has half bits",
           tiles.describe(), bits);
  }
  expect_scales(module, "su", columns);
  expect_scales(module, "sv", channels);
  return summary_of("exl3", bits, -1, channels, columns);
}

Tensor read_scales(const Module& module, const std::string& side) {
  if (!has_only_signs(module, side)) return module.load(scales_name(side));
  const Tensor signs = module.load(side);
  Tensor scales = Tensor::zeros(DType::kF16, {16 * signs.size()});
  for (int64_t i = 0; i < scales.size(); ++i) {
    const bool negative = (signs.data<uint16_t>()[i / 16] >> i % 16 & 1) != 0;
    scales.mutable_data<uint16_t>()[i] = float_to_half(negative ? -1 : 1);
  }
  return scales;
}

bool has_codebook(const Module& module, std::string_view name, uint32_t multiplier) {
  if (!module.has(name)) return false;
  module.expect_one_element(name, kWord32Types);
  const uint32_t stored = *module.load(name).data<uint32_t>();
  if (stored != multiplier) refuse("{} is {:#010x}; expected {:#010x}", name, stored, multiplier);
  return true;
}

Element read_codebook(const Module& module) {
  const bool mcg = has_codebook(module, "mcg", trellis::kMcgMultiplier);
  const bool mul1 = has_codebook(module, "mul1", trellis::kMul1Multiplier);
  if (mcg && mul1) refuse("there are two codebooks, mcg and mul1");
  if (mcg) return Element::kTrellisMcg;
  if (stores_half_bits(module)) return Element::kTrellisMul1Half;
  return mul1 ? Element::kTrellisMul1 : Element::kTrellis3Inst;
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& /*threads*/) {
  Weight weight = blank_weight(summary, read_codebook(module));
  weight.before.scales = read_scales(module, "su");
  weight.before.hadamard = {kHadamardBlock};
  weight.after = {{kHadamardBlock}, read_scales(module, "sv")};
  if (const float divisor = module.conventions.divisor; divisor != 1) {
    if (module.has("bias")) refuse("a bias is not supported where the writer divides the weight");
    Tensor& scales = weight.after.scales = weight.after.scales.to_float().clone();
    for (int64_t i = 0; i < scales.size(); ++i) scales.mutable_data<float>()[i] *= divisor;
  }
  return weight;
}

CodePlace find_codes(const Module& /*module*/) { return {"trellis", 1}; }

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  return transposed(module.load("trellis"), threads)
      .reinterpret(DType::kU32, {codes.channels, codes.row_words()});
}

}  // namespace exl3_reader
}  // namespace

extern const Reader kExl3Reader{exl3_reader::summarize,
                                exl3_reader::read_tables,
                                exl3_reader::find_codes,
                                exl3_reader::read_codes,
                                {"trellis", "suh", "svh", "su", "sv", "mcg", "mul1"},
                                /*pads_features=*/true};

}  // namespace bitkiln
