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

// A table of 256 bytes. An instruction looks in 64 of them, and leaves a lane alone if its index is beyond those.
struct ByteTable {
  uint8x16x4_t quarters[4];

  explicit ByteTable(const uint8_t* table)
      : quarters{vld1q_u8_x4(table), vld1q_u8_x4(table + 64), vld1q_u8_x4(table + 128), vld1q_u8_x4(table + 192)} {}

  U8 operator[](U8 indices) const {
    U8 found = vqtbl4q_u8(quarters[0], indices);
#pragma GCC unroll 4
    for (int n = 1; n < 4; ++n) found = vqtbx4q_u8(found, quarters[n], indices - uint8_t(64 * n));
    return found;
  }
};

#ifdef __ARM_FEATURE_DOTPROD
// Four signed bytes at a time, by a lane of the data.
struct ByteProducts {
  static constexpr int kGroup = 4, kSteps = 4;

  template <int N>
  static U8 data(Count<N>, const int8_t* x) {
    return load_bytes<U8, N>(x);
  }
  static U8 weights(const int8_t* w) { return U8(vld1q_s8(w)); }

  template <int Step>
  static I32 add(I32 sum, U8 data, U8 weights) {
    asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(weights), "w"(data), "i"(Step));
    return sum;
  }
  static I32 add_each(I32 sum, U8 data, U8 weights) {
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(data));
    return sum;
  }
  static I32 total(I32 sums) {
    const I32 pairs = vpaddq_s32(sums, sums);
    return vpaddq_s32(pairs, pairs);
  }

  template <int Taps, int Stride, int Vectors, int Channels>
  static void interleave(U8 (&lanes)[Vectors], Count<Channels> n, const int8_t* x) {
    static_assert(Vectors <= 2);
    const auto pair = [&](int first) {
      const U8 a = data(n, x + first * Stride);
      return uint16x8_t(vzip1q_u8(a, first + 1 < Taps ? data(n, x + (first + 1) * Stride) : a));
    };
    const uint16x8_t low = pair(0), high = Taps > 2 ? pair(2) : low;
    lanes[0] = U8(vzip1q_u16(low, high));
    if constexpr (Vectors > 1) lanes[1] = U8(vzip2q_u16(low, high));
  }
};
#endif

#ifdef __ARM_FEATURE_MATMUL_INT8
// The first halves of two vectors, or their second ones.
inline I32 halves(I32 a, I32 b, bool is_second) {
  return I32(is_second ? vzip2q_s64(int64x2_t(a), int64x2_t(b)) : vzip1q_s64(int64x2_t(a), int64x2_t(b)));
}

inline I32 add_square(I32 sums, I32 rows, U8 channels) {
  asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(channels));
  return sums;
}
#endif

}  // namespace ck
}  // namespace
