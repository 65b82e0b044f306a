#pragma once

#include "backend/activation.hpp"
#include "cuda/kernels/codes/record.hpp"

// What the host and a multiplication kernel agree on: its shape, its shared memory, its arguments.
namespace bitkiln::cuda {

enum class Real : unsigned char { kF16, kBF16, kF32 };

enum class Engine : unsigned char {
  kPortable,    // mma.sync fed by cp.async: sm_80 and later
  kWarps,       // mma.sync fed by TMA: few rows
  kWarpgroups,  // wgmma: many rows
};

enum class Scaling : unsigned char {
  kSums,     // each unit's fp32 sums are scaled: cheapest while there are few of them
  kWeights,  // each decoded weight is scaled
  kFolded,   // the same in fewer instructions, unless the matrix refuses (see kFoldableScaleRatio)
};

// Two thread blocks with neighbouring tiles may each fetch half of an operand, for both of them.
enum class Multicast : unsigned char { kNone, kWeights, kX };

constexpr int kLineBytes = 128;

constexpr int kTileKinds = 3;

// An expert's last tile is seldom full, so a kernel may have narrower wgmma instructions too.
struct TileHeights {
  int rows[kTileKinds] = {};  // NOLINT(modernize-avoid-c-arrays): falling, and then zeros

  // The shortest kind that holds this many rows.
  constexpr int kind_for(int tile_rows) const {
    int kind = 0;
    for (int i = 1; i < kTileKinds; ++i) kind += rows[i] >= tile_rows ? 1 : 0;
    return kind;
  }
  constexpr int below(int kind) const { return kind + 1 < kTileKinds ? rows[kind + 1] : 0; }

  constexpr bool operator==(const TileHeights&) const = default;
};

// A thread block multiplies tiles of strips() strips by `rows` rows. K is split in two ways: its
// math warps form `k_slices` groups that take alternate blocks (sliced-K), and each of a cluster's
// thread blocks takes a contiguous part (split-K).
struct KernelShape {
  Engine engine = Engine::kPortable;
  Scaling scaling = Scaling::kSums;
  int rows = 8;
  int warp_strips = 1;
  int slice_warps = 1;
  int k_slices = 1;
  int cluster = 1;
  int stage_blocks = 1;  // in a stage of either ring; divides `k_slices`
  int weight_stages = 2;
  int x_stages = 2;
  int batch_steps = 4;          // between two commits of wgmma
  bool stages_outputs = false;  // in shared memory, for TMA to write
  bool routed = false;          // each row tile has an expert of its own
  bool byte_operands = false;   // x was rounded to int8 or FP8, for the 8-bit tensor cores
  // If positive, each row is a route with a row tile of its own, and the kernel picks the route's
  // expert from the logits of this many. That spares one or two tokens the sorting.
  int picks_among = 0;
  bool reads_ids = false;  // the same, with the experts' ids given
  Multicast multicast = Multicast::kNone;
  bool table_in_shared = false;  // codes are looked up there, a pair at a time (see table.cuh)

  constexpr bool has_unsorted_routes() const { return picks_among > 0 || reads_ids; }
  constexpr bool has_experts() const { return routed || has_unsorted_routes(); }
  constexpr int cluster_blocks() const { return multicast == Multicast::kNone ? cluster : 2; }
  constexpr bool on_hopper() const { return engine != Engine::kPortable; }
  // Rounding leaves the rows in the order of the sorted routes.
  constexpr bool gathers_rows() const { return routed && !byte_operands; }
  // TMA cannot gather rows, and cp.async fetches one row sooner than TMA fetches its descriptor.
  constexpr bool x_by_tensor_map() const { return on_hopper() && rows > 1 && !gathers_rows(); }
  constexpr bool splits_k() const { return k_slices * cluster > 1; }
  // Without split-K, a thread block stays resident and takes tile after tile.
  constexpr bool persistent() const { return !splits_k() && (rows > 16 || routed); }

  // A line is 128 bytes of a row of x.
  constexpr int block_lines() const { return byte_operands ? 1 : 2; }
  constexpr int strips() const { return warp_strips * slice_warps; }
  constexpr int row_groups() const { return pieces(rows, 8); }
  // A fragment is one strip by 8 rows: four sums in each lane.
  constexpr int warp_fragments() const { return warp_strips * row_groups(); }
  // In each round of the reduction, every K slice sums one fragment.
  constexpr int rounds() const { return pieces(warp_fragments(), k_slices); }
  constexpr int math_warps() const { return k_slices * slice_warps; }
  constexpr int ring_warps() const { return on_hopper() ? 1 : 2; }
  // One warp gathers scattered rows at half the rate at which wgmma uses them.
  constexpr int x_producers() const {
    return gathers_rows() && engine == Engine::kWarpgroups ? 3 : 1;
  }
  // 8-bit wgmma works on one part of the rows while the sums of the other are scaled.
  constexpr int row_parts() const { return byte_operands && rows == 128 ? 2 : 1; }
  constexpr TileHeights heights() const {
    if (!gathers_rows() || engine != Engine::kWarpgroups || rows <= 32) return {{rows}};
    if (rows > 128) return {{rows, rows - 32, 64}};
    return {{rows, rows > 64 ? 64 : 32}};
  }
  // Two strips together fill the sectors of y that one alone would leave half written.
  constexpr bool writes_strip_pairs() const {
    return engine == Engine::kWarpgroups && warp_strips == 2 && persistent() && !stages_outputs;
  }

