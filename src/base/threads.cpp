#include "base/threads.hpp"

#include <pthread.h>

#include <atomic>
#include <exception>
#include <system_error>
#include <thread>

#include "base/usable_cpus.hpp"

namespace bitkiln {
namespace {

class OneThread final : public Threads {
 public:
  int count() const override { return 1; }
  void run(int64_t tasks, Task task, const void* context) const override {
    for (int64_t i = 0; i < tasks; ++i) task(context, i);
  }
};

// Returns the first value of `word` that is not `old`. Layers follow each other within
// microseconds, less than a sleeping thread takes to wake, so it polls for a while first.
uint32_t await_change(const std::atomic<uint32_t>& word, uint32_t old) {
  constexpr int kPolls = 20000;
  for (int i = 0; i < kPolls && word.load(std::memory_order_relaxed) == old; ++i) {
  }
  word.wait(old, std::memory_order_acquire);
  return word.load(std::memory_order_acquire);
}

// Workers that live as long as the process, so a Crew is never destroyed.
class Crew {
 public:
  // Returns false, having run nothing, if another caller has the crew.
  bool try_run(int workers, int64_t tasks, Threads::Task task, const void* context) {
    if (taken_.exchange(true, std::memory_order_acquire)) return false;
    hire(workers);
    tasks_ = tasks;
    task_ = task;
    context_ = context;
    next_.store(0, std::memory_order_relaxed);
    working_.store(hired_, std::memory_order_relaxed);
    job_.fetch_add(1, std::memory_order_release);
    job_.notify_all();
    take_tasks();
    for (uint32_t left = working_.load(std::memory_order_acquire); left != 0;) {
      left = await_change(working_, left);
    }
    taken_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void hire(uint32_t workers) {
    try {
      for (; hired_ < workers; ++hired_) std::thread(&Crew::work, this, job_.load()).detach();
    } catch (const std::system_error&) {
      // At the process's limit on threads, those already hired share the tasks.
    }
  }

  [[noreturn]] void work(uint32_t job) {
    while (true) {
      job = await_change(job_, job);
      take_tasks();
      if (working_.fetch_sub(1, std::memory_order_acq_rel) == 1) working_.notify_one();
    }
  }

  void take_tasks() {
    for (int64_t i = next_++; i < tasks_; i = next_++) task_(context_, i);
  }

  std::atomic<bool> taken_ = false;
  uint32_t hired_ = 0;
  int64_t tasks_ = 0;
  Threads::Task task_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<uint32_t> job_ = 0;
  std::atomic<uint32_t> working_ = 0;
  alignas(64) std::atomic<int64_t> next_ = 0;
};

class OwnThreads final : public Threads {
 public:
  OwnThreads() {
    // A child has none of its parent's workers, so it starts with a new crew.
    const auto renew = [] { crew() = new Crew; };
    renew();
    pthread_atfork(nullptr, nullptr, renew);
  }

  int count() const override { return count_; }

  void run(int64_t tasks, Task task, const void* context) const override {
    if (tasks > 1 && crew()->try_run(count_ - 1, tasks, task, context)) return;
    one_thread().run(tasks, task, context);
  }

 private:
  static Crew*& crew() {
    static Crew* current = nullptr;
    return current;
  }

  int count_ = usable_cpus();
};

}  // namespace

void Threads::run_catching(int64_t tasks, Task task, const void* context) const {
  struct Guarded {
    Task task;
    const void* context;
    mutable std::atomic<bool> failed;
    mutable std::exception_ptr first_failure;
  };
  const Guarded guarded{task, context, false, nullptr};
  const Task run_guarded = [](const void* pointer, int64_t i) {
    const auto& job = *static_cast<const Guarded*>(pointer);
    try {
      if (!job.failed.load(std::memory_order_relaxed)) job.task(job.context, i);
    } catch (...) {
      if (!job.failed.exchange(true)) job.first_failure = std::current_exception();
    }
  };
  (tasks > 1 ? *this : one_thread()).run(tasks, run_guarded, &guarded);
  if (guarded.first_failure) std::rethrow_exception(guarded.first_failure);
}

const Threads& one_thread() {
  static const OneThread threads;
  return threads;
}

const Threads& own_threads() {
  static const OwnThreads threads;
  return threads;
}

}  // namespace bitkiln
