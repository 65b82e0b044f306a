#pragma once

#include "cuda/kernels/transforms/config.hpp"
#include "cuda/kernels/transforms/givens.cuh"
#include "cuda/kernels/transforms/runs.cuh"

// Rows of one strip, as kRotation describes it, in shared memory. Pairs are scattered along a row,
// so a tile is stored by columns: the lanes that turn a pair then read whole lines, without
// conflicts, and share one entry of the tables.
namespace bitkiln::cuda {

constexpr int kThreads = kRotation.threads;
constexpr int kStrip = kRotation.strip;
constexpr int kPairs = kStrip / 2;
constexpr int kRounds = kRotation.rounds;

// A thread moves a *patch* between global memory and a tile: up to four rows of these columns.
constexpr int kPatchColumns = kStrip % 4 == 0 ? 4 : 2;
constexpr int kPatchesAcross = kStrip / kPatchColumns;

template <int kRows>
class Tile {
 public:
  static constexpr int kPatchRows = kRows < 4 ? kRows : 4;
  static constexpr int kPatches = kPatchesAcross * kRows / kPatchRows;
  static constexpr int kColumnLanes = kRows < 32 ? kRows / kPatchRows : 8;
  static constexpr int kLaneRows = kRows / kColumnLanes;

  template <Real kType>
  using Patch = StoredRuns<kType, kPatchColumns, kPatchRows>;
  using Scales = StoredRuns<kRotation.scales, kPatchColumns, 1>;

  // A patch's part of a column.
  struct alignas(4 * kPatchRows) Piece {
    float of[kPatchRows];
  };

  // A lane's part of a column.
  struct Share {
    float of[kLaneRows];
  };

  // In bytes. It is swizzled so that neighbouring patches meet different banks.
  static constexpr u32 offset_of(u32 column) {
    return (column * (kRows / kPatchRows) ^ column / kPatchColumns % 8) * sizeof(Piece);
  }

  // A different number for each column, below the strip's width rounded up to 8.
  static constexpr u32 name_of(u32 offset) { return offset / (4 * kRows); }

  BITKILN_INLINE Tile(char* bytes, const TransformArguments& call) : bytes_(bytes), call_(call) {}

  BITKILN_INLINE Piece& piece(u32 offset, u32 down) const {
    constexpr u32 kBytes = sizeof(Piece);
    return *reinterpret_cast<Piece*>(bytes_ + (offset ^ down % 8 * kBytes) + down / 8 * 8 * kBytes);
  }

  BITKILN_INLINE Share load(u32 offset) const {
    Share share;
    BITKILN_UNROLL
    for (int i = 0; i < kLaneRows; i += kPatchRows) {
      const Piece own = piece(offset, threadIdx.x % kColumnLanes + i / kPatchRows * kColumnLanes);
      BITKILN_UNROLL
      for (int row = 0; row < kPatchRows; ++row) share.of[i + row] = own.of[row];
    }
    return share;
  }

  BITKILN_INLINE void store(u32 offset, const Share& share) const {
    BITKILN_UNROLL
    for (int i = 0; i < kLaneRows; i += kPatchRows) {
      Piece own;
      BITKILN_UNROLL
      for (int row = 0; row < kPatchRows; ++row) own.of[row] = share.of[i + row];
      piece(offset, threadIdx.x % kColumnLanes + i / kPatchRows * kColumnLanes) = own;
    }
  }

  BITKILN_INLINE static void turn(const Turn& turn, Share& a, Share& b) {
    BITKILN_UNROLL
    for (int i = 0; i < kLaneRows; ++i) turn.apply(a.of[i], b.of[i]);
  }

  // Calls visit(index, inside) for `kCount` columns or pairs, in kColumnLanes lanes each. All the
  // threads make the same calls, so some are for an index that is not inside, and is 0 instead.
  template <int kCount, class Visit>
  BITKILN_INLINE static void share_out(const Visit& visit) {
    constexpr int kAtOnce = kThreads / kColumnLanes;
    _Pragma("unroll 2") for (int first = 0; first < kCount; first += kAtOnce) {
      const int index = first + threadIdx.x / kColumnLanes;
      const bool inside = kCount % kAtOnce == 0 || index < kCount;
      visit(inside ? index : 0, inside, first == 0);
    }
  }

