#include "cpu/linear/packing.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "base/arithmetic.hpp"
#include "cpu/linear/condensed_codes.hpp"
#include "weight/trellis.hpp"

namespace bitkiln::cpu {
namespace {

constexpr int kStepSlots = 32;
constexpr int kHalfPanel = kPanel / 2;

// One panel of a row-major tensor, and its packed form. Only the side being written is changed.
struct Transfer {
  Direction direction;
  std::byte* rows;
  int64_t row_bytes;
  int channels;
  std::byte* packed;

  template <class T>
  void move(int64_t channel, int64_t entry, int64_t packed_entry) const {
    T& plain = reinterpret_cast<T*>(rows + channel * row_bytes)[entry];
    T& arranged = reinterpret_cast<T*>(packed)[packed_entry];
    if (direction == Direction::kPack) {
      arranged = plain;
    } else {
      plain = arranged;
    }
  }

  // Between [channel][entry] and [entry][kPanel], in blocks that stay in the first-level cache.
  template <class T>
  void transpose(int64_t entries) const {
    constexpr int64_t kBlock = 64 / sizeof(T);
    const Transfer local = *this;  // which the stores below cannot alias
    for (int64_t first = 0; first < entries; first += kBlock) {
      const int64_t end = std::min(entries, first + kBlock);
      for (int c = 0; c < local.channels; ++c) {
        for (int64_t i = first; i < end; ++i) local.move<T>(c, i, i * kPanel + c);
      }
    }
  }
};

// A run of bits that moves as one, with its positions among the words of 32 slots.
struct BitMove {
  int from;
  int to;
  int width;
};

std::vector<BitMove> moves_into_quads(int bits, Direction direction) {
  std::vector<BitMove> moves;
  for (int slot = 0; slot < kStepSlots; ++slot) {
    for (int done = 0; done < bits;) {
      const int plain = slot * bits + done;
      const int in_stream = slot / 4 * bits + done;
      const int packed = in_stream / 8 * 32 + slot % 4 * 8 + in_stream % 8;
      const int width = std::min({bits - done, 32 - plain % 32, 8 - in_stream % 8});
      moves.push_back(direction == Direction::kPack ? BitMove{plain, packed, width}
                                                    : BitMove{packed, plain, width});
      done += width;
    }
  }
  return moves;
}

// Rearranges the bits of [word][kChannels] words in place. Channels move alike, so it vectorises.
template <int kChannels = kPanel>
void rearrange(const MatrixFormat& format, Direction direction, std::byte* panel) {
  auto* words = reinterpret_cast<uint32_t*>(panel);
  for (const Segment& segment : format.segments) {
    const std::vector<BitMove> moves = moves_into_quads(segment.bits, direction);
    const int64_t step_words = int64_t{segment.bits} * kChannels;
    for (int64_t slot = 0; slot < segment.slots; slot += kStepSlots, words += step_words) {
      if (segment.bits == 8) continue;
      std::array<uint32_t, size_t{8} * kChannels> moved;
      std::fill_n(moved.begin(), step_words, 0);
      for (const auto [from, to, width] : moves) {
        const uint32_t* source = words + int64_t{from / 32} * kChannels;
        uint32_t* target = moved.data() + int64_t{to / 32} * kChannels;
        const uint32_t mask = (1U << width) - 1;
        for (int c = 0; c < kChannels; ++c) target[c] |= (source[c] >> from % 32 & mask) << to % 32;
      }
      std::copy_n(moved.begin(), step_words, words);
    }
  }
}

void transfer_tiles(const Segment& segment, const Transfer& transfer) {
  constexpr int kLanes = 32;
  const int bits = segment.bits;
  for (int lane = 0; lane < transfer.channels / 2; ++lane) {
    const int tile_channel = lane / 8 * trellis::kTileSide;
    for (int64_t chunk = 0; chunk < segment.slots / kChunk; ++chunk) {
      for (int word = 0; word < bits; ++word) {
        transfer.move<uint32_t>(tile_channel, (chunk * 8 + lane % 8) * bits + word,
                                (chunk * bits + word) * kLanes + lane);
      }
    }
  }
}

// A lane's string is an odd number of 16-bit pieces here, and the top of a word comes first.
void transfer_tiles_with_half_bits(const Segment& segment, const Transfer& transfer) {
  constexpr int kLanes = 32;
  const int bits = segment.bits;
  const int pieces = 2 * bits + 1;
  for (int lane = 0; lane < transfer.channels / 2; ++lane) {
    const int tile_channel = lane / 8 * trellis::kTileSide;
    for (int64_t chunk = 0; chunk < segment.slots / kChunk; ++chunk) {
      for (int piece = 0; piece < pieces; ++piece) {
        const bool is_left_over = piece == 2 * bits;
        const int64_t word =
            chunk / 2 * pieces + (is_left_over ? 2 * bits : chunk % 2 * bits + piece / 2);
        const int64_t half = 1 - (is_left_over ? chunk : piece) % 2;
        transfer.move<uint16_t>(tile_channel, ((chunk * 8 + lane % 8) * pieces + piece) ^ 1,
                                2 * (word * kLanes + lane) + half);
      }
    }
  }
}

bool is_byte_float(const MatrixFormat& format) {
  const CodeTraits traits = traits_of(format.element);
  return traits.family == CodeFamily::kMinifloat && traits.bits == 8;
}

void transfer_codes(const MatrixFormat& format, Transfer transfer) {
  const int64_t words = format.row_words();
  if (has_half_bit(format.element)) {
    transfer_tiles_with_half_bits(format.segments.front(), transfer);
  } else if (is_trellis(format.element)) {
    transfer_tiles(format.segments.front(), transfer);
  } else if (is_byte_float(format)) {
    transfer.transpose<uint16_t>(words * 2);
  } else if (transfer.direction == Direction::kPack) {
    transfer.transpose<uint32_t>(words);
    rearrange(format, Direction::kPack, transfer.packed);
  } else {
    std::vector<std::byte> copy(transfer.packed, transfer.packed + words * kPanel * 4);
    transfer.packed = copy.data();
    rearrange(format, Direction::kUnpack, transfer.packed);
    transfer.transpose<uint32_t>(words);
  }
}

void transfer_nibbles(int64_t units, const Transfer& transfer) {
  for (int c = 0; c < transfer.channels; ++c) {
    const int shift = c / kHalfPanel * 4;
    for (int64_t unit = 0; unit < units; ++unit) {
      std::byte& plain = transfer.rows[c * transfer.row_bytes + unit];
      std::byte& pair = transfer.packed[unit * kHalfPanel + c % kHalfPanel];
      if (transfer.direction == Direction::kPack) {
        pair |= plain << shift;
      } else {
        plain = pair >> shift & std::byte{15};
      }
    }
  }
}

void transfer_table(const Layout::Table& table, int64_t units, const Transfer& transfer) {
  if (table.narrow) return transfer_nibbles(units, transfer);
  switch (table.unit_bytes / kPanel) {
    case 1:
      return transfer.transpose<uint8_t>(units);
    case 2:
      return transfer.transpose<uint16_t>(units);
    default:
      return transfer.transpose<uint32_t>(units);
  }
}

Transfer transfer_of(Direction direction, const Tensor& tensor, int64_t panel,
                     const std::byte* packed) {
  const int64_t row_bytes = tensor.bytes() / tensor.dim(0);
  return {direction, const_cast<std::byte*>(tensor.data()) + panel * kPanel * row_bytes, row_bytes,
          static_cast<int>(std::min<int64_t>(kPanel, tensor.dim(0) - panel * kPanel)),
          const_cast<std::byte*>(packed)};
}

void mark_nan_channels(Element element, const uint8_t* codes, int64_t slots, float* initial_sums) {
  const bool all_ones = traits_of(element).nans == NanCodes::kAllOnes;
  const uint8_t mask = all_ones ? 0x7F : 0xFF;
  const uint8_t nan = all_ones ? 0x7F : 0x80;
  std::array<uint8_t, size_t{2} * kPanel> found{};
  for (int64_t slot = 0; slot < slots; slot += 2, codes += found.size()) {
    for (size_t i = 0; i < found.size(); ++i) found[i] |= (codes[i] & mask) == nan ? 1 : 0;
  }
  for (size_t c = 0; c < kPanel; ++c) {
    const bool has_nan = (found[2 * c] | found[2 * c + 1]) != 0;
    initial_sums[c] = has_nan ? std::numeric_limits<float>::quiet_NaN() : 0.0F;
  }
}

int64_t code_bytes_of(const MatrixFormat& format, const Span& span) {
  if (is_condensed(format.element)) return condensed_bytes(format.element, span.slots);
  const int bits = pair_bits(format.element, format.segments[span.segment].bits);
  return int64_t{span.slots} * bits * kPanel / 16;
}

std::vector<Span> spans_of(const MatrixFormat& format) {
  std::vector<Span> spans;
  Span span{};
  for (const Segment& segment : format.segments) {
    for (int64_t left = segment.slots; left > 0; left -= span.slots) {
      span.slots = static_cast<int>(std::min<int64_t>(left, kSpan));
      span.unit = segment.unit;
      span.units = static_cast<int>(segment.units_in(span.slots));
      spans.push_back(span);
      span.first_slot += span.slots;
      span.first_unit += span.units;
      span.first_byte += code_bytes_of(format, span);
    }
    ++span.segment;
  }
  return spans;
}

}  // namespace

Layout::Layout(MatrixFormat format)
    : format_(std::move(format)),
      spans_(spans_of(format_)),
      panels_(ceil_div(format_.channels, kPanel)),
      panel_bytes_(spans_.back().first_byte + code_bytes_of(format_, spans_.back())),
      units_(format_.units()),
      bytes_(panels_ * panel_bytes()) {
  std::ranges::copy(format_.table, table_.values);
  for (size_t i = 0; i < sizeof table_.planes[0]; ++i) {
    const auto bits = std::bit_cast<uint32_t>(format_.table[i % kTableEntries]);
    for (int byte = 0; byte < 4; ++byte)
      table_.planes[byte][i] = static_cast<uint8_t>(bits >> 8 * byte);
  }
  for (size_t i = 0; format_.has_table_of_bytes() && i < sizeof table_.bytes; ++i) {
    table_.bytes[i] = static_cast<int8_t>(format_.table[i % kTableEntries]);
  }
  const auto append = [&](int entry_bits, int64_t entries) {
    const Table table{bytes_, kPanel * entry_bits / 8, entry_bits == 4};
    bytes_ = round_up(table.at(panels_ * entries), 64);
    return table;
  };
  if (format_.scales != ScaleKind::kNone) scales_ = append(bits_of(format_.scales), units_);
  if (format_.has_zero_points) {
    const int bits = std::ranges::min(format_.segments, {}, &Segment::bits).bits;
    zero_points_ = append(bits <= 4 ? 4 : 8, units_);
  }
  if (format_.has_offsets) offsets_ = append(bits_of(format_.scales), units_);
  if (has_block_factors(format_.scales)) {
    static_assert(kFactorSlots == kSpan);
    scale_factors_ = append(16, std::ssize(spans_));
    if (format_.has_offsets) offset_factors_ = append(16, std::ssize(spans_));
  }
  if (is_byte_float(format_) && traits_of(format_.element).nans != NanCodes::kTopExponent) {
    initial_sums_ = std::exchange(bytes_, bytes_ + panels_ * kPanel * 4);
  }
  if (format_.is_ragged()) unit_in_block_ = std::exchange(bytes_, bytes_ + format_.slots());
}

const float* Layout::initial_sums(const std::byte* matrix) const {
  return initial_sums_ < 0 ? nullptr : reinterpret_cast<const float*>(matrix + initial_sums_);
}

std::vector<std::byte> Layout::widened_panel(const std::byte* bytes, int64_t panel) const {
  std::vector<std::byte> plain(two_bit_bytes(format_.slots()));
  for (const Span& span : spans_) {
    widen_span(format_.element, span.slots, bytes + codes_at(panel, span.first_byte),
               &plain[two_bit_bytes(span.first_slot)]);
  }
  return plain;
}

void Layout::transfer_condensed_codes(Direction direction, const Matrix& matrix, int64_t panel,
                                      const std::byte* bytes) const {
  const bool packs = direction == Direction::kPack;
  std::vector<std::byte> plain =
      packs ? std::vector<std::byte>(two_bit_bytes(format_.slots())) : widened_panel(bytes, panel);
  transfer_codes(format_, transfer_of(direction, matrix.words, panel, plain.data()));
  if (!packs) return;
  for (const Span& span : spans_) {
    condense_span(format_.element, span.slots, &plain[two_bit_bytes(span.first_slot)],
                  const_cast<std::byte*>(bytes) + codes_at(panel, span.first_byte));
  }
}

void Layout::transfer_panel(Direction direction, const Matrix& matrix, int64_t panel,
                            const std::byte* bytes) const {
  const auto of = [&](const Tensor& rows, int64_t offset) {
    return transfer_of(direction, rows, panel, bytes + offset);
  };
  if (is_condensed(format_.element)) {
    transfer_condensed_codes(direction, matrix, panel, bytes);
  } else {
    transfer_codes(format_, of(matrix.words, codes_at(panel, 0)));
  }
  const auto transfer = [&](const Table& table, const Tensor& rows) {
    if (rows) transfer_table(table, rows.dim(1), of(rows, table.at(panel * rows.dim(1))));
  };
  transfer(scales_, matrix.scales);
  transfer(zero_points_, matrix.zero_points);
  transfer(offsets_, matrix.offsets);
  transfer(scale_factors_, matrix.scale_factors);
  transfer(offset_factors_, matrix.offset_factors);
}

void Layout::pack(const Matrix& matrix, std::byte* bytes, const Threads& threads) const {
  std::fill(bytes + codes_at(panels_ - 1, 0), bytes + bytes_, std::byte{0});
  std::copy_n(matrix.unit_in_block.data(), matrix.unit_in_block.size(), bytes + unit_in_block_);
  threads.for_each(panels_, [&](int64_t panel) {
    transfer_panel(Direction::kPack, matrix, panel, bytes);
    const std::byte* codes = bytes + codes_at(panel, 0);
    if (initial_sums_ >= 0) {
      mark_nan_channels(format_.element, reinterpret_cast<const uint8_t*>(codes), format_.slots(),
                        reinterpret_cast<float*>(bytes + initial_sums_) + panel * kPanel);
    }
  });
}

Matrix Layout::unpack(const std::byte* bytes, const Threads& threads) const {
  Matrix matrix = Matrix::blank(format_);
  if (format_.is_ragged()) {
    std::copy_n(bytes + unit_in_block_, format_.slots(), matrix.unit_in_block.mutable_data());
  }
  threads.for_each(
      panels_, [&](int64_t panel) { transfer_panel(Direction::kUnpack, matrix, panel, bytes); });
  return matrix;
}

Matrix Layout::unpack_channel(const std::byte* bytes, int64_t channel) const {
  MatrixFormat format = format_;
  format.channels = 1;
  Matrix matrix = Matrix::blank(format);
  const int64_t panel = channel / kPanel;
  const int64_t lane = channel % kPanel;
  const auto copy_lane = [&](const std::byte* entries, int64_t size, Tensor& row) {
    std::byte* out = row.mutable_data();
    for (int64_t i = 0, count = row.bytes() / size; i < count; ++i, out += size) {
      std::copy_n(entries + (i * kPanel + lane) * size, size, out);
    }
  };
  if (is_condensed(format.element)) {
    copy_lane(widened_panel(bytes, panel).data(), 4, matrix.words);
  } else {
    copy_lane(bytes + codes_at(panel, 0), is_byte_float(format) ? 2 : 4, matrix.words);
  }
  if (!is_byte_float(format)) rearrange<1>(format, Direction::kUnpack, matrix.words.mutable_data());

  const auto copy_table = [&](const Table& table, Tensor& row) {
    if (!row) return;
    const std::byte* entries = bytes + table.at(panel * row.dim(1));
    if (!table.narrow) return copy_lane(entries, table.unit_bytes / kPanel, row);
    for (int64_t unit = 0; unit < row.dim(1); ++unit) {
      const std::byte pair = entries[unit * kHalfPanel + lane % kHalfPanel];
      row.mutable_data()[unit] = pair >> lane / kHalfPanel * 4 & std::byte{15};
    }
  };
  copy_table(scales_, matrix.scales);
  copy_table(zero_points_, matrix.zero_points);
  copy_table(offsets_, matrix.offsets);
  copy_table(scale_factors_, matrix.scale_factors);
  copy_table(offset_factors_, matrix.offset_factors);
  return matrix;
}

}  // namespace bitkiln::cpu
