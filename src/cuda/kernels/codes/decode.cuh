#pragma once

#include "cuda/kernels/codes/condensed.cuh"
#include "cuda/kernels/codes/minifloat.cuh"
#include "cuda/kernels/codes/table.cuh"
#include "cuda/kernels/codes/trellis.cuh"

// Turns a lane's share of a record into tensor-core operands, with their zero points and scales.
namespace bitkiln::cuda {

// The operands of one record, as kType, with each unit's scale applied unless kScaling is kSums.
// The true weight is operand · kGain, times the unit's scale or over the channel's normalizer.
template <RecordFormat kFormat, Real kType, Scaling kScaling, bool kTableInShared = false>
struct Decoder {
  static constexpr CodeFamily kFamily = family_of(kFormat.element);
  static constexpr bool kIntegers = kFamily == CodeFamily::kInteger;
  static constexpr bool kTwoLevels = has_block_factors(kFormat.scales);
  static constexpr bool kHasScales = kFormat.has_unit_scales();
  static constexpr bool kScalesSums = kHasScales && kScaling == Scaling::kSums;
  static constexpr bool kScalesWeights = kHasScales && kScaling != Scaling::kSums;
  // The caller then adds each unit's offset, times the product of x with kOnes.
  static constexpr bool kOffsetsSums = kScalesSums && kFormat.has_offsets;
  // The four lanes of a quad have the same rows. So each works out one unit's recentring_of_lane(),
  // and the caller puts all four in every lane's record.
  static constexpr bool kSharesRecentrings = kScalesWeights && kTwoLevels && kFormat.has_offsets &&
                                             kFormat.units() == 4 &&
                                             kFormat.scales == ScaleKind::kBlockInt8;
  static constexpr int kUnitSteps = kFormat.unit / kStepSlots;

  // These two formats are defined by fp16 roundings.
  static constexpr Real kNative =
      is_trellis(kFormat.element) || kFormat.rounds_to_int8 ? Real::kF16 : kType;
  using Type = Float16<kNative>;
  using Table = TableCodes<kFormat, kNative>;
  using Minifloats = MinifloatCodes<kNative, kFormat.element>;

  // Scaled fp16 operands move up in range, so that a channel's small ones keep their bits: by way
  // of the normalized scale or, as squared scales have no normalizer, of the code.
  static constexpr bool kHasGain = kScalesWeights && kScaling == Scaling::kWeights &&
                                   kType == Real::kF16 && !Minifloats::kFiveBitExponent;
  // A minifloat's own multiplication moves into its scale.
  static constexpr bool kRaisesScales =
      kFamily == CodeFamily::kMinifloat && kScalesWeights && kType == Real::kBF16;
  static constexpr int kRaise = kRaisesScales ? Minifloats::kBfloatLag : 0;
  static constexpr bool kSquared = kFormat.scales == ScaleKind::kSquared;
  static constexpr bool kNormalizes = kScalesWeights && !kSquared;
  static constexpr float kNormalizerGain = kHasGain && !kSquared ? 0x1p15F : 1;
  using Integers =
      typename IntegersOf<kFormat.element, kNative, kFormat.bits, kHasGain && kSquared>::Codes;
  static constexpr int kExponent = [] {
    switch (kFamily) {
      case CodeFamily::kInteger:
        return kFormat.rounds_to_int8 ? -24 : Integers::kExponent;
      case CodeFamily::kMinifloat:
        return Minifloats::kExponent;
      case CodeFamily::kTable:
        return Table::kExponent;
      case CodeFamily::kTrellis:
        break;
    }
    return 0;
  }();
  static constexpr float kGain = power_of_two(-kExponent);
  static constexpr u32 kOnes = kOffsetsSums ? Type::power(kExponent) : 0;

  LaneRecord<kFormat> record;
  float normalizers[2];       // of the lane's two rows, times kNormalizerGain
  const float* unit_factors;  // of this block, for ScaleKind::kSquared
  u32 shared_table = 0;       // the address of the lane's bank

