// AArch64.
#pragma once

#include "neon.h"

namespace {
namespace ck {

inline F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
inline F32 add_product(F32 sum, F32 a, F32 b) { return in_place(multiply_add(a, b, sum)); }

// GCC turns the intrinsic into a copy of the lane and a plain multiply, wherever several use one lane.
template <int Lane>
F32 add_lane_product(F32 sum, F32 a, F32 b) {
  asm("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(b), "w"(a), "i"(Lane));
  return in_place(sum);
}

inline F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
inline F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
inline F32 at_least(F32 x, F32 bound) { return max(x, bound); }
inline F32 at_most(F32 x, F32 bound) { return min(x, bound); }

inline F32 floor(F32 x) { return vrndmq_f32(x); }
inline F32 rint(F32 x) { return vrndnq_f32(x); }
inline F32 sqrt(F32 x) { return vsqrtq_f32(x); }

inline F32 sum_each(const F32 (&v)[4]) { return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])); }

inline U8 load_table(const uint8_t* sixteen) { return vld1q_u8(sixteen); }
inline U8 look_up(U8 table, U8 indices) { return vqtbl1q_u8(table, indices); }

#ifdef __ARM_FEATURE_DOTPROD
// Four signed bytes at a time, by a lane of the data.
struct ByteProducts {
  static constexpr int kGroup = 4, kSteps = 4;

  template <int N>
  static int8x16_t data(Count<N>, const int8_t* x) {
    return load_bytes<int8x16_t, N>(x);
  }
  static int8x16_t weights(const int8_t* w) { return vld1q_s8(w); }

  template <int Step>
  static I32 add(I32 sum, int8x16_t data, int8x16_t weights) {
    return in_place(vdotq_laneq_s32(sum, weights, data, Step));
  }
};
#endif

}  // namespace ck
}  // namespace
