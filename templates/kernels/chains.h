// Runs chains of steps in turns, a row at a time.
#pragma once

#include "loops.h"

namespace {
namespace ck {

// So many steps, each of which is called at each tick. Steps outside a chain have one tick.
struct Stretch {
  int steps, ticks;
};

// Makes calls first to last - 1, as call(step, tick), until one of them returns an error.
template <size_t N, class Call>
int each_call(const Stretch (&stretches)[N], int first, int last, Call call) {
  int base = 0;
  for (const Stretch& stretch : stretches) {
    const int calls = stretch.steps * stretch.ticks, stop = last < calls ? last : calls;
    if (first < stop) {
      for (int n = first, tick = first / stretch.steps, step = first % stretch.steps; n < stop; ++n) {
        if (const int status = call(base + step, tick)) return status;
        if (++step == stretch.steps) step = 0, ++tick;
      }
    }
    first = first > calls ? first - calls : 0, last -= calls, base += stretch.steps;
  }
  return 0;
}

// The row that a step writes at a tick, or a negative number if it has none.
template <int Period, int Phase>
Index row_at(Index tick) {
  return tick >= Phase && size_t(tick - Phase) % Period == 0 ? Index(size_t(tick - Phase) / Period) : -1;
}

// Drops the first row of a window, which starts on a word, and moves the others up.
template <int Size, int Pitch, class T>
void slide_up(T* window) {
  constexpr int kStep = Pitch * sizeof(T), kBytes = Size * sizeof(T) - kStep;
  tiles<kBytes, 16>([&](Index at, auto count) {
    constexpr int kCount = decltype(count)::kValue;
    char* to = reinterpret_cast<char*>(window) + at;
    if constexpr (kCount == 16 && kLanes == 4) {
      store_bytes<16>(to, load_bytes<U8, sizeof(U8)>(to + kStep));
    } else if constexpr (kCount == 16 && kStep % 4 == 0) {
      uint32_t* words = reinterpret_cast<uint32_t*>(to);
      const uint32_t a = words[kStep / 4], b = words[kStep / 4 + 1], c = words[kStep / 4 + 2], d = words[kStep / 4 + 3];
      words[0] = a, words[1] = b, words[2] = c, words[3] = d;
    } else {
      for (int i = 0; i < kCount; ++i) to[i] = to[i + kStep];
    }
    asm volatile("");  // or the loop could become a call of the C library, which may go a byte at a time
  });
}

}  // namespace ck
}  // namespace