  constexpr bool preloads_epilogue() const {
    return !persistent() && warp_fragments() <= (math_warps() <= 8 ? 16 : 4);
  }

  // A math thread's count for setmaxnreg, or 0 if it needs none of the producer warpgroup's. An SM
  // has 512 registers for each thread of one warpgroup, in multiples of 8.
  constexpr int borrowed_registers() const {
    if (engine != Engine::kWarpgroups) return 0;
    const int warpgroups = math_warps() / 4;
    const int even_share = 512 / (warpgroups + 1) / 8 * 8;
    if (warpgroups == 1 || needed_registers() + 40 <= even_share) return 0;
    return (even_share * (warpgroups + 1) - producer_registers()) / warpgroups / 8 * 8;
  }
  constexpr int producer_registers() const { return math_warps() == 8 ? 40 : 32; }
  // The accumulators, twice if each group's sums are scaled; the operands of x (4 for each group of
  // rows) and of the weights (wgmma keeps two batches of 4 for each step); 12 for each strip's
  // codes and scales; and addresses and counters. The last two figures are from ptxas's reports.
  constexpr int needed_registers() const {
    const int sums = 4 * warp_fragments();
    if (byte_operands) return sums + (engine == Engine::kWarpgroups ? 4 : 12) * row_groups() + 32;
    if (engine == Engine::kWarpgroups)
      return sums * (scaling == Scaling::kSums ? 2 : 1) + warp_strips * (8 * batch_steps + 12) + 24;
    return sums * (scaling == Scaling::kSums ? 2 : 1) + 4 * row_groups() + 12 * warp_strips + 28;
  }
  constexpr int threads() const {
    return kLanes *
           (math_warps() + (borrowed_registers() > 0 ? 4 : (1 + x_producers()) * ring_warps()));
  }

  constexpr bool operator==(const KernelShape&) const = default;
};

// What a decoder fuses into the end of a multiplication.
struct Epilogue {
  // x is the residual stream times a norm's weight, so each row still lacks the norm's factor.
  bool scales_rows = false;
  // The outputs are added to the residual stream, and y becomes such an x.
  bool adds_residual = false;
  // y is the activation of gates and ups, which are packed in pairs unless they alternate.
  bool activates = false;
  bool alternates = false;
  Activation activation = Activation::kSilu;

  constexpr bool operator==(const Epilogue&) const = default;
};

// Of a multiplication whose epilogue scales rows or adds the residual.
constexpr int kMostFusedRows = 16;

// Each of the 256 pairs of codes has a copy of its values in every bank.
constexpr int kSharedTableBytes = 256 * kLineBytes;

// A warp turns 8 rows of two strips around in shared memory, and has room to do so twice.
constexpr int kStripPairBytes = 8 * 2 * kStripChannels * 2;

// Offsets into shared memory.
struct SharedLayout {
  int x_block_bytes = 0;
  int x_stage_bytes = 0;
  int weight_block_bytes = 0;
  int weight_stage_bytes = 0;
  int fragment_bytes = 0;
  int weights =
      0;  // x's ring comes first, aligned for its swizzle; K slices' sums reuse both rings
  int outputs = 0;
  int cluster_sums = 0;  // the sums that other thread blocks of the cluster send
  int warp_cluster_bytes = 0;
  int table = 0;
  int row_factors = 0;
  int barriers = 0;
  int bytes = 0;

