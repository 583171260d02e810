// The threads of a run whose context has no parallel-for. They live on the caller's stack and end with the run, so
// they need no heap and no globals, and can spin while they wait.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stddef.h>

namespace {
namespace ck {

template <int Threads>
class Pool {
 public:
  // If a thread cannot start, the others do its task.
  Pool() {
    for (Worker& worker : workers_) {
      worker.pool = this;
      worker.has_started = pthread_create(&worker.thread, nullptr, serve, &worker) == 0;
    }
  }

  ~Pool() {
    __atomic_store_n(&round_, kEnd, __ATOMIC_RELEASE);
    for (Worker& worker : workers_) {
      if (worker.has_started) pthread_join(worker.thread, nullptr);
    }
  }

  // A crosskern_parallel_for, for a count of Threads.
  static void parallel_for(void* pool, size_t, void (*task)(void*, size_t), void* argument) {
    Pool& self = *static_cast<Pool*>(pool);
    const int round = self.round_ + 1;
    self.task_ = task;
    self.argument_ = argument;
    __atomic_store_n(&self.round_, round, __ATOMIC_RELEASE);
    self.work(0, round);
    wait_until([&] { return __atomic_load_n(&self.done_, __ATOMIC_ACQUIRE) == round * Threads; });
  }

 private:
  static constexpr int kEnd = -1, kSpins = 2000, kCacheLine = 64;

  struct Worker {
    Pool* pool;
    pthread_t thread;
    bool has_started;
  };

  struct alignas(kCacheLine) Claim {
    int round = 0;  // the last in which this task was taken
  };

  template <class Condition>
  static void wait_until(Condition condition) {
    for (int spins = 0; !condition();) {
      if (spins < kSpins) {
        ++spins;
      } else {  // there may be more threads than cores
        sched_yield();
      }
    }
  }

  static void* serve(void* argument) {
    const Worker* worker = static_cast<Worker*>(argument);
    Pool& self = *worker->pool;
    for (int round = 0;;) {
      const int last = round;
      wait_until([&] { return (round = __atomic_load_n(&self.round_, __ATOMIC_ACQUIRE)) != last; });
      if (round == kEnd) return nullptr;
      self.work(int(worker - self.workers_) + 1, round);
    }
  }

  // A thread's own task comes first, since its cache has that data. A round that is over has no task left to take.
  void work(int own, int round) {
    for (int i = 0; i < Threads; ++i) {
      const int task = (own + i) % Threads;
      int last = round - 1;
      if (__atomic_compare_exchange_n(&claims_[task].round, &last, round, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
        task_(argument_, size_t(task));
        __atomic_fetch_add(&done_, 1, __ATOMIC_RELEASE);
      }
    }
  }

  Worker workers_[Threads - 1];
  Claim claims_[Threads];
  alignas(kCacheLine) int round_ = 0;
  void (*task_)(void*, size_t) = nullptr;
  void* argument_ = nullptr;
  alignas(kCacheLine) int done_ = 0;
};

}  // namespace ck
}  // namespace
