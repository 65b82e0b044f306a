#pragma once

#include "cuda/kernels/linear/config.hpp"

// What the host and the small kernels around a multiplication agree on.
namespace bitkiln::cuda {

constexpr int kRouteThreads = 1024;

struct RouteArguments {
  ExpertIds ids;
  SortedRoute* sorted;
  RowTile* tiles;
  RouteCounts* counts;
  int routes;
  TileHeights heights;
  bool overlaps;
};

// Null `sorted` means that there is one layer, and rows keep their order.
struct RowRouting {
  const SortedRoute* sorted;
  i64 expert_stride;
  int first_route;  // counted from the first of x's first row
  int routes_per_row;
};

constexpr int kGatherThreads = 256;
constexpr int kGatherRun = 8;  // slots that a thread writes at once

// out[row, s] = x[row, sources[s]], or zero where that is outside x.
struct GatherArguments {
  const unsigned short* x;
  const int* sources;  // null: slot s takes column s
  unsigned short* out;
  RowRouting routing;
  i64 x_stride;
  int rows;
  int columns;
  int slots;
  int block_slots;  // of one thread block, as is the next
  int block_rows;
  bool aligned;  // rows of x start and end on multiples of 16 bytes
  bool through_shared;
  bool overlaps;
};

constexpr int kMostRoundingThreads = 1024;

struct RoundingArguments {
  const char* x;  // as a multiplication takes it
  char* bytes;    // [rows, steps · kStepSlots]
  float* row_factors;
  i64 x_pitch;
  int x_lines;
  int steps;
  bool overlaps;
};

constexpr int kNormPiece = 8;  // entries that a thread moves at once
constexpr int kWidestNorm = 16384;

// Few enough to share an SM with the multiplication that starts behind them.
constexpr int norm_threads(int width) {
  return width < 256 * kNormPiece ? aligned(width / kNormPiece, kLanes) : 256;
}

struct NormArguments {
  const void* x;
  const void* residual;  // or null
  const void* weight;
  void* y;
  void* sum;  // of x and the residual
  float epsilon;
  bool overlaps;
};

constexpr int kReadThreads = 512;

struct ReadArguments {
  const void* bytes;
  i64 count;
  u32* sink;
};

}  // namespace bitkiln::cuda
