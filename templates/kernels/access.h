// Loads and stores of the first N lanes. None touches memory beyond its first and last element, or needs more than
// an element's alignment. The other lanes load as zero. simd/hvx.h has other terms for its loads.
#pragma once

#include "vector.h"

namespace {
namespace ck {

template <class T>
using VectorOf = decltype(splat(T{}));

// A vector unit's lanes are far from the scalar registers, and are better reached through the stack.
constexpr bool kHasNearLanes = kLanes <= 16;

template <int Stride, int N, class T>
VectorOf<T> load_lanes(Count<N>, const T* p) {
  VectorOf<T> v{};
  if constexpr (kHasNearLanes) {
#pragma GCC unroll 32
    for (int lane = 0; lane < N; ++lane) v[lane] = p[lane * Stride];
  } else {
#pragma GCC unroll 1
    for (int lane = 0; lane < N; ++lane) reinterpret_cast<volatile int32_t*>(&v)[lane] = p[lane * Stride];
  }
  return kSame<T, bool> ? -v : v;
}

template <int Stride, int N, class T>
void store_lanes(Count<N>, T* p, VectorOf<T> v) {
  if constexpr (kHasNearLanes) {
#pragma GCC unroll 32
    for (int lane = 0; lane < N; ++lane) p[lane * Stride] = T(v[lane]);
  } else {
#pragma GCC unroll 1
    for (int lane = 0; lane < N; ++lane) p[lane * Stride] = T(reinterpret_cast<volatile int32_t*>(&v)[lane]);
  }
}

template <int N, class T>
VectorOf<T> load_dense(Count<N> n, const T* p) {
  if constexpr (N == kLanes && sizeof(T) == 4) {
    VectorOf<T> v;
    __builtin_memcpy(&v, p, sizeof v);
    return v;
  } else if constexpr (sizeof(T) < 4 && !kSame<T, bool>) {
    return load_narrow(n, p);
  } else {
    return load_lanes<1>(n, p);
  }
}

template <int N, class T, class V>
void store_dense(Count<N> n, T* p, V v) {
  if constexpr (N == kLanes && sizeof(T) == 4) {
    __builtin_memcpy(p, &v, sizeof v);
  } else if constexpr (sizeof(T) < 4 && !kSame<T, bool>) {
    store_narrow(n, p, v);
  } else {
    store_lanes<1>(n, p, v);
  }
}

// Elements 0, 2, 4... of a, then 1, 3, 5... of b.
template <class V>
V even_then_odd(V a, V b) {
  V v{};
#pragma GCC unroll 32
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = lane < kLanes / 2 ? a[2 * lane] : b[2 * lane - kLanes + 1];
  return v;
}

// For elements so near each other that a few vectors cover them.
template <int Stride>
constexpr bool kIsNear = 1 < Stride && Stride <= 4;

template <int Stride, int N, class T>
VectorOf<T> load_near(Count<N> n, const T* p) {
  return load_lanes<Stride>(n, p);
}

template <int Stride, int N, class T, class V>
void store_near(Count<N> n, T* p, V v) {
  store_lanes<Stride>(n, p, v);
}

template <int Stride = 1, int N, class T>
VectorOf<T> load(Count<N> n, const T* p) {
  if constexpr (Stride == 1) {
    return load_dense(n, p);
  } else if constexpr (Stride == 2 && N == kLanes && kHasNearLanes && sizeof(T) == 4) {
    return even_then_odd(load_dense(n, p), load_dense(n, p + kLanes - 1));
  } else if constexpr (kIsNear<Stride>) {
    return load_near<Stride>(n, p);
  } else {
    return load_lanes<Stride>(n, p);
  }
}

template <int Stride = 1, int N, class T>
void store(Count<N> n, T* p, VectorOf<T> v) {
  if constexpr (Stride == 1) {
    store_dense(n, p, v);
  } else if constexpr (kIsNear<Stride>) {
    store_near<Stride>(n, p, v);
  } else {
    store_lanes<Stride>(n, p, v);
  }
}

}  // namespace ck
}  // namespace
