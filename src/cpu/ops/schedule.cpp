#include "cpu/ops/schedule.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/error.hpp"

namespace bitkiln::cpu {
namespace {

// What the fields of Schedule::Claims can count.
constexpr int64_t kMaxStages = (1 << 22) - 1;
constexpr int64_t kMaxUnits = (1 << 21) - 1;

// A claim takes this part of what is left of a share, so the last ones are short.
constexpr int64_t kClaimsPerShare = 3;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// Most waits take microseconds. After a longer one, the awaited thread may be in need of this CPU.
void await_change(const std::atomic<uint32_t>& word, uint32_t old) {
  constexpr int kPolls = 2000;
  for (int i = 0; i < kPolls && word.load(std::memory_order_relaxed) == old; ++i) relax();
  while (word.load(std::memory_order_relaxed) == old) std::this_thread::yield();
}

}  // namespace

Schedule::Schedule(std::vector<Stage> stages, int workers)
    : stages_(std::move(stages)), opened_(stages_.size()), workers_(workers), shares_(workers) {
  if (std::ssize(stages_) > kMaxStages) {
    fail("a step has {} stages; the limit is {}", stages_.size(), kMaxStages);
  }
}

void Schedule::run(const Threads& threads) {
  for (Share& share : shares_) share.claims.store({}, std::memory_order_relaxed);
  ended_units_.store(0, std::memory_order_relaxed);
  open_from(0, 0);
  if (current_stage_.load(std::memory_order_relaxed) == stages_.size()) return;
  threads.for_each(workers_, [&](int64_t worker) { work(static_cast<int>(worker)); });
}

void Schedule::work(int worker) {
  for (uint32_t stage = 0;
       (stage = current_stage_.load(std::memory_order_acquire)) < stages_.size();) {
    for (int i = 0; i < workers_ && current_stage_.load(std::memory_order_relaxed) == stage; ++i) {
      if (drain(stage, (worker + i) % workers_, worker)) open_from(stage + 1, worker);
    }
    fetch_ahead(stage, worker);
    await_change(current_stage_, stage);
  }
}

// Memory would otherwise lie idle while one worker runs the small stages between two products.
void Schedule::fetch_ahead(uint32_t stage, int worker) const {
  constexpr size_t kMostBytes = 192 << 10;  // well within a second-level cache
  constexpr size_t kPieceBytes = 2 << 10;
  const auto is_waiting = [&] { return current_stage_.load(std::memory_order_relaxed) == stage; };
  if (!is_waiting()) return;
  const auto next = std::find_if(stages_.begin() + stage + 1, stages_.end(),
                                 [](const Stage& each) { return !each.weights.empty(); });
  if (next == stages_.end()) return;
  const auto [codes, scales] = next->weights[worker];
  const size_t end = std::min(codes.size(), kMostBytes);
  for (size_t code = 0, scale = 0; code < end && is_waiting();) {
    for (const size_t piece_end = std::min(code + kPieceBytes, end); code < piece_end; code += 64) {
      __builtin_prefetch(&codes[code], 0, 2);
    }
    for (; scale < scales.size() && scale * codes.size() < code * scales.size(); scale += 64) {
      __builtin_prefetch(&scales[scale], 0, 2);
    }
  }
}

void Schedule::open_from(uint32_t stage, int worker) {
  for (; stage < stages_.size(); ++stage) {
    const int64_t items = stages_[stage].count_items();
    const int64_t grain = std::max(stages_[stage].grain, ceil_div(items, kMaxUnits));
    if (items > grain && workers_ > 1) {
      const int64_t units = ceil_div(items, grain);
      opened_[stage] = {items, grain, units, ended_units_.load(std::memory_order_relaxed) + units};
      break;
    }
    if (items > 0) stages_[stage].run(0, items, worker);
  }
  current_stage_.store(stage, std::memory_order_release);
}

bool Schedule::drain(uint32_t stage, int owner, int worker) {
  const Opened opened = opened_[stage];
  const int64_t share_first = opened.units * owner / workers_;
  const int64_t share_end = opened.units * (owner + 1) / workers_;
  std::atomic<Claims>& shared = shares_[owner].claims;
  int64_t ended = 0;
  for (Claims seen = shared.load(std::memory_order_relaxed); seen.stage <= stage;) {
    Claims claims = seen.stage == stage ? seen : Claims{stage, 0, 0};
    const int64_t front = share_first + claims.from_front;
    const int64_t back = share_end - claims.from_back;
    if (front == back) break;
    const int64_t units = ceil_div(back - front, kClaimsPerShare);
    const int64_t first = owner == worker ? front : back - units;
    if (owner == worker) {
      claims.from_front += units;
    } else {
      claims.from_back += units;
    }
    if (!shared.compare_exchange_weak(seen, claims, std::memory_order_relaxed)) continue;
    stages_[stage].run(first * opened.grain, std::min(opened.items, (first + units) * opened.grain),
                       worker);
    ended += units;
    seen = shared.load(std::memory_order_relaxed);
  }
  return ended > 0 &&
         ended_units_.fetch_add(ended, std::memory_order_acq_rel) + ended == opened.units_until_end;
}

}  // namespace bitkiln::cpu