  BITKILN_INLINE float scale(int unit, int row) const {
    if constexpr (kTwoLevels) return two_level(false, unit, row, 1);
    const int index = 2 * unit + row;
    constexpr int kBits = kFormat.scale_bits();
    if constexpr (kBits == 16) {
      constexpr Real kStored = kFormat.scales == ScaleKind::kF16 ? Real::kF16 : Real::kBF16;
      return float_of_half<kStored>(record.scales[unit], row);
    }
    if constexpr (kFormat.scales == ScaleKind::kE4M3 && kConvertsE4M3)
      return float_of_half<Real::kF16>(halves_of_e4m3(record.scales[unit / 2], unit % 2), row);
    const u32 field = take_bits(record.scales, index * kBits, kBits);
    if constexpr (kFormat.scales == ScaleKind::kE4M3) {
      return float_from_bits((field & 0x7F) << 20 | (field & 0x80) << 24) * 0x1p120F;
    } else if constexpr (kFormat.scales == ScaleKind::kE8M0) {
      return fmaxf(float_from_bits(field << 23), 0x1p-127F);
    } else if constexpr (kSquared) {
      return float_of_half<Real::kF16>(squared_scales(unit), row);
    }
    return float_from_bits(field);
  }

  BITKILN_INLINE float offset(int unit, int row) const {
    if constexpr (kTwoLevels) {
      return two_level(true, unit, row, 1);
    } else if constexpr (kFormat.scales == ScaleKind::kF32) {
      return float_from_bits(record.zeros[2 * unit + row]);
    } else {
      constexpr Real kStored = kFormat.scales == ScaleKind::kF16 ? Real::kF16 : Real::kBF16;
      return float_of_half<kStored>(record.zeros[unit], row);
    }
  }

  BITKILN_INLINE Recentring recentring_of_lane(int lane) const {
    const u32 own_bytes = 0x10 + lane % 4 * 0x22;
    Decoder first = *this;
    first.record.scales[0] = pick_bytes(record.scales[0], record.scales[1], own_bytes);
    first.record.zeros[0] = pick_bytes(record.zeros[0], record.zeros[1], own_bytes);
    return first.recentring(0);
  }

  BITKILN_INLINE void decode(int step, u32 (&operand)[4]) const {
    BITKILN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int unit = kFormat.ragged() ? 2 * step + i / 2 : step / kUnitSteps;
      u32 value = unscaled_or_folded(4 * step + i, unit);
      if constexpr (kFormat.has_offsets && kScalesWeights) {
        static_assert(kScaling == Scaling::kWeights);
        if constexpr (kTwoLevels) {
          value = recentred_and_scaled(4 * step + i, unit);
        } else {
          value = scaled_and_offset(value, unit, i % 2);
        }
      } else if constexpr (kScalesWeights && kScaling == Scaling::kWeights) {
        value = Type::multiply(value, repeat_half(normalized_scales(unit), i % 2));
      }
      if constexpr (kNative != kType) {
        value = pair_of<kType>(float_of_half<kNative>(value, 0), float_of_half<kNative>(value, 1));
      }
      operand[i] = value;
    }
  }

 private:
  BITKILN_INLINE int stored_unit(int unit) const {
    return kFormat.ragged() ? take_bits(record.copied_units, 8 * unit, 8) : unit;
  }

  // A scale or offset with its block factor, times a power of two. As the second byte of a float,
  // an entry v reads as 2^15 + v, and one FMA then gives the exact product.
  BITKILN_INLINE float two_level(bool of_offsets, int unit, int row, float gain) const {
    constexpr bool kSigned = kFormat.scales == ScaleKind::kBlockInt8;
    const u32* words = of_offsets ? record.zeros : record.scales;
    const u32 bytes =
        kSigned ? words[unit / 2] ^ 0x80808080 : words[unit / 4] >> 4 * row & 0x0F0F0F0F;
    const int byte = kSigned ? unit % 2 * 2 + row : unit % 4;
    const float raised = float_from_bits(pick_bytes(bytes, 0x47000000, 0x7404 + 16 * byte));
    const float factor =
        float_of_half<Real::kF16>(record.block_factors[of_offsets ? 1 : 0], row) * gain;
    return fmaf(raised, factor, factor * (kSigned ? -32896.0F : -32768.0F));
  }

