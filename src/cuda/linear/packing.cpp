#include "cuda/linear/packing.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/error.hpp"
#include "cuda/linear/condensed_codes.hpp"
#include "cuda/linear/nibble_order.hpp"
#include "cuda/linear/normalizers.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int kMaxBlockWords = kBlockSlots * 8 / 32;

// The words of one block of a strip's channels, as a Matrix orders them.
using BlockRows = std::array<std::array<uint32_t, kMaxBlockWords>, kStripChannels>;

// Where one record's numbers are in a Matrix.
struct Place {
  const RecordFormat& format;
  int64_t first_channel;
  int rows;
  int64_t first_word;  // in a row
  int64_t first_unit;
  int64_t first_slot;
  int64_t offset;       // of the record in the packed matrix
  int paired_channels;  // the matrix's channels if it pairs gates, or else 0

  int64_t channel(int row) const {
    const auto packed = static_cast<int>(first_channel + row);
    return paired_channels > 0 ? output_of_paired(packed, paired_channels) : packed;
  }
};

// A lane's two streams, one in each half of its words, taking or giving a pair of codes at a time.
template <int kBits>
struct LaneWords {
  static constexpr uint32_t kMask = (1U << kBits) - 1;
  static constexpr uint32_t twice(uint32_t half) { return (half & 0xFFFF) * 0x10001U; }

  std::array<uint32_t, 2 * kBits + 1> words{};

  void put(int field, uint32_t codes) {
    const int offset = field * kBits % 16;
    const int below = std::min(kBits, 16 - offset);
    const uint32_t halves = (codes & kMask) | (codes >> kBits) << 16;
    words[field * kBits / 16] |= (halves & twice((1U << below) - 1)) << offset;
    words[field * kBits / 16 + 1] |= halves >> below & twice(kMask >> below);
  }

  uint32_t get(int field) const {
    const int offset = field * kBits % 16;
    const int below = std::min(kBits, 16 - offset);
    const uint32_t halves = (words[field * kBits / 16] >> offset & twice((1U << below) - 1)) |
                            (words[field * kBits / 16 + 1] & twice(kMask >> below)) << below;
    return (halves & kMask) | (halves >> 16) << kBits;
  }
};

constexpr int row_of(int lane, int pair) { return lane / 4 + 8 * (pair % 2); }

// Counted in pairs of slots.
constexpr int column_of(int lane, int pair) { return pair / 2 * 4 + lane % 4; }

template <int kBits>
void pack_codes(const BlockRows& rows, std::byte* record) {
  constexpr RecordFormat kFormat{.bits = kBits};
  for (int group = 0; group < kLanes; group += 4) {
#pragma GCC unroll 4
    for (int quarter = 0; quarter < 4; ++quarter) {
      LaneWords<kBits> lane;
#pragma GCC unroll 32
      for (int pair = 0; pair < 32; ++pair) {
        lane.put(field_of(pair, kBits),
                 get_field(rows[row_of(group, pair)].data(), 2 * kBits, column_of(quarter, pair)));
      }
      for (int word = 0; word < 2 * kBits; word += 2) {
        std::memcpy(record + kFormat.word_offset(group + quarter, word), &lane.words[word], 8);
      }
    }
  }
}

template <int kBits>
void unpack_codes(const std::byte* record, BlockRows& rows) {
  constexpr RecordFormat kFormat{.bits = kBits};
  for (int index = 0; index < kLanes; ++index) {
    LaneWords<kBits> lane;
    for (int word = 0; word < 2 * kBits; word += 2) {
      std::memcpy(&lane.words[word], record + kFormat.word_offset(index, word), 8);
    }
#pragma GCC unroll 32
    for (int pair = 0; pair < 32; ++pair) {
      put_field(rows[row_of(index, pair)].data(), 2 * kBits, column_of(index, pair),
                lane.get(field_of(pair, kBits)));
    }
  }
}

constexpr std::array kPackCodes{pack_codes<1>, pack_codes<2>, pack_codes<3>, pack_codes<4>,
                                pack_codes<5>, pack_codes<6>, pack_codes<7>, pack_codes<8>};
constexpr std::array kUnpackCodes{unpack_codes<1>, unpack_codes<2>, unpack_codes<3>,
                                  unpack_codes<4>, unpack_codes<5>, unpack_codes<6>,
                                  unpack_codes<7>, unpack_codes<8>};

