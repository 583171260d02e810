// Mathematical functions. For float, exp, tanh and erf round each multiply and add, so they give the same
// bits on every target and in every lane. The others are libm's.
#pragma once

#include "vector.h"

namespace {
namespace ck {

// The coefficients go from the constant term up.
template <class... Higher>
F32 polynomial([[maybe_unused]] F32 x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return add(multiply(polynomial(x, higher...), x), splat(lowest));
  }
}

// The same from its even and its odd terms, which halves the chain of instructions that wait for each other.
template <size_t N>
F32 split_polynomial(F32 x, const float (&terms)[N]) {
  const F32 square = multiply(x, x);
  F32 halves[] = {splat(terms[N - 1]), splat(terms[N - 2])};
#pragma GCC unroll 16
  for (size_t i = 2; i < N - 1; ++i) halves[i % 2] = add(multiply(halves[i % 2], square), splat(terms[N - 1 - i]));
  return add(add(multiply(halves[N % 2], x), multiply(halves[1 - N % 2], square)), splat(terms[0]));
}

constexpr float kRounder = 0x1.8p23f;  // added to a small number, it leaves the nearest integer in the low bits

// x times 2^n, for a whole n. Scaling in two halves overflows and underflows just where the result does.
template <class = void>
F32 scaled(F32 x, F32 n) {
  const I32 power = subtract(I32(add(n, splat(kRounder))), I32(splat(kRounder))), half = power >> 1;
  const auto two_to = [](I32 exponent) { return F32((U32(exponent) + 127) << 23); };
  return multiply(multiply(x, two_to(half)), two_to(power - half));
}

// Within 2 ulp. With x = n ln 2 + r, it is 2^n exp(r).
inline F32 exp(F32 x) {
  x = at_most(at_least(x, splat(-104.0f)), splat(89.0f));
  const F32 n = subtract(add(multiply(x, splat(1.442695f)), splat(kRounder)), splat(kRounder));
  // The first part of ln 2 is so short that n times it is exact, and so it makes no difference whether that is fused.
  const F32 r = subtract(multiply_add(n, splat(-0x1.62ep-1f), x), multiply(n, splat(3.1946183e-5f)));
  return scaled(split_polynomial(r, {1.0f, 1.0f, 0.5f, 0.16666576f, 0.041666467f, 0.008363177f, 0.0013933646f}), n);
}

// Within 2 ulp.
inline F32 tanh(F32 x) {
  const F32 size = abs(x), square = multiply(x, x), one = splat(1.0f);
  const F32 series = polynomial(square, -0.33333328f, 0.13332783f, -0.053852476f, 0.021003574f, -0.0061048837f);
  const F32 small = add(size, multiply(multiply(size, square), series));
  const F32 large = subtract(one, divide(splat(2.0f), add(exp(add(size, size)), one)));
  return with_sign_of(select(less(size, splat(0.625f)), small, large), x);
}

// Within 3 ulp. From 1 on, the polynomial is the fourth root of 1 - erf; from 4 on, erf rounds to 1.
inline F32 erf(F32 x) {
  const F32 size = at_most(abs(x), splat(4.0f)), one = splat(1.0f);
  const F32 small =
      multiply(size, split_polynomial(multiply(size, size), {1.1283791f, -0.37612626f, 0.11283597f, -0.026854329f,
                                                             0.005189311f, -0.0008018851f, 7.882494e-05f}));
  const F32 root =
      split_polynomial(subtract(size, one), {0.6297695f, -0.4154863f, 0.004333885f, 0.050768018f, -0.0036397295f,
                                             -0.0055925176f, 0.0013889807f, 3.2472012e-06f, -2.2786407e-05f});
  const F32 square = multiply(root, root);
  return with_sign_of(select(less(size, one), small, subtract(one, multiply(square, square))), x);
}

#define CROSSKERN_FROM_VECTOR(name)                        \
  inline float name(float x) { return name(splat(x))[0]; } \
  inline double name(double x) { return __builtin_##name(x); }

#define CROSSKERN_FROM_LIBM(name)                                 \
  inline float name(float x) { return __builtin_##name##f(x); }   \
  inline double name(double x) { return __builtin_##name(x); }    \
  inline F32 name(F32 x) {                                        \
    return each_lane([](float value) { return name(value); }, x); \
  }

CROSSKERN_FROM_VECTOR(exp)
CROSSKERN_FROM_VECTOR(tanh)
CROSSKERN_FROM_VECTOR(erf)
CROSSKERN_FROM_VECTOR(floor)
CROSSKERN_FROM_VECTOR(rint)
CROSSKERN_FROM_LIBM(erfc)
CROSSKERN_FROM_LIBM(log)
CROSSKERN_FROM_LIBM(log1p)
CROSSKERN_FROM_LIBM(expm1)
CROSSKERN_FROM_LIBM(sin)
CROSSKERN_FROM_LIBM(cos)
CROSSKERN_FROM_LIBM(tan)
CROSSKERN_FROM_LIBM(asin)
CROSSKERN_FROM_LIBM(acos)
CROSSKERN_FROM_LIBM(atan)

inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline float fmod(float a, float b) { return __builtin_fmodf(a, b); }
inline double fmod(double a, double b) { return __builtin_fmod(a, b); }
inline float pow(float a, float b) { return __builtin_powf(a, b); }
inline double pow(double a, double b) { return __builtin_pow(a, b); }
inline F32 pow(F32 a, F32 b) {
  return each_lane([](float base, float exponent) { return pow(base, exponent); }, a, b);
}

}  // namespace ck
}  // namespace
