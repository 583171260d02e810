// Hands out the parts of a step. Each thread starts on a stretch of its own, which lies where its part of the last
// step did, and then helps the others.
#pragma once

namespace {
namespace ck {

template <int Threads>
class Parts {
 public:
  void reset(int count) {
    for (int i = 0; i < Threads; ++i) stretches_[i] = {count * i / Threads, count * (i + 1) / Threads};
  }

  template <class Work>
  void take(int thread, Work work) {
    for (int i = 0; i < Threads; ++i) {
      Stretch& stretch = stretches_[(thread + i) % Threads];
      for (int part; (part = __atomic_fetch_add(&stretch.next, 1, __ATOMIC_RELAXED)) < stretch.end;) work(part);
    }
  }

 private:
  struct alignas(64) Stretch {
    int next, end;
  };

  Stretch stretches_[Threads];
};

}  // namespace ck
}  // namespace