  constexpr SharedLayout(const KernelShape& shape, int record_bytes)
      : x_block_bytes(shape.rows * shape.block_lines() * kLineBytes),
        x_stage_bytes(aligned(shape.stage_blocks * x_block_bytes, 1024)),
        weight_block_bytes(shape.strips() * record_bytes),
        weight_stage_bytes(shape.stage_blocks * weight_block_bytes),
        fragment_bytes(shape.rows == 1 ? 8 * 16 : kLanes * 16),
        weights(shape.x_stages * x_stage_bytes) {
    const int rings = weights + shape.weight_stages * weight_stage_bytes;
    const int slice_sums =
        shape.k_slices > 1 ? shape.math_warps() * shape.rounds() * shape.k_slices * fragment_bytes
                           : 0;
    outputs = aligned(rings > slice_sums ? rings : slice_sums, shape.stages_outputs ? 1024 : 128);
    cluster_sums = outputs +
                   (shape.stages_outputs ? shape.rows * shape.strips() * kStripChannels * 2 : 0) +
                   (shape.writes_strip_pairs() ? shape.math_warps() * 2 * kStripPairBytes : 0);
    warp_cluster_bytes =
        (shape.cluster - 1) * pieces(shape.rounds(), shape.cluster) * fragment_bytes;
    table = cluster_sums + shape.math_warps() * warp_cluster_bytes;
    row_factors = table + (shape.table_in_shared ? kSharedTableBytes : 0);
    barriers = row_factors + (shape.rows <= kMostFusedRows ? 4 * kMostFusedRows : 0);
    bytes = barriers + 8 * (2 * shape.weight_stages + 2 * shape.x_stages + 1);
  }
};

// Tile i has `strips` strips, and `longer_by` more if i < longer_tiles.
struct Tiling {
  int channel_tiles = 1;
  int row_tiles = 1;
  int strips = 1;
  int longer_tiles = 0;
  int longer_by = 1;
  int band = 1;  // row tiles that run side by side, and so share weights in L2
};

// Routes are sorted by expert.
constexpr int kNoExpert = -1;
constexpr int kUnknownExpert = -2;

struct alignas(8) SortedRoute {
  int route;
  int expert;
};

struct alignas(16) RowTile {
  int expert;
  int first_row;
  int rows;
};

struct RouteCounts {
  int tile_ends[kTileKinds];  // NOLINT(modernize-avoid-c-arrays): tiles are sorted by their kind
  int with_expert;            // the other routes are sorted last
};

// The tables are written by an earlier kernel.
struct RoutedTiles {
  const RouteCounts* counts;
  const RowTile* tiles;
  const SortedRoute* sorted;
  unsigned short* final_y;  // for the routes without an expert
  i64 expert_stride;
  int outputs;         // of a row of final_y, or 0 to leave it alone
  int first_route;     // counted from the first of x's first row
  int routes_per_row;  // or 0 if the rows of x are sorted already
  bool settled;        // the routes may be read before the previous kernel ends
};

struct ExpertIds {
  const void* ids;
  int experts;
  bool are_wide;

  constexpr i64 at(int route) const {
    return are_wide ? static_cast<const i64*>(ids)[route] : static_cast<const int*>(ids)[route];
  }
  constexpr int expert_named(i64 id) const {
    return id >= kNoExpert && id < experts ? static_cast<int>(id) : kUnknownExpert;
  }
  constexpr int expert_of(int route) const { return expert_named(at(route)); }
};

// Route r takes row r / routes_per_row of x, and the expert at rank r % top_k of token r / top_k.
struct PickedExperts {
  const unsigned short* logits;
  int top_k;
};

struct NormFactorArguments {
  const float* squares;  // [rows, strips]: the residual stream's sum of squares in each strip
  int strips;            // a multiple of 4
  float epsilon;
};

struct ResidualArguments {
  float* stream;  // [rows, channels]
  float* squares;
  const void* norm_weight;
  float norm_offset;
  float scale;  // of the outputs
  Real norm_type;
};

struct ActivationArguments {
  float alpha;
  float limit;
};

struct EpilogueArguments {
  NormFactorArguments norm;
  ResidualArguments residual;
  ActivationArguments activation;
};

constexpr int kMaxSegments = 8;

// NOLINTBEGIN(modernize-avoid-c-arrays): device code has no <array>.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct MultiplyArguments {
  TensorMap x_map;
  TensorMap last_x_map;  // for a tile that lacks some rows
  TensorMap y_map;
  TensorMap dense_map;
  const char* records;
  const char* tails;             // if tables lie apart
  const float* normalizers;      // per channel, the power of two that brings its scales below 1
  const float* channel_factors;  // or null
  const float* unit_factors;     // or null
  const float* row_factors;      // for byte operands
  const void* bias;              // or null
  const char* x;                 // rows aligned to 16 bytes
  char* y;                       // the same
  i64 x_pitch;
  i64 y_pitch;
  int rows;
  int x_lines;   // in a row; later slots meet zeros
  int channels;  // that have a factor and a bias; y's rows hold this rounded up to 8
  int strips;
  int segment_blocks[kMaxSegments];
  Tiling tiling;
  RoutedTiles routed;
  int window;      // stages of weights in flight at once
  int head_start;  // blocks that are sent for at once, if there is one row tile
  Real bias_type;
  bool overlaps;    // the next kernel may start before this one ends
  int dense_lines;  // in a row of a dense matrix
  PickedExperts picked;
  ExpertIds listed;
  EpilogueArguments epilogue;
};
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace bitkiln::cuda
