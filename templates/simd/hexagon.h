// Hexagon's scalar core.
#pragma once

#include "one_lane.h"

namespace {
namespace ck {

inline F32 multiply_add(F32 a, F32 b, F32 c) { return F32{__builtin_fmaf(a[0], b[0], c[0])}; }
inline F32 add_product(F32 sum, F32 a, F32 b) { return multiply_add(a, b, sum); }

// LLVM turns `a < b ? b : a` into sfmax or dfmax, which drop a NaN. It does not look into these comparisons.
inline bool less(float a, float b) { return __builtin_HEXAGON_F2_sfcmpgt(b, a); }
inline bool less(double a, double b) { return __builtin_HEXAGON_F2_dfcmpgt(b, a); }
inline bool less_equal(float a, float b) { return __builtin_HEXAGON_F2_sfcmpge(b, a); }
inline bool less_equal(double a, double b) { return __builtin_HEXAGON_F2_dfcmpge(b, a); }
inline I32 less(F32 a, F32 b) { return I32{-int32_t{less(a[0], b[0])}}; }
inline I32 less_equal(F32 a, F32 b) { return I32{-int32_t{less_equal(a[0], b[0])}}; }
inline float at_least(float x, float bound) { return less(x, bound) ? bound : x; }
inline float at_most(float x, float bound) { return less(bound, x) ? bound : x; }
inline double at_least(double x, double bound) { return less(x, bound) ? bound : x; }
inline double at_most(double x, double bound) { return less(bound, x) ? bound : x; }
inline F32 at_least(F32 x, F32 bound) { return F32{at_least(x[0], bound[0])}; }
inline F32 at_most(F32 x, F32 bound) { return F32{at_most(x[0], bound[0])}; }

}  // namespace ck
}  // namespace
