// A 32-bit core without vectors, such as the Cortex-M0. It is plain C++, and so suits any microcontroller.
#pragma once

#include "one_lane.h"

namespace {
namespace ck {

inline F32 multiply_add(F32 a, F32 b, F32 c) {
#ifdef __ARM_FEATURE_FMA
  return F32{__builtin_fmaf(a[0], b[0], c[0])};
#else
  return F32{a[0] * b[0] + c[0]};
#endif
}
inline F32 add_product(F32 sum, F32 a, F32 b) { return multiply_add(a, b, sum); }

// As scalars, these become one instruction where the core can saturate.
inline I32 at_least(I32 x, I32 bound) { return I32{x[0] < bound[0] ? bound[0] : x[0]}; }
inline I32 at_most(I32 x, I32 bound) { return I32{bound[0] < x[0] ? bound[0] : x[0]}; }

// Sums are added where the code says. Left to itself, the compiler loads far ahead of them, and then spills.
inline I32 add_product(I32 sum, I32 a, I32 b) {
  uint32_t total = uint32_t(sum[0]) + uint32_t(a[0]) * uint32_t(b[0]);
  asm volatile("" : "+r"(total));
  return I32{int32_t(total)};
}

#if defined(__thumb__) && !defined(__thumb2__)
// This core multiplies only 32 bits by 32 into 32, and the library's long product would do twice the work.
inline I32 high_multiply(I32 a, I32 b) {
  const int32_t a_high = a[0] >> 16, b_high = b[0] >> 16, a_low = a[0] & 0xffff, b_low = b[0] & 0xffff;
  const int32_t first = a_high * b_low + int32_t(uint32_t(a_low) * uint32_t(b_low) >> 16);
  const int32_t second = b_high * a_low + (first & 0xffff);
  const uint32_t upper = uint32_t(a_high * b_high + (first >> 16));
  return I32{int32_t(2 * upper + uint32_t(((second >> 14) + 1) >> 1))};
}
#endif

// The four bytes of a register, none of which carries into the next.
inline uint32_t word_of(U8 bytes) { return U32(bytes)[0]; }
inline U8 accumulate(U8 sum, U8 term) { return U8(U32{word_of(sum) + word_of(term)}); }

inline U8 count_bits(U8 bytes) {
  uint32_t x = word_of(bytes);
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  return U8(U32{(x + (x >> 4)) & 0x0f0f0f0f});
}

inline void add_widened(uint16_t* totals, U8 bytes) {
#pragma GCC unroll 4
  for (int n = 0; n < 4; ++n) totals[n] += word_of(bytes) >> 8 * n & 0xff;
}

}  // namespace ck
}  // namespace

#include "scalar_products.h"
