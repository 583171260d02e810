// Writes to positions that come from data.
#pragma once

#include "loops.h"

namespace {
namespace ck {

// clang-format off
struct Replace { template <class T> static T apply(T, T b) { return b; } };
// clang-format on

constexpr size_t kLarge = 8 << 20;  // bytes that, with their copy, would push everything else out of the caches

template <class = void>
void copy_large(char* to, const char* from, size_t bytes) {
  __builtin_memcpy(to, from, bytes);
}

// y is x, but row k of the updates joins its row targets[k], in order. An update whose row does not exist is left out.
template <class Op, class T>
void scatter(Index rows, Index width, Index count, const T* x, const int64_t* targets, const T* updates, T* y) {
  if (const size_t bytes = size_t(rows * width) * sizeof(T); bytes >= kLarge) {
    copy_large(reinterpret_cast<char*>(y), reinterpret_cast<const char*>(x), bytes);
  } else {
    __builtin_memcpy(y, x, bytes);
  }
  for (Index k = 0; k < count; ++k, updates += width) {
    if (uint64_t(targets[k]) >= uint64_t(rows)) continue;
    T* const row = y + Index(targets[k]) * width;
    Index i = 0;
    if constexpr (kSame<T, float> || kSame<T, int32_t>) {
      for (constexpr Count<kLanes> n; i + kLanes <= width; i += kLanes) {
        store(n, row + i, Op::apply(load(n, row + i), load(n, updates + i)));
      }
    }
    for (; i < width; ++i) row[i] = Op::apply(row[i], updates[i]);
  }
}

// The positions of the first `count` true elements, of which there are that many.
inline void true_positions(Index extent, Index count, const bool* is_kept, int64_t* positions) {
  for (Index i = 0, found = 0; i < extent && found < count; ++i) {
    positions[found] = i;
    found += is_kept[i];
  }
}

}  // namespace ck
}  // namespace