// Calls visit(index in the matrix's words, index in the record) for each piece of trellis codes. A
// tile's stream runs from the top of each word down, and each lane owns a run of it.
template <int kPieceBits, class Visit>
void for_each_trellis_piece(const Place& place, int64_t row_words, const Visit& visit) {
  constexpr int kInWord = 32 / kPieceBits;
  const int run = 4 * place.format.pair_bits() / kPieceBits;
  const int64_t first =
      kInWord * (place.first_channel * row_words + place.first_word * kStripChannels);
  for (int step = 0; step < kBlockSteps; ++step) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int piece = 0; piece < run; ++piece) {
        const int own = step * run + piece;
        visit(first + step * kLanes * run + ((lane * run + run - 1 - piece) ^ (kInWord - 1)),
              place.format.word_offset(lane, own / kInWord) * kInWord / 4 + own % kInWord);
      }
    }
  }
}

void copy_nibble(const std::byte* source, int64_t from, std::byte* target, int64_t to) {
  constexpr std::byte kNibble{15};
  const std::byte nibble = source[from / 2] >> from % 2 * 4 & kNibble;
  target[to / 2] = (target[to / 2] & ~(kNibble << to % 2 * 4)) | nibble << to % 2 * 4;
}

// Calls visit(index in the matrix's table, index in the record's).
template <class Visit>
void for_each_table_entry(const Place& place, const Tensor& table, const Visit& visit) {
  if (!table) return;
  const int64_t width = table.dim(1);
  for (int row = 0; row < place.rows; ++row) {
    for (int unit = 0; unit < place.format.units(); ++unit) {
      visit(place.channel(row) * width + place.first_unit + unit,
            place.format.table_index(row, unit));
    }
  }
}

void pack_table(const Place& place, const Tensor& table, int field_bits, std::byte* fields) {
  const int size = field_bits / 8;
  for_each_table_entry(place, table, [&](int64_t entry, int field) {
    if (field_bits == 4) {
      fields[field / 2] |= table.data()[entry] << 4 * (field % 2);
    } else {
      for (int i = 0; i < size; ++i) fields[field * size + i] = table.data()[entry * size + i];
    }
  });
}

void unpack_table(const Place& place, const std::byte* fields, int field_bits, Tensor& table) {
  const int size = field_bits / 8;
  for_each_table_entry(place, table, [&](int64_t entry, int field) {
    if (field_bits == 4) {
      table.mutable_data()[entry] = fields[field / 2] >> 4 * (field % 2) & std::byte{15};
    } else {
      for (int i = 0; i < size; ++i)
        table.mutable_data()[entry * size + i] = fields[field * size + i];
    }
  });
}

// Calls visit(byte in the matrix's table, byte in the record) for each block factor.
template <class Visit>
void for_each_factor(const Place& place, const Tensor& table, bool of_offsets, const Visit& visit) {
  static_assert(kFactorSlots == kBlockSlots);
  for (int row = 0; table && row < place.rows; ++row) {
    visit(2 * (place.channel(row) * table.dim(1) + place.first_slot / kBlockSlots),
          place.format.factor_offset(row, of_offsets));
  }
}

void pack_marks(const uint8_t* unit_in_block, std::byte* marks) {
  for (int slot = 2; slot < kBlockSlots; slot += 2) {
    if (unit_in_block[slot] != unit_in_block[slot - 1])
      marks[slot / 16] |= std::byte{1} << slot / 2 % 8;
  }
}

void unpack_marks(const std::byte* marks, uint8_t* unit_in_block) {
  for (int slot = 0, unit = 0; slot < kBlockSlots; slot += 2) {
    unit += std::to_integer<int>(marks[slot / 16] >> slot / 2 % 8) & 1;
    unit_in_block[slot] = unit_in_block[slot + 1] = static_cast<uint8_t>(unit);
  }
}

template <class Visit>
void for_each_record(const PackedMatrix& packed, const Threads& threads, const Visit& visit) {
  const int paired_channels = packed.pairs_gates() ? static_cast<int>(packed.format().channels) : 0;
  threads.for_ranges(packed.strips(), 4, [&](int64_t begin, int64_t end) {
    int64_t word = 0;
    int64_t unit = 0;
    int64_t slot = 0;
    int64_t offset = 0;
    for (size_t segment = 0; segment < packed.records().size(); ++segment) {
      const RecordFormat& format = packed.records()[segment];
      for (int block = 0; block < packed.blocks(segment); ++block) {
        for (int64_t strip = begin; strip < end; ++strip) {
          const int64_t channel = strip * kStripChannels;
          const auto rows = std::min<int64_t>(kStripChannels, packed.format().channels - channel);
          visit(Place{format, channel, static_cast<int>(rows), word, unit, slot,
                      offset + strip * format.bytes(), paired_channels});
        }
        word += kBlockSlots / 2 * format.pair_bits() / 32;
        unit += format.units();
        slot += kBlockSlots;
        offset += int64_t{packed.strips()} * format.bytes();
      }
    }
  });
}