  // `array` has the shape of x, and the tile starts at its row `first_row`.
  template <Real kType>
  BITKILN_INLINE Patch<kType> fetch(const void* array, i64 first_row, int patch) const {
    const Place place(call_, first_row, patch, call_.inputs);
    return load_runs<kType, kPatchColumns, kPatchRows>(
        array, place.row * call_.input_stride + place.column, call_.input_stride,
        call_.whole_inputs, place);
  }

  BITKILN_INLINE Scales fetch_scales(const void* scales, int patch) const {
    if (!kRotation.scaled) return {};
    const Place place(call_, 0, patch, call_.inputs);
    return load_runs<kRotation.scales, kPatchColumns, 1>(
        scales, place.column, 0, call_.whole_inputs, [&](int) { return place.columns; });
  }

  template <bool kScales, class Stored>
  BITKILN_INLINE void put(int patch, const Stored& stored, const Scales& scales) const {
    BITKILN_UNROLL
    for (int column = 0; column < kPatchColumns; ++column) {
      Piece own;
      BITKILN_UNROLL
      for (int row = 0; row < kPatchRows; ++row) {
        own.of[row] = stored[row * kPatchColumns + column];
        if constexpr (kScales) own.of[row] *= scales[column];
      }
      piece_of_patch(patch, column) = own;
    }
  }

  // Of the patches that the thread puts, so that it may put the next ones without a barrier.
  template <bool kScales>
  BITKILN_INLINE void write(i64 first_row) const {
    _Pragma("unroll 2") for (int patch = threadIdx.x; patch < kPatches; patch += kThreads) {
      const Scales scales = kScales ? fetch_scales(call_.input_scales, patch) : Scales{};
      float values[kPatchRows * kPatchColumns];
      BITKILN_UNROLL
      for (int column = 0; column < kPatchColumns; ++column) {
        const Piece own = piece_of_patch(patch, column);
        BITKILN_UNROLL
        for (int row = 0; row < kPatchRows; ++row)
          values[row * kPatchColumns + column] = own.of[row] * (kScales ? scales[column] : 1);
      }
      const Place place(call_, first_row, patch, call_.outputs);
      store_runs<kRotation.output, kPatchColumns, kPatchRows>(
          call_.output, place.row * call_.output_stride + place.column, call_.output_stride,
          call_.whole_outputs, place, values);
    }
  }

  // The result of pairs that are not permutations: the host cannot look without waiting for them.
  BITKILN_INLINE void write_nan() const {
    const int first = blockIdx.x * kStrip;
    for (i64 row = blockIdx.y; row < call_.rows; row += gridDim.y) {
      for (int i = first + threadIdx.x; i < min(first + kStrip, call_.outputs); i += kThreads)
        store_real<kRotation.output>(call_.output, row * call_.output_stride + i, nan());
    }
  }

  BITKILN_INLINE static float nan() { return float_from_bits(0x7FFFFFFF); }

 private:
  // Of a patch in global memory. Calling it gives the entries that each of its rows has there.
  struct Place {
    i64 row;
    int column;
    int rows;
    int columns;

    BITKILN_INLINE Place(const TransformArguments& call, i64 first_row, u32 patch, int width)
        : row(first_row + patch / kPatchesAcross * kPatchRows),
          column(blockIdx.x * kStrip + patch % kPatchesAcross * kPatchColumns),
          rows(min(call.rows - row, i64{kPatchRows})),
          columns(patch < kPatches ? width - column : 0) {}

    BITKILN_INLINE int operator()(int i) const { return i < rows ? columns : 0; }
  };

  BITKILN_INLINE Piece& piece_of_patch(u32 patch, int column) const {
    return piece(offset_of(patch % kPatchesAcross * kPatchColumns + column),
                 patch / kPatchesAcross);
  }

  char* bytes_;
  const TransformArguments& call_;
};

// The strip's rotations, with offsets into a tile as their members. Past the end of the row, pairs
// of neighbours turn by nothing.
template <int kRows>
class Turns {
 public:
  using Columns = Tile<kRows>;

  static constexpr bool kKept = kRotation.keeps_turns(kRows);

