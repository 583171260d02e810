// The integer functions that ARMv7 and AArch64 share.
#pragma once

#include <arm_neon.h>

#define CROSSKERN_LANES 4
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = true;

// Sums are added where the code says. Left to itself, the compiler loads far ahead of them, and then spills.
template <class V>
V in_place(V sum) {
  asm volatile("" : "+w"(sum));
  return sum;
}

// With both in registers at once, two neighbouring loads become one instruction.
template <class V>
void load_together(V (&pair)[2]) {
  V first = pair[0], second = pair[1];  // an array whose element is an operand would stay in memory
  asm volatile("" : "+w"(first), "+w"(second));
  pair[0] = first, pair[1] = second;
}

inline U8 accumulate(U8 sum, U8 term) { return in_place(sum + term); }

inline I32 high_multiply(I32 a, I32 b) { return I32(vqrdmulhq_s32(int32x4_t(a), int32x4_t(b))); }
inline I32 rounding_shift(I32 x, I32 shift) { return I32(vrshlq_s32(int32x4_t(x), int32x4_t(shift))); }
inline I32 saturated(F32 x) { return I32(vcvtq_s32_f32(x)); }
inline I32 leading_zeros(I32 x) { return I32(vclzq_s32(int32x4_t(x))); }

// N bytes or words, as the first of eight signed words.
template <int N, class T>
int16x8_t load_words(const T* p) {
  if constexpr (sizeof(T) == 2) {
    return load_bytes<int16x8_t, 2 * N>(p);
  } else if constexpr (T(-1) < 0) {
    return vmovl_s8(load_bytes<int8x8_t, N>(p));
  } else {
    return int16x8_t(vmovl_u8(load_bytes<uint8x8_t, N>(p)));
  }
}

// The first four. On ARMv7, four bytes with zeros after them would go through the stack, and a repeat of them does not.
template <int N, class T>
int16x4_t load_four_words(const T* p) {
  if constexpr (sizeof(T) == 2) {
    return load_bytes<int16x4_t, 2 * N>(p);
  } else {
    const uint32x2_t bytes = vdup_n_u32(load_bytes<uint32_t, N>(p));
    return vget_low_s16(T(-1) < 0 ? vmovl_s8(int8x8_t(bytes)) : int16x8_t(vmovl_u8(uint8x8_t(bytes))));
  }
}

template <int N, class T>
I32 load_narrow(Count<N>, const T* p) {
  const int16x4_t words = load_four_words<N>(p);
  return T(-1) < 0 ? I32(vmovl_s16(words)) : I32(vmovl_u16(uint16x4_t(words)));
}

template <int N, class T>
void store_narrow(Count<N>, T* p, I32 v) {
  const int16x4_t words = vmovn_s32(int32x4_t(v));
  if constexpr (sizeof(T) == 2) {
    store_bytes<2 * N>(p, words);
  } else {
    store_bytes<N>(p, vmovn_s16(vcombine_s16(words, words)));
  }
}

template <class T, int N>
U8 pack(const I32 (&v)[N]) {
  const auto words = [&](int n) {
    if constexpr (sizeof(T) == 2 && T(-1) > 0) return int16x4_t(vqmovun_s32(int32x4_t(v[n % N])));
    return vqmovn_s32(int32x4_t(v[n % N]));
  };
  const auto eight = [&](int n) { return vcombine_s16(words(n), n + 1 < N ? words(n + 1) : int16x4_t{}); };
  if constexpr (sizeof(T) == 2) return U8(eight(0));
  const auto bytes = [&](int n) { return T(-1) < 0 ? uint8x8_t(vqmovn_s16(eight(n))) : vqmovun_s16(eight(n)); };
  return vcombine_u8(bytes(0), N > 2 ? bytes(2) : uint8x8_t{});
}

inline void add_widened(uint16_t* totals, U8 bytes) {
  vst1q_u16(totals, vaddw_u8(vld1q_u16(totals), vget_low_u8(bytes)));
  vst1q_u16(totals + 8, vaddw_u8(vld1q_u16(totals + 8), vget_high_u8(bytes)));
}

// Widening multiplies by a lane of the data.
struct WordProducts {
  static constexpr int kGroup = 1, kSteps = 8;

  template <int N, class T>
  static int16x8_t data(Count<N>, const T* x) {
    return load_words<N>(x);
  }
  static int16x4_t weights(const int16_t* w) { return vld1_s16(w); }
  template <int Offset>
  static int16x4_t widened(const int8_t* w) {
    return vadd_s16(load_four_words<4>(w), vdup_n_s16(Offset));
  }

  template <int Step>
  static I32 add(I32 sum, int16x8_t data, int16x4_t weights) {
#ifdef __aarch64__
    asm volatile("smlal %0.4s, %1.4h, %2.h[%3]" : "+w"(sum) : "w"(weights), "x"(data), "i"(Step));
    return sum;
#else
    return I32(vmlal_lane_s16(int32x4_t(sum), weights, Step < 4 ? vget_low_s16(data) : vget_high_s16(data), Step % 4));
#endif
  }
};

}  // namespace ck
}  // namespace