// The decoder has no instruction to spare for the NaN of a type without infinities, and would read
// it as a number. `table` has a row of bytes for each channel.
void refuse_nans(std::string_view what, const Tensor& table, DType type, const Threads& threads) {
  const bool unsigned_zero = type == DType::kE4M3Fnuz || type == DType::kE5M2Fnuz;
  if (type != DType::kE4M3 && type != DType::kE8M0 && !unsigned_zero) return;
  const uint8_t mask = type == DType::kE4M3 ? 0x7F : 0xFF;
  const uint8_t nan = unsigned_zero ? 0x80 : mask;
  threads.for_ranges(table.dim(0), 256, [&](int64_t begin, int64_t end) {
    const int64_t width = table.bytes() / table.dim(0);
    for (int64_t channel = begin; channel < end; ++channel) {
      const uint8_t* codes = table.data<uint8_t>() + channel * width;
      uint8_t found = 0;
      for (int64_t i = 0; i < width; ++i) found |= (codes[i] & mask) == nan ? 1 : 0;
      if (found == 0) continue;
      fail<FormatError>("the {} {} of output {} hold a NaN, which a GPU does not take",
                        name_of(type), what, channel);
    }
  });
}

BytePlanes planes_of(const MatrixFormat& format) {
  const CodeTable& values = format.table;
  BytePlanes planes{.of_bytes = format.has_table_of_bytes()};
  const auto [least, most] = std::ranges::minmax(values);
  std::frexp(std::max(-least, most), &planes.exponent);
  constexpr int kLimit = 60;  // leaves room in fp32 for the normalizers
  if (std::abs(planes.exponent) > kLimit) {
    fail("a GPU takes no table of values from {} to {}", least, most);
  }
  planes.exponent = -planes.exponent;
  for (int code = 0; code < kTableEntries; ++code) {
    const auto put = [&](u32* words, uint16_t rounded) {
      const u32 bits = planes.of_bytes ? static_cast<u32>(values[code] + 128) : rounded;
      words[code / 4] |= (bits & 0xFF) << code % 4 * 8;
      words[4 + code / 4] |= bits >> 8 << code % 4 * 8;
    };
    const float scaled = std::ldexp(values[code], planes.exponent);
    put(planes.halves, float_to_half(scaled));
    put(planes.bfloats, float_to_bfloat(scaled));
  }
  return planes;
}

void pack_record_codes(const Place& place, const Tensor& words, std::byte* record) {
  const RecordFormat& format = place.format;
  const int64_t row_words = words.dim(1);
  const CodeFamily family = family_of(format.element);
  if (has_half_bit(format.element)) {
    return for_each_trellis_piece<4>(place, row_words, [&](int64_t from, int to) {
      copy_nibble(words.data(), from, record, to);
    });
  }
  if (family == CodeFamily::kTrellis) {
    return for_each_trellis_piece<8>(
        place, row_words, [&](int64_t from, int to) { record[to] = words.data()[from]; });
  }
  BlockRows rows{};
  const uint32_t* first = words.data<uint32_t>() + place.first_word;
  for (int row = 0; row < place.rows; ++row) {
    std::copy_n(first + place.channel(row) * row_words, 4 * format.bits, rows[row].data());
  }
  if (is_condensed(format.element)) {
    TwoBitCodes codes;
    pack_codes<2>(rows, codes.data());
    return condense_codes(format, codes, record);
  }
  kPackCodes[format.bits - 1](rows, record);
  if (has_own_nibble_order(format.element)) reorder_nibbles(format.element, record);
}

void unpack_record_codes(const Place& place, const std::byte* record, Tensor& words) {
  const RecordFormat& format = place.format;
  const int64_t row_words = words.dim(1);
  const CodeFamily family = family_of(format.element);
  if (has_half_bit(format.element)) {
    return for_each_trellis_piece<4>(place, row_words, [&](int64_t to, int from) {
      copy_nibble(record, from, words.mutable_data(), to);
    });
  }
  if (family == CodeFamily::kTrellis) {
    return for_each_trellis_piece<8>(
        place, row_words, [&](int64_t to, int from) { words.mutable_data()[to] = record[from]; });
  }
  std::array<std::byte, kNibbleCodeBytes> restored;
  if (has_own_nibble_order(format.element)) {
    std::copy_n(std::exchange(record, restored.data()), restored.size(), restored.data());
    restore_nibbles(format.element, restored.data());
  }
  BlockRows rows{};
  if (is_condensed(format.element)) {
    unpack_codes<2>(widen_codes(format, record).data(), rows);
  } else {
    kUnpackCodes[format.bits - 1](record, rows);
  }
  uint32_t* first = words.mutable_data<uint32_t>() + place.first_word;
  for (int row = 0; row < place.rows; ++row) {
    std::copy_n(rows[row].data(), 4 * format.bits, first + place.channel(row) * row_words);
  }
}

}  // namespace

