// Measures a core's peak rate and the latency between two cores. Built with -march=native, it uses the widest vectors.
#include <atomic>
#include <thread>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));

volatile Floats opaque;  // zeros that the compiler can neither predict nor leave unwritten

}  // namespace

extern "C" int vector_bits() { return 32 * kLanes; }

// Returns how many float32 multiply-accumulates it did.
extern "C" long saturate(long rounds) {
  const Floats factor = opaque;
  Floats sums[kSums];
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = opaque;
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Floats& sum : sums) sum += sum * factor;
  }
#pragma GCC unroll 24
  for (const Floats& sum : sums) opaque = sum;
  return rounds * kSums * kLanes;
}

// Sends a cache line to another thread and back, so many times.
extern "C" void bounce(int trips) {
  alignas(64) std::atomic<int> turn{0};
  const auto play = [&](int first) {
    for (int own = first; own < 2 * trips; own += 2) {
      while (turn != own) continue;
      turn = own + 1;
    }
  };
  std::thread other(play, 1);
  play(0);
  other.join();
}
