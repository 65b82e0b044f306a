#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/threads.hpp"

namespace bitkiln::cpu {

// The codes that a worker's share of a stage starts with, and their scales.
struct Weights {
  std::span<const std::byte> codes;
  std::span<const std::byte> scales;
};

// Items of work that may run at once. None starts before all of the previous stage's have ended.
// The functions may not throw.
struct Stage {
  std::string name;
  // Called once in each run, after the previous stage has ended.
  std::function<int64_t()> count_items;
  std::function<void(int64_t first, int64_t end, int worker)> run;
  // Fewer items than this are not worth another thread.
  int64_t grain = 1;
  // For each worker, if known. It fetches them while it waits for the stages before.
  std::vector<Weights> weights = {};
};

// Runs stages one after another, in a single parallel region.
//
// Each worker starts on its own even share of a stage's items, and then takes items from the ends
// of the others' shares. Whoever ends a stage's last item opens the next stage, and runs it alone
// if it is small. A worker thus waits only for items that are already running, and never for a
// thread to arrive: the caller's pool may start its tasks late, or one after another.
class Schedule {
 public:
  Schedule(std::vector<Stage> stages, int workers);

  void run(const Threads& threads);

  const std::vector<Stage>& stages() const { return stages_; }

 private:
  // Work is claimed in *units* of `grain` items.
  struct Opened {
    int64_t items;
    int64_t grain;
    int64_t units;
    int64_t units_until_end;  // those of all earlier stages included
  };

  // How many units have been claimed from each end of one worker's share. The counts of an earlier
  // stage stand for none, so nobody has to reset them.
  struct Claims {
    uint64_t stage : 22;
    uint64_t from_front : 21;
    uint64_t from_back : 21;
  };

  struct alignas(64) Share {
    std::atomic<Claims> claims;
  };

  void work(int worker);
  void fetch_ahead(uint32_t stage, int worker) const;
  void open_from(uint32_t stage, int worker);
  // Runs what is left of the owner's share, and returns whether that ended the stage.
  bool drain(uint32_t stage, int owner, int worker);

  std::vector<Stage> stages_;
  std::vector<Opened> opened_;
  int workers_;
  std::vector<Share> shares_;
  alignas(64) std::atomic<uint32_t> current_stage_ = 0;
  alignas(64) std::atomic<int64_t> ended_units_ = 0;
};

}  // namespace bitkiln::cpu
