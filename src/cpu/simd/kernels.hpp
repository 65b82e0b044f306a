#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.hpp"
#include "weight/element.hpp"

// What the code in simd/, which is compiled once per instruction set, offers to the rest. Nothing
// here may have a body: the linker could keep a copy built with instructions that the CPU lacks.
namespace bitkiln::cpu {

// A kernel call covers one *panel* of channels and one *span* of slots, in *chunks*. A span holds
// whole units of one segment.
constexpr int kPanel = 64;
constexpr int kSpan = 128;
constexpr int kChunk = 16;
constexpr int kSpanUnits = kSpan / kChunk;

// The entries of a unit of 16-bit floats are nearly always exact multiples of one power of two that
// fit in 24 bits. Split into that many int8 *limbs*, a row can use the int8 engine unrounded.
constexpr int kLimbs = 3;

// A kernel may read, and ignore, this many rows of cells past the last.
constexpr int kSpareRows = 16;

// A row's true entries in one unit are `scale` times its cells, which add up to `sum`.
struct UnitTerms {
  float sum;
  float scale;
};

// The two upper limbs hold most entries. This is a cell of the lowest that is not zero: in a
// model's bf16 rows, a twentieth to a quarter of them.
struct FineQuad {
  uint32_t slot;
  uint32_t cell;
  UnitTerms terms;
};

// The values of Element::kTable.
struct alignas(64) CodeValueTable {
  // NOLINTBEGIN(modernize-avoid-c-arrays): kernels may call no inline function of std::array.
  float values[kTableEntries];
  int8_t bytes[2 * kTableEntries];       // the same twice, if CodeKind::table_of_bytes
  uint8_t planes[4][2 * kTableEntries];  // each byte of the floats, twice
  // NOLINTEND(modernize-avoid-c-arrays)
};

// For each row r, channel c and unit u:
//   sums[r][c] += (Σ operand[c] · x[r] − offsets[u][c] · terms.sum) · terms.scale · scales[u][c]
// Only integer sums have offsets, since for them the subtraction is exact. In floats, the rounding
// errors of a large entry would outlive it, so there each code loses its zero point as it is
// decoded.
// If `keeps_order`, an engine always adds in the same order: a row's bits do not depend on `rows`.
struct SpanProduct {
  const std::byte* codes;
  int slots;
  int unit;
  int bits;
  int rows;
  bool keeps_order;
  bool streams_into_l2;    // see isa.hpp
  bool x_is_cold;          // not yet in this core's caches
  const float* scales;     // [units][kPanel]
  const float* offsets;    // [units][kPanel], or null if they are all zero
  const uint32_t* x;       // [rows][kSpan / depth] cells
  const UnitTerms* terms;  // [rows][kSpanUnits]
  float* sums;             // [rows][kPanel]

  // If MatrixFormat::rounds_to_int8, the tables belong to the decoder, and those above are
  // constant. So too if the matrix is ragged, when the whole span counts as one unit above. See
  // also SpanKernel::subtracts_zero_points.
  const float* inner_scales;
  const float* inner_offsets;
  const uint8_t* unit_in_block;  // [slots], if it is ragged
  const CodeValueTable* table;
};

// One span's entries of a panel's tables.
struct SpanTables {
  int units;
  ScaleKind kind;
  const std::byte* scales;
  const float* unit_factors;
  const std::byte* zero_points;  // or null
  bool narrow_zero_points;
  int offset;                      // added to each zero point
  bool repeats_zero_points;        // see SpanKernel; `offset` is then unused
  const std::byte* block_factors;  // if the kind has them
  int block_shift;                 // a span has 2^block_shift units
};

// The part of one span's product that comes from MatrixFormat::has_offsets, which no engine knows:
//   sums[r][c] += Σ_u (offset[u][c] + centre · scales[u][c]) · Σ_part terms.sum · terms.scale
struct OffsetProduct {
  SpanTables tables;    // with the offsets in place of the scales
  int centre;           // what the engine took from each code
  const float* scales;  // [units][kPanel]; unused if `centre` is 0
  int rows;
  int parts;
  const UnitTerms* terms;  // [rows][parts][kSpanUnits]
  float* sums;             // [rows][kPanel]
};

// Turns `count` units of the tables into floats, from unit `first` on, which starts this span or a
// later one. Leaves `offsets` alone if there are no zero points.
using WidenUnits = void (*)(const SpanTables& tables, int first, int count, float* scales,
                            float* offsets);

// SpanProduct's formula for one row, over any number of spans of a segment. The kernel reads the
// tables as they are stored, and adds the products of all the row's parts to the same sums.
struct RowProduct {
  const std::byte* codes;
  const std::byte* packed_codes;  // what is prefetched from: the same, unless they were condensed
  int slots;
  int unit;
  int parts;  // 1 or kLimbs
  bool streams_into_l2;
  SpanTables tables;  // of the first span
  WidenUnits widen_units;
  const uint32_t* x;       // [spans][parts][kSpan / depth]
  const UnitTerms* terms;  // [spans][parts][kSpanUnits]
  // If not null, these stand for the lowest limb. They are in order, and end with one past `slots`.
  const FineQuad* fine_quads;
  uint32_t first_slot;  // as they count
  float* sums;          // [kPanel]
};

// What decides the decoder of a segment.
struct CodeKind {
  Element element;
  int bits;
  bool rounds_to_int8;
  int unit;
  bool off_centre;      // integers whose zero point is not always the middle code
  bool table_of_bytes;  // every value of the table is an int8
};

struct SpanKernel {
  void (*multiply)(const SpanProduct& product);  // null if the engine cannot run these codes
  // A code's value is operand · factor + centre, since some decoders save work by stopping short.
  float factor;
  int centre;
  int fused_rows;  // up to this many rows, codes are decoded in registers and not into a buffer
  bool raises_weights = false;         // for codes that round: each operand is its weight plus 128
  bool subtracts_zero_points = false;  // as it decodes, taking them from inner_offsets
  // Each entry there is no float, but four bytes of the zero point.
  bool repeats_zero_points = false;
  void (*multiply_row)(const RowProduct& product) = nullptr;  // quicker, where it exists
  // If not null, this takes the place of `multiply` for more than `fused_rows` rows.
  void (*multiply_many)(const SpanProduct& product) = nullptr;
};

// One way to multiply. A *cell* is 32 bits that hold `depth` consecutive slots of a row or channel.
struct Engine {
  // When rows that its cells cannot hold are faster split into parts that they can, than whole in
  // fp32. Each part of each unit is scaled on its own.
  struct Splitting {
    int most_rows;
    int least_unit;
    int most_bits;
  };

