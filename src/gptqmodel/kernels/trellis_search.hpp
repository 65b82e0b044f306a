#pragma once

#include "gptqmodel/kernels/foreign_matrix.hpp"

namespace bitkiln::cuda {

// Finds, for each tile of 256 weights, a closed sequence of trellis states whose values lie near
// them, by Viterbi's algorithm. It is a job as in foreign_jobs.hpp.
//
// Neighbouring states share 16 − bits bits, their *overlap*. A first search starts half way round
// with any overlap, and settles the one between the last state and the first. A second finds the
// best sequence that starts and ends with that one.
struct TrellisSearch {
  static constexpr const char* kName = "TrellisSearch";
  static constexpr int kMostThreads = 1024;
  static constexpr int kStates = 256;
  static constexpr int kAnyOverlap = -1;
  static constexpr int kFinalists = 256;
  static constexpr int kMostNearBytes = 96 * 1024;  // which every GPU from sm_80 on has

  const float* weights;  // [tiles, kStates], as are the next two
  float* values;
  unsigned short* states;
  char* scratch;  // scratch_bytes() for each task
  int tiles;
  int task_count;
  int bits;

  constexpr int overlaps() const { return 1 << (16 - bits); }
  constexpr int cost_bytes() const { return 2 * overlaps() * 4; }
  constexpr i64 scratch_bytes() const {
    return i64{kStates} * overlaps() + cost_bytes() + kFinalists * 4;
  }

  constexpr int tasks() const { return task_count; }
  constexpr int threads() const { return overlaps() < kMostThreads ? overlaps() : kMostThreads; }
  constexpr int near_bytes() const { return cost_bytes() <= kMostNearBytes ? cost_bytes() : 0; }

  struct Memory {
    float* costs;  // [2, overlaps]: the least error of a sequence that ends in each
    int* finalists;
    unsigned char* choices;  // [kStates, overlaps]: the bits before the overlap in that sequence
  };

  template <class Team>
  BITKILN_INLINE void run(const ForeignFormat& format, const Team& team, int task) const {
    char* own = scratch + task * scratch_bytes();
    const Memory memory{static_cast<float*>(near_bytes() > 0 ? team.near_memory() : own),
                        reinterpret_cast<int*>(own + cost_bytes()),
                        reinterpret_cast<unsigned char*>(own + cost_bytes() + kFinalists * 4)};
    for (i64 tile = task; tile < tiles; tile += task_count) {
      const i64 first = tile * kStates;
      search(format.record.bits, team, memory, first, kStates / 2, kAnyOverlap);
      search(format.record.bits, team, memory, first, 0, states[first] >> format.record.bits);
      team.for_each(kStates,
                    [&](int i) { values[first + i] = team.trellis_value(states[first + i]); });
    }
  }

  // Keeps every cost finite, so that the sequence closes whatever the weights are.
  static constexpr float tamed(float weight) {
    constexpr float kLimit = 65504;
    return weight >= -kLimit && weight <= kLimit ? weight
           : weight > 0                          ? kLimit
           : weight < 0                          ? -kLimit
                                                 : 0;
  }

  template <class Team>
  BITKILN_INLINE void search(int width, const Team& team, const Memory& memory, i64 first,
                             int start, int closing) const {
    constexpr float kUnreachable = 1e30F;
    const int count = 1 << (16 - width);
    team.for_each(count, [&](int overlap) {
      memory.costs[overlap] = closing == kAnyOverlap || overlap == closing ? 0 : kUnreachable;
    });
    team.sync();
    for (int step = 0; step < kStates; ++step) {
      const float* before = memory.costs + step % 2 * count;
      float* after = memory.costs + (step + 1) % 2 * count;
      const float weight = tamed(weights[first + (start + step) % kStates]);
      team.for_each(count, [&](int overlap) {
        float least = 2 * kUnreachable;
        int choice = 0;
        for (int high = 0; high < 1 << width; ++high) {
          const u32 state = high * count + overlap;
          const float error = team.trellis_value(state) - weight;
          const float cost = before[state >> width] + error * error;
          choice = cost < least ? high : choice;
          least = cost < least ? cost : least;
        }
        after[overlap] = least;
        memory.choices[step * count + overlap] = choice;
      });
      team.sync();
    }

    const auto cheaper = [&](int a, int b) { return memory.costs[b] < memory.costs[a] ? b : a; };
    team.for_each(kFinalists, [&](int i) {
      int best = i;
      for (int overlap = i; overlap < count; overlap += kFinalists) best = cheaper(best, overlap);
      memory.finalists[i] = best;
    });
    team.sync();
    team.for_each(1, [&](int /*member*/) {
      int overlap = closing == kAnyOverlap ? 0 : closing;
      for (int i = 0; closing == kAnyOverlap && i < kFinalists; ++i) {
        overlap = cheaper(overlap, memory.finalists[i]);
      }
      for (int step = kStates - 1; step >= 0; --step) {
        const int state = memory.choices[step * count + overlap] * count + overlap;
        states[first + (start + step) % kStates] = state;
        overlap = state >> width;
      }
    });
    team.sync();
  }
};

}  // namespace bitkiln::cuda
