// Any processor: the compiler maps the vectors onto what it has, or onto scalars.
#pragma once

#define CROSSKERN_LANES 4
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = false;

inline F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
inline F32 add_product(F32 sum, F32 a, F32 b) { return multiply_add(a, b, sum); }

inline U8 accumulate(U8 sum, U8 term) { return sum + term; }

template <int N, class T>
I32 load_narrow(Count<N>, const T* p) {
  I32 v{};
  for (int lane = 0; lane < N; ++lane) v[lane] = p[lane];
  return v;
}

template <int N, class T>
void store_narrow(Count<N>, T* p, I32 v) {
  for (int lane = 0; lane < N; ++lane) p[lane] = T(v[lane]);
}

inline void add_widened(uint16_t* totals, U8 bytes) {
  for (int lane = 0; lane < 4 * kLanes; ++lane) totals[lane] += bytes[lane];
}

struct WordProducts {
  static constexpr int kGroup = 1, kSteps = 1;

  template <class T>
  static int32_t data(Count<1>, const T* x) {
    return *x;
  }
  static I32 weights(const int16_t* w) { return load_narrow(Count<kLanes>{}, w); }
  template <int Offset>
  static I32 widened(const int8_t* w) {
    return load_narrow(Count<kLanes>{}, w) + Offset;
  }

  template <int Step>
  static I32 add(I32 sum, int32_t data, I32 weights) {
    return I32(U32(sum) + U32(data * weights));
  }
};

}  // namespace ck
}  // namespace
