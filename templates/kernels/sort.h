// The positions of the first `count` values of each row, in rising or falling order. Ties keep their order.
#pragma once

#include "ranking.h"

namespace {
namespace ck {

// Puts an entry in the place of the one at `hole`, and moves it down until the entries below it come before it.
template <class Entry>
void sift_down(Entry* heap, Index size, Index hole, Entry entry) {
  for (Index child; (child = 2 * hole + 1) < size; hole = child) {
    child += child + 1 < size && heap[child] < heap[child + 1];
    if (heap[child] < entry) break;
    heap[hole] = heap[child];
  }
  heap[hole] = entry;
}

// The entry that comes last is then the first.
template <class Entry>
void make_heap(Entry* heap, Index size) {
  for (Index i = size / 2; i-- > 0;) sift_down(heap, size, i, heap[i]);
}

// Removes the first entry of a heap of this size.
template <class Entry>
Entry pop_heap(Entry* heap, Index size) {
  const Entry top = heap[0];
  sift_down(heap, size - 1, 0, heap[size - 1]);
  return top;
}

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

// Sorts the first `size` values, and those of the others that come before `limit`, `room` at a time. Each sort keeps
// the best `count`, whose worst is the next limit. Returns those, or null if the first limit let too few through.
template <bool Falling, class T, class Entry>
const Entry* best_beyond(T limit, Index size, Index extent, Index count, Index room, const T* x, Entry* entries,
                         uint32_t* counts) {
  Entry* best = entries;
  for (Index i = 0; i < size; ++i) best[i].position = uint32_t(i);
  for (Index next = size, sorted = 0;; size = sorted = count) {
    for (; next < extent && size + kSkipped <= room; next += kSkipped) {
      const Index end = at_most(next + kSkipped, extent);
      if (end - next == kSkipped && can_skip<Falling>(x + next, limit)) continue;
      for (Index i = next; i < end; ++i) {
        best[size].position = uint32_t(i);
        size += Falling ? !(x[i] <= limit) : !(limit <= x[i]) & equal(x[i], x[i]);
      }
    }
    if (size < count) return nullptr;
    if (size == sorted) return best;
    for (Index i = sorted; i < size; ++i) best[i] = ranked<Falling>(x[best[i].position], best[i].position);
    best = radix_sort(size, best, best == entries ? entries + room : entries, counts);
    limit = x[best[count - 1].position];
  }
}

// `room` is at least the extent, or else at least count + kSkipped. `work` holds the counts and twice `room` entries.
template <bool Falling, class T>
void radix_select(Index rows, Index extent, Index count, Index room, const T* x, uint64_t* work, int64_t* positions) {
  using Entry = decltype(ranked<Falling>(*x, 0));
  uint32_t* const counts = reinterpret_cast<uint32_t*>(work);
  Entry* const entries = reinterpret_cast<Entry*>(counts + kCounts<Entry>);
  for (Index row = 0; row < rows && count > 0; ++row, x += extent, positions += count) {
    const Entry* best = nullptr;
    if (extent > 2 * room) {
      // From a sample, guesses a limit that half as many values again as are wanted will pass.
      const Index stride = at_least(extent / room + 1, Index{16}) | 1, size = extent / stride;
      for (Index i = 0; i < size; ++i) entries[i] = ranked<Falling>(x[i * stride], i * stride);
      const Entry guess = radix_sort(size, entries, entries + room, counts)[3 * count / (2 * stride) + 4];
      best = best_beyond<Falling>(x[guess.position], 0, extent, count, room, x, entries, counts);
    }
    if (!best) best = best_beyond<Falling>(*x, at_most(room, extent), extent, count, room, x, entries, counts);
    for (Index i = 0; i < count; ++i) positions[i] = best[i].position;
  }
}

}  // namespace ck
}  // namespace