  const char* name;
  int depth;
  Splitting splitting;
  SpanKernel (*kernel_for)(const CodeKind& kind);
  // Narrows `count` entries, a multiple of kChunk, that the cells' type holds exactly.
  void (*encode)(const float* values, int count, uint32_t* cells);
  // For the benchmark: multiplies registers as fast as it can, and returns how many products.
  int64_t (*spin)(int64_t rounds);
  // If not null, a thread calls these around its products of more than `fused_rows` rows.
  void (*claim_registers)(int unit);
  void (*release_registers)();
};

// What follows the matrix for a run of channels. Each table may be null.
struct Finish {
  const float* channel_factors;
  float row_factor;
  const float* bias;
};

struct RowKernels {
  WidenUnits widen_units;
  void (*add_offsets)(const OffsetProduct& product);
  // Turns a span of a panel's condensed codes into 2-bit integers.
  void (*widen_codes)(Element element, int slots, const std::byte* condensed, std::byte* plain);

  // Between fp32 and kF16, kBF16 or kF32.
  void (*load)(DType dtype, const void* source, int64_t count, float* values);
  void (*store)(const float* values, int64_t count, DType dtype, void* destination);

  float (*peak)(const float* values, int64_t count);  // the largest magnitude, or NaN
  void (*scale)(float* values, int64_t count, float factor);
  void (*multiply)(float* values, int64_t count, const float* factors);
  void (*add)(float* values, int64_t count, const float* addends);
  // An index of -1 gives zero.
  void (*gather)(const float* source, const int32_t* indices, int64_t count, float* values);
  // Replaces each value by the nearest integer in -128..127 to its quotient by `step`.
  void (*round_to_int8)(float* values, int64_t count, float step);

  // Fills in each unit's terms for a kernel's `factor`, after rounding it to int8 if asked to.
  void (*measure_units)(float* values, int count, int unit, bool round, float factor,
                        UnitTerms* terms);
  // Fills limbs[kLimbs][kSpan] and their terms[kLimbs][kSpanUnits]. If they would not hold the
  // values exactly, the terms are zero and it returns false.
  bool (*split_units)(const float* values, int count, int unit, float factor, float* limbs,
                      UnitTerms* terms);
  // Moves the part of each value that a bf16 holds to `heads`. Three such parts make any float.
  void (*peel)(float* values, int count, float* heads);
  // Stores values · channel_factors · row_factor + bias.
  void (*finish)(const float* values, int64_t count, const Finish& finish, DType dtype,
                 void* destination);

  // For the benchmark: reads memory as `streams` interleaved parts, prefetching `ahead` unless 0.
  void (*read)(const std::byte* memory, int64_t bytes, int streams, int ahead, bool into_l2);
};

// The rows that are rotated together. A *tile* is [column][kTile].
constexpr int kTile = 16;

// One round of plane rotations, over whole groups of consecutive columns.
struct RotationRound {
  const int16_t* pairs;
  const float* cosines;
  const float* sines;
  int64_t columns;
  int64_t group;
};

struct TransformKernels {
  // The unnormalised Sylvester transform of each `block` of `count` values, in place.
  void (*sylvester)(float* values, int64_t count, int64_t block);
  // result[a][i] = Σ_c weights[c][a] · values[c][i], for i < length.
  void (*mix)(const float* values, int order, int64_t length, const float* weights, float* result);

  // Replaces each angle by its sine.
  void (*sines_and_cosines)(float* angles, int64_t count, float* cosines);
  // A square of side kTile.
  void (*transpose)(const float* source, int64_t source_stride, float* destination,
                    int64_t destination_stride);
  void (*rotate)(const RotationRound& round, float* tile);
  // Undoes the round in both tiles, and adds the angles' gradients to angle_sums[pair][kTile].
  void (*unrotate)(const RotationRound& round, float* values, float* gradients, float* angle_sums);
};

}  // namespace bitkiln::cpu
