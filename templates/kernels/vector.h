// The operations that vectors do differently from scalars. These are templates, so that a target's own overload wins.
#pragma once

#include "scalar.h"

namespace {
namespace ck {

// Subtracting zero changes no value, not even -0.
inline F32 splat(float x) { return x - F32{}; }
inline I32 splat(bool x) { return -int32_t{x} - I32{}; }
template <class Integer>
I32 splat(Integer x) {
  return int32_t{x} - I32{};
}

inline F32 abs(F32 x) { return F32(U32(x) & 0x7fffffffu); }
inline F32 with_sign_of(F32 magnitude, F32 x) { return F32(U32(magnitude) | (U32(x) & 0x80000000u)); }

template <class Function, class V, class... More>
V each_lane(Function function, V first, More... more) {
  V result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(first[lane], more[lane]...);
  return result;
}

template <class = void>
I32 leading_zeros(I32 x) {
  return each_lane([](int32_t value) { return leading_zeros(value); }, x);
}

template <class = void>
I32 high_multiply(I32 a, I32 b) {
  return each_lane([](int32_t x, int32_t y) { return high_multiply(x, y); }, a, b);
}

template <class = void>
I32 upper_product(I32 a, I32 b) {
  return each_lane([](int32_t x, int32_t y) { return upper_product(x, y); }, a, b);
}

// x times 2^shift with ties up, for a shift from -31 to -1.
template <class T>
T rounding_shift(T x, T shift) {
  return shift_right(add(x, shift_left(T{} + 1, ~shift)), negate(shift));
}

template <class T>
T rescale_up(T x, T multiplier, T shift) {
  return rounding_shift(high_multiply(x, multiplier), shift);
}

template <class T>
T rescale_away(T x, T multiplier, T shift) {
  return rounding_shift(add(high_multiply(x, multiplier), x >> 31), shift);
}

template <class = void>
F32 sqrt(F32 x) {
  return each_lane([](float value) { return __builtin_sqrtf(value); }, x);
}

// From 2^23 on every float is whole, so adding that much rounds the fraction away, ties to even.
template <class = void>
F32 rint(F32 x) {
  const F32 whole = splat(0x1p23f), size = abs(x);
  return select(less(size, whole), with_sign_of(subtract(add(size, whole), whole), x), x);
}

template <class = void>
F32 floor(F32 x) {
  const F32 nearest = rint(x);
  return select(less(x, nearest), subtract(nearest, splat(1.0f)), nearest);
}

// Adds *a times b, where no other product needs that element.
template <class V>
V add_only_product(V sum, const float* a, V b) {
  return add_product(sum, splat(*a), b);
}

// Adds lane `Lane` of a, times b.
template <int Lane, class V>
V add_lane_product(V sum, V a, V b) {
  return add_product(sum, splat(a[Lane]), b);
}

template <class = void>
F32 to_float(I32 x) {
  return __builtin_convertvector(x, F32);
}
inline F32 to_float(F32 x) { return x; }

// Of floats that are known to fit.
template <class = void>
I32 truncated(F32 x) {
  return __builtin_convertvector(x, I32);
}

// Of any floats. 2^31 - 1 is no float, so that end is set after converting.
template <class = void>
I32 saturated(F32 x) {
  const F32 top = splat(0x1.fffffep30f),
            inside = at_most(at_least(select(equal(x, x), x, F32{}), splat(-0x1p31f)), top);
  return select(less(top, x), splat(INT32_MAX), truncated(inside));
}

template <class To, class From>
auto convert(F32 x) {
  if constexpr (kSame<To, bool>) {
    return ~equal(x, F32{});
  } else if constexpr (kSame<To, int32_t>) {
    return saturated(x);
  } else {
    const F32 number = select(equal(x, x), x, F32{});
    return truncated(at_most(at_least(number, splat(float(kLowest<To>))), splat(float(kHighest<To>))));
  }
}

template <class To, class From>
auto convert(I32 x) {
  if constexpr (kSame<From, bool>) x &= 1;
  if constexpr (kSame<To, float>) {
    return to_float(x);
  } else if constexpr (kSame<To, bool>) {
    return ~equal(x, I32{});
  } else {
    constexpr int kSpare = 32 - 8 * sizeof(To);
    return kIsSigned<To> ? I32(U32(x) << kSpare) >> kSpare : I32(U32(x) << kSpare >> kSpare);
  }
}

}  // namespace ck
}  // namespace
