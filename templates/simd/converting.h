// Narrow loads and stores, and widened sums of bytes, as conversions of vectors that the compiler knows how to do.
#pragma once

#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = false;

template <class T, int N>
struct Narrow {
  typedef T Vector __attribute__((vector_size(N * sizeof(T))));
};

template <int N, class T>
I32 load_narrow(Count<N>, const T* p) {
  typename Narrow<T, kLanes>::Vector narrow{};
  __builtin_memcpy(&narrow, p, N * sizeof(T));
  return __builtin_convertvector(narrow, I32);
}

template <int N, class T>
void store_narrow(Count<N>, T* p, I32 v) {
  store_bytes<N * sizeof(T)>(p, __builtin_convertvector(v, typename Narrow<T, kLanes>::Vector));
}

inline U8 accumulate(U8 sum, U8 term) { return sum + term; }

inline void add_widened(uint16_t* totals, U8 bytes) {
  Narrow<uint16_t, sizeof(U8)>::Vector sums;
  __builtin_memcpy(&sums, totals, sizeof sums);
  sums += __builtin_convertvector(bytes, decltype(sums));
  __builtin_memcpy(totals, &sums, sizeof sums);
}

}  // namespace ck
}  // namespace
