// Helium (MVE), as on the Cortex-M55 and M85. Like ARMv7's NEON it flushes subnormals to zero, and has no division.
#pragma once

#if !defined(__ARM_FEATURE_MVE) || !(__ARM_FEATURE_MVE & 2)
#error "This code needs Helium with floats. Give the compiler -mcpu=cortex-m55, or generate for cortex-m4."
#endif

// GCC 12 miscompiles predicates: it widens a constant one to all lanes, and can compare only a vector's first lane.
// So it gets to make none of its own.
#if !defined(__clang__) && __GNUC__ == 12
#pragma GCC optimize("no-tree-vectorize")
#endif

#include <arm_mve.h>

#define CROSSKERN_LANES 4
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = false;

// Sums are added where the code says. Left to itself, the compiler loads far ahead of them, and then spills.
template <class V>
V in_place(V sum) {
  asm volatile("" : "+w"(sum));
  return sum;
}

inline F32 multiply_add(F32 a, F32 b, F32 c) { return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
inline F32 add_product(F32 sum, F32 a, F32 b) { return in_place(multiply_add(a, b, sum)); }
inline F32 window_sum(F32 sum) { return in_place(sum); }
inline I32 add_product(I32 sum, I32 a, I32 b) { return in_place(I32(U32(sum) + U32(a) * U32(b))); }

inline F32 add(F32 a, F32 b) { return F32(vaddq_f32(float32x4_t(a), float32x4_t(b))); }
inline F32 subtract(F32 a, F32 b) { return F32(vsubq_f32(float32x4_t(a), float32x4_t(b))); }
inline F32 multiply(F32 a, F32 b) { return F32(vmulq_f32(float32x4_t(a), float32x4_t(b))); }

#ifndef __clang__
// Picks from `yes` where the relation holds between a and b, and otherwise from `no`.
#define CROSSKERN_PICK(name, V, type, relation)                      \
  template <class Result>                                            \
  Result name(V a, V b, Result yes, Result no) {                     \
    asm("vcmp." type " " relation ", %q1, %q2\n vpsel %q0, %q3, %q4" \
        : "=w"(yes)                                                  \
        : "w"(a), "w"(b), "w"(yes), "w"(no)                          \
        : "p0");                                                     \
    return yes;                                                      \
  }
#define CROSSKERN_COMPARISONS(V, type, equal_type)                             \
  CROSSKERN_PICK(if_above, V, type, "gt")                                      \
  CROSSKERN_PICK(if_at_least, V, type, "ge")                                   \
  CROSSKERN_PICK(if_equal, V, equal_type, "eq")                                \
  inline I32 less(V a, V b) { return if_above(b, a, ~I32{}, I32{}); }          \
  inline I32 less_equal(V a, V b) { return if_at_least(b, a, ~I32{}, I32{}); } \
  inline I32 equal(V a, V b) { return if_equal(a, b, ~I32{}, I32{}); }         \
  inline V select(I32 condition, V a, V b) { return V((I32(a) & condition) | (I32(b) & ~condition)); }

CROSSKERN_COMPARISONS(F32, "f32", "f32")
CROSSKERN_COMPARISONS(I32, "s32", "i32")

inline F32 at_least(F32 x, F32 bound) { return if_above(bound, x, bound, x); }
inline F32 at_most(F32 x, F32 bound) { return if_above(x, bound, bound, x); }
inline F32 max(F32 a, F32 b) { return if_equal(b, b, at_least(a, b), b); }
inline F32 min(F32 a, F32 b) { return if_equal(b, b, at_most(a, b), b); }
#endif

inline I32 abs(I32 x) { return I32(vabsq_s32(int32x4_t(x))); }
inline I32 at_least(I32 x, I32 bound) { return I32(vmaxq_s32(int32x4_t(x), int32x4_t(bound))); }
inline I32 at_most(I32 x, I32 bound) { return I32(vminq_s32(int32x4_t(x), int32x4_t(bound))); }
inline I32 max(I32 a, I32 b) { return at_least(a, b); }
inline I32 min(I32 a, I32 b) { return at_most(a, b); }
inline I32 high_multiply(I32 a, I32 b) { return I32(vqrdmulhq_s32(int32x4_t(a), int32x4_t(b))); }
inline I32 rounding_shift(I32 x, I32 shift) { return I32(vrshlq_s32(int32x4_t(x), int32x4_t(shift))); }
inline I32 saturated(F32 x) { return I32(vcvtq_s32_f32(float32x4_t(x))); }
inline I32 leading_zeros(I32 x) { return I32(vclzq_s32(int32x4_t(x))); }

#define CROSSKERN_NARROW(Type, Vector, load, store, suffix)                                \
  inline I32 load_narrow(Count<kLanes>, const Type* p) { return I32(load##_##suffix(p)); } \
  inline void store_narrow(Count<kLanes>, Type* p, I32 v) { store##_##suffix(p, Vector(v)); }

CROSSKERN_NARROW(int8_t, int32x4_t, vldrbq, vstrbq, s32)
CROSSKERN_NARROW(uint8_t, uint32x4_t, vldrbq, vstrbq, u32)
CROSSKERN_NARROW(int16_t, int32x4_t, vldrhq, vstrhq, s32)
CROSSKERN_NARROW(uint16_t, uint32x4_t, vldrhq, vstrhq, u32)

template <int N, class T>
I32 load_narrow(Count<N>, const T* p) {
  return I32{p[0], N > 1 ? p[1] : 0, N > 2 ? p[2] : 0};
}

template <int N, class T>
void store_narrow(Count<N>, T* p, I32 v) {
#pragma GCC unroll 3
  for (int lane = 0; lane < N; ++lane) p[lane] = T(v[lane]);
}

inline U8 accumulate(U8 sum, U8 term) { return in_place(sum + term); }

inline void add_widened(uint16_t* totals, U8 bytes) {
  uint8_t stored[sizeof bytes];
  vstrbq_u8(stored, uint8x16_t(bytes));
#pragma GCC unroll 2
  for (int n = 0; n < 16; n += 8) vstrhq_u16(totals + n, vaddq_u16(vldrhq_u16(totals + n), vldrbq_u16(stored + n)));
}

}  // namespace ck
}  // namespace

#include "scalar_products.h"