  BITKILN_INLINE Turns(char* shared, const RotationLayout& layout, const short* pairs,
                       const void* turns, int columns)
      : staged_(reinterpret_cast<Turn*>(shared + layout.turns)),
        places_(reinterpret_cast<unsigned short*>(shared + layout.places)),
        pairs_(pairs),
        turns_(turns),
        columns_(columns) {
    const int pair = min(threadIdx.x / Columns::kColumnLanes, kPairs - 1);
    BITKILN_UNROLL
    for (int round = 0; kKept && round < kRounds; ++round) kept_[round] = fetch(round, pair);
  }

  // Stages them if they fit. Some thread gets true unless each round names each column once.
  // Wrong turns are safe to apply, so the threads need not agree on that at once.
  BITKILN_INLINE bool prepare() const {
    if (kKept || (!kRotation.stages_turns() && !kRotation.from_angles)) return false;
    constexpr int kBatch = kRotation.stages_turns() ? kRounds : 1;
    bool wrong = false;
    for (int first = 0; first < kRounds; first += kBatch) {
      const auto for_each_turn = [&](const auto& visit) {
        _Pragma("unroll 4") for (int start = 0; start < kBatch * kPairs; start += kThreads) {
          const u32 index = start + threadIdx.x;
          if (kBatch * kPairs % kThreads == 0 || index < kBatch * kPairs)
            visit(first + index / kPairs, index % kPairs);
        }
      };
      for_each_turn([&](int round, int pair) {
        const Turn turn = read(round, pair);
        if constexpr (kRotation.stages_turns()) staged_[round * kPairs + pair] = turn;
        if (!kRotation.from_angles) return;
        place(round, turn.first) = 2 * pair;
        place(round, turn.second) = 2 * pair + 1;
      });
      __syncthreads();
      if constexpr (kRotation.from_angles) {
        for_each_turn([&](int round, int pair) {
          const Turn turn = at(round, pair);
          wrong |= place(round, turn.first) != 2 * pair;
          wrong |= place(round, turn.second) != 2 * pair + 1;
        });
        if constexpr (kBatch < kRounds) __syncthreads();
      }
    }
    return wrong;
  }

  BITKILN_INLINE Turn at(int round, int pair) const {
    return kRotation.stages_turns() ? staged_[round * kPairs + pair] : read(round, pair);
  }

  // All the rounds. It first waits for the tile to be put, and a barrier must follow.
  BITKILN_INLINE void apply(const Columns& tile) const {
    _Pragma("unroll (kKept ? kRounds : 1)") for (int round = 0; round < kRounds; ++round) {
      Columns::template share_out<kPairs>([&](int pair, bool inside, bool is_first) {
        const Turn turn = kKept ? in_tile(kept_[round], pair) : at(round, pair);
        if (is_first) __syncthreads();
        if (!inside) return;
        auto a = tile.load(turn.first);
        auto b = tile.load(turn.second);
        Columns::turn(turn, a, b);
        tile.store(turn.first, a);
        tile.store(turn.second, b);
      });
    }
  }

 private:
  BITKILN_INLINE Turn read(int round, u32 pair) const { return in_tile(fetch(round, pair), pair); }

  // Nothing waits for a layer's turn until in_tile uses it.
  BITKILN_INLINE Turn fetch(int round, u32 pair) const {
    const int in_row = min(blockIdx.x * kPairs + pair, columns_ / 2 - 1);
    return read_turn<kRotation.group, kRotation.from_angles, kRotation.angles>(
        pairs_, turns_, i64{round} * (columns_ / 2) + in_row, 0);
  }

  BITKILN_INLINE Turn in_tile(Turn turn, u32 pair) const {
    const u32 group_start = 2 * pair / kRotation.group * kRotation.group;
    turn = {turn.cos, turn.sin, group_start + turn.first, group_start + turn.second};
    if (2 * (blockIdx.x * kPairs + pair) >= columns_) turn = {1, 0, 2 * pair, 2 * pair + 1};
    return {turn.cos, turn.sin, Columns::offset_of(turn.first), Columns::offset_of(turn.second)};
  }

  // Where the round's list of pairs names a column.
  BITKILN_INLINE unsigned short& place(int round, u32 offset) const {
    const int start = kRotation.stages_turns() ? round * aligned(kStrip, 8) : 0;
    return places_[start + Columns::name_of(offset)];
  }

  Turn kept_[kKept ? kRounds : 1];
  Turn* staged_;
  unsigned short* places_;
  const short* pairs_;
  const void* turns_;
  int columns_;
};

}  // namespace bitkiln::cuda
