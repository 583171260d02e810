// ARMv7 with NEON, down to the Cortex-A9, which has no fused multiply-add.
//
// NEON flushes subnormals to zero here, so GCC uses it for floats only through intrinsics. Division and square root
// have no exact vector instruction, and stay on the scalar unit.
#pragma once

#include "neon.h"

namespace {
namespace ck {

inline F32 multiply_add(F32 a, F32 b, F32 c) { return vmlaq_f32(c, a, b); }
inline F32 add_product(F32 sum, F32 a, F32 b) { return in_place(multiply_add(a, b, sum)); }

template <int Lane>
F32 add_lane_product(F32 sum, F32 a, F32 b) {
  return in_place(vmlaq_lane_f32(sum, b, Lane < 2 ? vget_low_f32(a) : vget_high_f32(a), Lane % 2));
}

inline F32 window_sum(F32 sum) { return in_place(sum); }

inline F32 add(F32 a, F32 b) { return vaddq_f32(a, b); }
inline F32 subtract(F32 a, F32 b) { return vsubq_f32(a, b); }
inline F32 multiply(F32 a, F32 b) { return vmulq_f32(a, b); }

inline F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
inline F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
inline F32 at_least(F32 x, F32 bound) { return max(x, bound); }
inline F32 at_most(F32 x, F32 bound) { return min(x, bound); }

inline I32 less(F32 a, F32 b) { return I32(vcltq_f32(a, b)); }
inline I32 less_equal(F32 a, F32 b) { return I32(vcleq_f32(a, b)); }
inline I32 equal(F32 a, F32 b) { return I32(vceqq_f32(a, b)); }
inline F32 select(I32 condition, F32 a, F32 b) { return vbslq_f32(uint32x4_t(condition), a, b); }

inline U8 count_bits(U8 x) { return vcntq_u8(x); }
inline F32 to_float(I32 x) { return vcvtq_f32_s32(int32x4_t(x)); }
inline I32 truncated(F32 x) { return I32(vcvtq_s32_f32(x)); }

}  // namespace ck
}  // namespace
