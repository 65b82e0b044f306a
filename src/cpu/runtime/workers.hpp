#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/arithmetic.hpp"
#include "base/threads.hpp"

namespace bitkiln::cpu {

inline int useful_workers(const Threads& threads, int64_t items, int64_t grain) {
  return static_cast<int>(std::min<int64_t>(threads.count(), ceil_div(items, grain)));
}

// Calls body(item, worker) for each item below `items`. Up to `workers` tasks claim `grain` items
// at a time, so a slow core delays no other, and `worker` can pick scratch memory.
template <class Body>
void share_out(const Threads& threads, int workers, int64_t items, int64_t grain,
               const Body& body) {
  alignas(64) std::atomic<int64_t> next = 0;
  threads.for_each(std::min<int64_t>(workers, ceil_div(items, grain)), [&](int64_t worker) {
    for (int64_t first = 0; (first = next.fetch_add(grain, std::memory_order_relaxed)) < items;) {
      for (int64_t item = first; item < std::min(items, first + grain); ++item) body(item, worker);
    }
  });
}

// A run is one of this many shares of the items that are left.
constexpr int64_t shares_among(int workers) { return workers == 1 ? 1 : 2 * int64_t{workers}; }

// Calls body(first, end, worker) on runs that cover the items. Early runs are long, which suits
// items that are read as one stream, and the last are short, so that all workers end together.
template <class Body>
void share_out_in_runs(const Threads& threads, int workers, int64_t items, const Body& body) {
  alignas(64) std::atomic<int64_t> next = 0;
  threads.for_each(std::min<int64_t>(workers, items), [&](int64_t worker) {
    for (int64_t first = next.load(std::memory_order_relaxed); first < items;) {
      const int64_t end = first + ceil_div(items - first, shares_among(workers));
      if (!next.compare_exchange_weak(first, end, std::memory_order_relaxed)) continue;
      body(first, end, worker);
      first = next.load(std::memory_order_relaxed);
    }
  });
}

// How many rows of this length are worth another thread's joining in.
constexpr int64_t rows_per_claim(int64_t length) { return ceil_div(16384, length); }

}  // namespace bitkiln::cpu
