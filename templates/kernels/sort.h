// The positions of the first `count` values of each row, in rising or falling order. Ties keep their order.
#pragma once

#include "ranking.h"

namespace {
namespace ck {

// Keeps the best values so far in a heap, whose worst turns most of the others away. `work` holds `count` entries.
template <bool Falling, class T>
void heap_select(Index rows, Index extent, Index count, const T* x, uint64_t* work, int64_t* positions) {
  auto* heap = reinterpret_cast<decltype(ranked<Falling>(*x, 0))*>(work);
  for (Index row = 0; row < rows && count > 0; ++row, x += extent, positions += count) {
    for (Index i = 0; i < count; ++i) heap[i] = ranked<Falling>(x[i], i);
    make_heap(heap, count);
    for (Index start = count; start < extent; start += kSkipped) {
      const Index end = at_most(start + kSkipped, extent);
      if (end - start == kSkipped && can_skip<Falling>(x + start, x[heap[0].position])) continue;
      for (Index i = start; i < end; ++i) {
        if (const auto entry = ranked<Falling>(x[i], i); entry.key < heap[0].key) sift_down(heap, count, 0, entry);
      }
    }
    for (Index size = count; size > 0; --size) positions[size - 1] = pop_heap(heap, size).position;
  }
}

// Sorts by each byte of the keys in turn, from the lowest. `work` holds 256 counts of 4 bytes and two rows of entries.
template <bool Falling, class T>
void radix_sort(Index rows, Index extent, Index count, const T* x, uint64_t* work, int64_t* positions) {
  using Entry = decltype(ranked<Falling>(*x, 0));
  uint32_t* starts = reinterpret_cast<uint32_t*>(work);
  for (Index row = 0; row < rows && count > 0; ++row, x += extent, positions += count) {
    Entry *from = reinterpret_cast<Entry*>(starts + 256), *to = from + extent;
    for (Index i = 0; i < extent; ++i) from[i] = ranked<Falling>(x[i], i);
    for (unsigned shift = 0; shift < 8 * sizeof from->key; shift += 8) {
      const auto digit = [&](Index i) { return uint8_t(from[i].key >> shift); };
      for (int d = 0; d < 256; ++d) starts[d] = 0;
      for (Index i = 0; i < extent; ++i) ++starts[digit(i)];
      if (Index(starts[digit(0)]) == extent) continue;
      for (uint32_t d = 0, total = 0; d < 256; ++d) {
        total += starts[d];
        starts[d] = total - starts[d];
      }
      for (Index i = 0; i < extent; ++i) to[starts[digit(i)]++] = from[i];
      Entry* const spent = from;
      from = to, to = spent;
    }
    for (Index i = 0; i < count; ++i) positions[i] = from[i].position;
  }
}

}  // namespace ck
}  // namespace
