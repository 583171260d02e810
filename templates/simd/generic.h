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

inline I32 add_product(I32 sum, I32 a, I32 b) { return I32(U32(sum) + U32(a) * U32(b)); }

}  // namespace ck
}  // namespace

#include "scalar_products.h"