  // This and the next three give one half for each of the lane's rows.
  BITKILN_INLINE u32 squared_scales(int unit) const {
    using Half = Float16<Real::kF16>;
    using Roots = IntegerCodes<Real::kF16, 4, true>;
    const u32 word = record.scales[unit / 4];
    const u32 codes = pick_bytes(word, word >> 4, 0x400 + unit % 4 * 0x101);
    const u32 roots = Half::add(Roots::masked(&codes, 0), twice(0xE3FE));  // less 1023
    const float factor = unit_factors[stored_unit(unit)];
    return Half::multiply(Half::multiply(roots, roots), pair_of<Real::kF16>(factor, factor));
  }

  BITKILN_INLINE u32 normalized_scales(int unit) const {
    if constexpr (kSquared && kType == Real::kF16) return squared_scales(unit);
    if constexpr (kFormat.has_fixed_normalizer()) return fixed_normalized_scales(unit);
    if constexpr (kFormat.scales == ScaleKind::kE8M0 && (kHasGain || kType == Real::kBF16))
      return normalized_powers(unit);
    if constexpr (kTwoLevels) {
      return raised(pair_of<kType>(two_level(false, unit, 0, normalizers[0]),
                                   two_level(false, unit, 1, normalizers[1])));
    }
    return raised(pair_of<kType>(scale(unit, 0) * normalizers[0], scale(unit, 1) * normalizers[1]));
  }

  static BITKILN_INLINE u32 raised(u32 scales) {
    return kRaisesScales ? Type::multiply(scales, Type::power(kRaise)) : scales;
  }

  BITKILN_INLINE u32 fixed_normalized_scales(int unit) const {
    constexpr int kShift = kFixedNormalizerExponent + kRaise + (kHasGain ? 15 : 0);
    if constexpr (kType == Real::kF16 && kConvertsE4M3)
      return Type::multiply(halves_of_e4m3(record.scales[unit / 2], unit % 2), Type::power(kShift));
    using Scales = MinifloatCodes<kType, Element::kE4M3>;
    const u32 both = pick_bytes(record.scales[unit / 2], 0, unit % 2 == 0 ? 0x1404 : 0x3424);
    return Type::multiply(Scales::decode(&both, field_of(1, 8)),
                          Type::power(kShift - Scales::kExponent));
  }

  // Scales and normalizers are powers of two, so their exponents are added, as float16 subnormals.
  // A sum outside the range of kType gives 0 or infinity.
  BITKILN_INLINE u32 normalized_powers(int unit) const {
    using Half = Float16<Real::kF16>;
    const auto addend = [&](int row) {
      const int exponent = static_cast<int>(bits_of_float(normalizers[row]) >> 23 & 0xFF);
      return static_cast<float>(exponent - 2 * 127 + Type::kBias + kRaise) * 0x1p-24F;
    };
    const u32 both = pick_bytes(record.scales[unit / 2], 0, unit % 2 == 0 ? 0x4140 : 0x4342);
    const u32 sums = Half::add(both, pair_of<Real::kF16>(addend(0), addend(1)));
    const u32 signs = normalizers[0] < 0 ? Type::kSigns : 0;
    return (half_pair_clamp(sums, 0, twice(2 * Type::kBias + 1)) << Type::kMantissaBits) + signs;
  }

  // An offset cancels most or all of code · scale, so neither may be rounded before they are added.
  // That takes fp32 unless they are stored as kType.
  BITKILN_INLINE u32 scaled_and_offset(u32 codes, int unit, int row) const {
    const auto addend = [&](int of_row) {
      return offset(unit, of_row) * (normalizers[of_row] * (1 / kGain));
    };
    if constexpr (kFormat.scales == (kType == Real::kF16 ? ScaleKind::kF16 : ScaleKind::kBF16)) {
      return pair_fma<kType>(codes, repeat_half(normalized_scales(unit), row),
                             repeat_half(pair_of<kType>(addend(0), addend(1)), row));
    }
    const float factor = scale(unit, row) * normalizers[row];
    return pair_of<kType>(float_of_half<kType>(codes, 0) * factor + addend(row),
                          float_of_half<kType>(codes, 1) * factor + addend(row));
  }

