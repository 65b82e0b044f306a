#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/threads.hpp"
#include "cpu/simd/kernels.hpp"
#include "weight/lowering/matrix.hpp"

// The packed matrix, which is the same for every instruction set. A vector's lanes are channels, so
// kernels need no horizontal sums, and a unit's scales are one more vector.
//
// Channels are padded to whole panels. All codes come first, panel after panel, so that a thread
// reads one stream. Within a panel:
// - Integers and other 4-bit codes: 32 slots are [bits][kPanel] words. Byte i of a channel's words
//   is a stream of the 8 codes of slots i, 4 + i, 8 + i, ..., so one shift and one mask give a
//   *quad*: four consecutive slots, a byte each, as int8 dot products want them.
// - Binary and ternary codes: each span of that layout, condensed (simd/codes/condensed.hpp).
// - 8-bit floats: [slot / 2][kPanel][2] bytes, which widen to fp16 where they lie.
// - Trellis codes: 16 slots are [bits][4 tiles][8] words, the transpose of the tiles' [8][bits].
//   With half a bit more, each lane has 16 bits left over. Those of two such chunks follow the
//   second, as [4 tiles][8] words with the first's in the top half.
//
// Scales and zero points or offsets follow, each as [panel][unit][kPanel], and then any block
// factors as [panel][span][kPanel]. In a *narrow* table, byte c of a
// unit holds channels c and c + 32 as nibbles. A ragged matrix ends with its unit_in_block.
namespace bitkiln::cpu {

enum class Direction : uint8_t { kPack, kUnpack };

struct Span {
  int segment;
  int slots;
  int unit;
  int units;
  int64_t first_slot;
  int64_t first_unit;
  int64_t first_byte;  // among a panel's codes
};

class Layout {
 public:
  explicit Layout(MatrixFormat format);

  const MatrixFormat& format() const { return format_; }
  const std::vector<Span>& spans() const { return spans_; }
  int64_t panels() const { return panels_; }
  int64_t panel_bytes() const { return panel_bytes_; }
  int64_t bytes() const { return bytes_; }
  const CodeValueTable& table() const { return table_; }
  bool narrow_zero_points() const { return zero_points_.narrow; }

  // Offsets from the matrix's first byte.
  int64_t codes_at(int64_t panel, int64_t byte) const { return panel * panel_bytes() + byte; }
  int64_t scales_at(int64_t panel, int64_t unit) const { return scales_.at(panel * units_ + unit); }
  int64_t zero_points_at(int64_t panel, int64_t unit) const {
    return zero_points_.at(panel * units_ + unit);
  }

  int64_t offsets_at(int64_t panel, int64_t unit) const {
    return offsets_.at(panel * units_ + unit);
  }
  int64_t scale_factors_at(int64_t panel, int64_t span) const {
    return scale_factors_.at(panel * std::ssize(spans_) + span);
  }
  int64_t offset_factors_at(int64_t panel, int64_t span) const {
    return offset_factors_.at(panel * std::ssize(spans_) + span);
  }

  int64_t unit_in_block_at(int64_t slot) const { return unit_in_block_ + slot; }

  // Decoders do not look for NaN codes. Instead, a type whose NaN they would miss has a float per
  // channel that its sums start from: NaN if it has such a code, or else zero. Null if it has none.
  const float* initial_sums(const std::byte* matrix) const;

  void pack(const Matrix& matrix, std::byte* bytes, const Threads& threads) const;
  Matrix unpack(const std::byte* bytes, const Threads& threads) const;
  // A matrix of that channel alone. It must be neither ragged nor of trellis codes.
  Matrix unpack_channel(const std::byte* bytes, int64_t channel) const;

  struct Table {
    int64_t offset = 0;
    int64_t unit_bytes = 0;
    bool narrow = false;

    int64_t at(int64_t unit) const { return offset + unit * unit_bytes; }
  };

 private:
  std::vector<std::byte> widened_panel(const std::byte* bytes, int64_t panel) const;
  void transfer_condensed_codes(Direction direction, const Matrix& matrix, int64_t panel,
                                const std::byte* bytes) const;
  void transfer_panel(Direction direction, const Matrix& matrix, int64_t panel,
                      const std::byte* bytes) const;

  CodeValueTable table_{};
  MatrixFormat format_;
  std::vector<Span> spans_;
  int64_t panels_;
  int64_t panel_bytes_;
  int64_t units_;
  Table scales_;
  Table zero_points_;
  Table offsets_;
  Table scale_factors_;
  Table offset_factors_;
  int64_t initial_sums_ = -1;
  int64_t unit_in_block_ = 0;
  int64_t bytes_;
};

}  // namespace bitkiln::cpu