PackedMatrix::PackedMatrix(MatrixFormat format, bool pairs_gates)
    : format_(std::move(format)), pairs_gates_(pairs_gates) {
  if (format_.rounds_to_int8 && format_.scales != ScaleKind::kF16) {
    fail("on a GPU, weights that round to int8 need float16 scales; these are {}",
         format_.describe());
  }
  for (const Segment& segment : format_.segments) {
    records_.push_back(
        {.element = format_.element,
         .bits = segment.bits,
         .unit = segment.unit,
         .zero_point = format_.has_zero_points ? 0 : segment.zero_point,
         .scales = format_.scales,
         .has_zero_points = format_.has_zero_points,
         .rounds_to_int8 = format_.rounds_to_int8,
         .ragged_units = segment.ragged_units,
         .has_offsets = format_.has_offsets,
         .table = format_.element == Element::kTable ? planes_of(format_) : BytePlanes{}});
    normalizers_offset_ += segment.slots / kBlockSlots * strips() * records_.back().bytes();
  }
}

PackedMatrix::PackedMatrix(MatrixFormat format, const RecordFormat& record)
    : format_(std::move(format)),
      records_{record},
      normalizers_offset_(int64_t{blocks(0)} * strips() * record.tail_bytes()) {}

int PackedMatrix::strips() const {
  return static_cast<int>(ceil_div(format_.channels, kStripChannels));
}

int PackedMatrix::blocks(size_t segment) const {
  return static_cast<int>(format_.segments[segment].slots / kBlockSlots);
}

int64_t PackedMatrix::bytes() const {
  return normalizers_offset_ + (format_.scales == ScaleKind::kNone ? 0 : format_.channels * 4);
}

void PackedMatrix::pack(const Matrix& matrix, std::byte* bytes, const Threads& threads) const {
  if (family_of(format_.element) == CodeFamily::kMinifloat)
    refuse_nans("weights", matrix.words, minifloat_type(format_.element), threads);
  if (matrix.scales) refuse_nans("scales", matrix.scales, matrix.scales.dtype(), threads);
  for_each_record(*this, threads, [&](const Place& place) {
    const RecordFormat& format = place.format;
    std::byte* record = bytes + place.offset;
    pack_record_codes(place, matrix.words, record);
    std::fill(record + format.scales_offset(), record + format.bytes(), std::byte{0});
    pack_table(place, matrix.scales, format.scale_bits(), record + format.scales_offset());
    pack_table(place, format.has_offsets ? matrix.offsets : matrix.zero_points, format.zero_bits(),
               record + format.zeros_offset());
    for (const bool of_offsets : {false, true}) {
      const Tensor& table = of_offsets ? matrix.offset_factors : matrix.scale_factors;
      for_each_factor(place, table, of_offsets, [&](int64_t from, int to) {
        std::memcpy(record + to, table.data() + from, 2);
      });
    }
    if (format.ragged()) {
      pack_marks(matrix.unit_in_block.data<uint8_t>() + place.first_slot,
                 record + format.marks_offset());
    }
  });
  if (!matrix.scales) return;
  const std::vector<float> normalizers =
      records_.front().has_fixed_normalizer()
          ? std::vector(format_.channels, std::ldexp(1.0F, kFixedNormalizerExponent))
          : normalizers_of(matrix, threads);
  std::memcpy(bytes + normalizers_offset_, normalizers.data(), normalizers.size() * sizeof(float));
}

Matrix PackedMatrix::unpack(const std::byte* bytes, const Threads& threads) const {
  Matrix matrix = Matrix::blank(format_);
  for_each_record(*this, threads, [&](const Place& place) {
    const RecordFormat& format = place.format;
    const std::byte* record = bytes + place.offset;
    unpack_record_codes(place, record, matrix.words);
    unpack_table(place, record + format.scales_offset(), format.scale_bits(), matrix.scales);
    unpack_table(place, record + format.zeros_offset(), format.zero_bits(),
                 format.has_offsets ? matrix.offsets : matrix.zero_points);
    for (const bool of_offsets : {false, true}) {
      Tensor& table = of_offsets ? matrix.offset_factors : matrix.scale_factors;
      for_each_factor(place, table, of_offsets, [&](int64_t to, int from) {
        std::memcpy(table.mutable_data() + to, record + from, 2);
      });
    }
    if (format.ragged() && place.first_channel == 0) {
      unpack_marks(record + format.marks_offset(),
                   matrix.unit_in_block.mutable_data<uint8_t>() + place.first_slot);
    }
  });
  return matrix;
}

}  // namespace bitkiln::cuda