  // The same with less work for each pair. The code whose weight is nearest to zero serves as a
  // zero point, and leaves an offset no larger than any weight. So both can be rounded to kType.
  BITKILN_INLINE Recentring recentring(int unit) const {
    constexpr float kLastCode = low_bits(kFormat.bits) / kGain;
    constexpr float kRounder = 0x1.8p23F / kGain;  // adding it rounds to a whole code
    float addends[2];
    float rests[2];
    BITKILN_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float step = two_level(false, unit, row, normalizers[row]);
      const float whole = two_level(true, unit, row, normalizers[row] * (1 / kGain));
      addends[row] =
          fmaf(saturated_ratio(whole, step * -kLastCode), -kLastCode, kRounder) - kRounder;
      rests[row] = fmaf(-step, addends[row], whole);
    }
    return {pair_of<kType>(addends[0], addends[1]), normalized_scales(unit),
            pair_of<kType>(rests[0], rests[1])};
  }

  BITKILN_INLINE u32 recentred_and_scaled(int pair, int unit) const {
    const Recentring own = kSharesRecentrings ? record.recentrings[unit] : recentring(unit);
    const u32 centred =
        pair_fma<kType>(Integers::masked(record.codes, pair), Integers::multiplier(pair),
                        repeat_half(own.addends, pair % 2));
    return pair_fma<kType>(centred, repeat_half(own.scales, pair % 2),
                           repeat_half(own.rests, pair % 2));
  }

  BITKILN_INLINE u32 zero_points(int unit) const {
    constexpr int kBits = kFormat.zero_bits();
    const u32 both = take_bits(record.zeros, 2 * unit * kBits, 2 * kBits);
    if constexpr (kBits == 8) return pick_bytes(both, 0, 0x4140);
    return both * (1 + (1 << (16 - kBits))) & twice(low_bits(kBits));
  }

  BITKILN_INLINE u32 unscaled_or_folded(int pair, int unit) const {
    if constexpr (kFormat.rounds_to_int8) {
      return rounded_to_int8(pair, unit);
    } else if constexpr (kIntegers) {
      u32 multiplier = Integers::multiplier(pair);
      u32 addend = Integers::addend(pair, kFormat.zero_point);
      if constexpr (kScalesWeights && kScaling == Scaling::kFolded) {
        multiplier = repeat_half(Type::multiply(normalized_scales(unit), multiplier), pair % 2);
        addend = repeat_half(Type::multiply(normalized_scales(unit), addend), pair % 2);
      } else if constexpr (kFormat.has_zero_points) {
        constexpr u32 kNegativeTop = Type::power(Type::kBias) ^ Type::kSigns;
        addend = repeat_half(Type::multiply(zero_points(unit), kNegativeTop), pair % 2);
      }
      return pair_fma<kNative>(Integers::masked(record.codes, pair), multiplier, addend);
    } else if constexpr (kFamily == CodeFamily::kTrellis) {
      return TrellisCodes<kFormat>::decode(record, pair);
    } else if constexpr (kFamily == CodeFamily::kTable) {
      if constexpr (kTableInShared)
        return look_up_in_shared(shared_table, record.codes[pair / 4], pair % 4);
      return Table::decode(record.codes, pair);
    } else {
      static_assert(kFamily == CodeFamily::kMinifloat);
      if constexpr (kRaisesScales) return Minifloats::template widened<kType>(record.codes, pair);
      return Minifloats::decode(record.codes, pair);
    }
  }

  // Subnormals are the multiples of 2^kExponent, so among them a product rounds to an integer.
  BITKILN_INLINE u32 rounded_to_int8(int pair, int unit) const {
    const u32 zero = kFormat.has_zero_points ? repeat_half(zero_points(unit), pair % 2)
                                             : twice(kFormat.zero_point);
    const u32 centred = pair_fma<kNative>(Integers::masked(record.codes, pair),
                                          Type::power(-Integers::place(pair)), zero ^ Type::kSigns);
    const u32 rounded = Type::multiply(centred, repeat_half(record.scales[unit], pair % 2));
    if constexpr (kScaling == Scaling::kFolded) return rounded;
    return half_pair_clamp(rounded, twice(128) ^ Type::kSigns, twice(127));
  }
};

}  // namespace bitkiln::cuda
