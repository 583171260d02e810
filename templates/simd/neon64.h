// AArch64.
#pragma once

#include <arm_neon.h>

#define CROSSKERN_LANES 4
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = true;

inline F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

template <int Lane>
F32 multiply_add_lane(F32 a, F32 b, F32 c) {
  return vfmaq_laneq_f32(c, b, a, Lane);
}

inline F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
inline F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
inline F32 at_least(F32 x, F32 bound) { return max(x, bound); }
inline F32 at_most(F32 x, F32 bound) { return min(x, bound); }

inline F32 floor(F32 x) { return vrndmq_f32(x); }
inline F32 rint(F32 x) { return vrndnq_f32(x); }
inline F32 sqrt(F32 x) { return vsqrtq_f32(x); }

}  // namespace ck
}  // namespace
