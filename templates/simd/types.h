// The vector types. A target's header defines CROSSKERN_LANES and includes this one, then overloads whichever
// functions of kernels/scalar.h, vector.h and access.h its processor does better.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
#error "-ffast-math, -Ofast and their parts change this network's results. Put -fno-fast-math after them for this file."
#endif

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 10  // it misses the uses in a discarded `if constexpr`
#pragma GCC diagnostic ignored "-Wunused-but-set-parameter"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#endif

// Nothing here has linkage, so that models built for different processors can share a program.
namespace {
namespace ck {

constexpr int kLanes = CROSSKERN_LANES;

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef uint8_t U8 __attribute__((vector_size(4 * kLanes)));
// Also holds narrower integers, widened, and bools, as 0 or -1.
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));

using Index = ptrdiff_t;

// A number that is known when compiling: the length of a tile, or how many lanes are in use.
template <int N>
struct Count {
  static constexpr int kValue = N;
};

// The first N bytes of a vector, with zeros after them. They move in pieces that the processor has loads for: bytes
// that went through the stack would stall it.
template <class V, int N>
V load_bytes(const void* memory) {
  const char* p = static_cast<const char*>(memory);
  if constexpr (N == sizeof(V)) {
    V v;
    __builtin_memcpy(&v, p, N);
    return v;
  } else if constexpr (sizeof(V) == 16) {
    typedef uint64_t Halves __attribute__((vector_size(16)));
    return V(Halves{load_bytes<uint64_t, (N < 8 ? N : 8)>(p), N > 8 ? load_bytes<uint64_t, N % 8>(p + 8) : 0});
  } else {
    uint32_t four = 0;
    uint16_t two = 0;
    if constexpr (N & 4) __builtin_memcpy(&four, p, 4);
    if constexpr (N & 2) __builtin_memcpy(&two, p + (N & 4), 2);
    const uint64_t last = N & 1 ? uint8_t(p[N - 1]) : 0;
    return V(four | uint64_t{two} << 8 * (N & 4) | last << 8 * (N & 6));
  }
}

template <int N, class V>
void store_bytes(void* memory, V v) {
  __builtin_memcpy(memory, &v, N);
}

}  // namespace ck
}  // namespace
