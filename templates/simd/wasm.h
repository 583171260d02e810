// WebAssembly's 128-bit SIMD. It has no fused multiply-add, so every engine gives the same bits.
#pragma once

#include <wasm_simd128.h>

#define CROSSKERN_LANES 4
#include "converting.h"

namespace {
namespace ck {

inline F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
inline F32 add_product(F32 sum, F32 a, F32 b) { return multiply_add(a, b, sum); }

inline F32 sqrt(F32 x) { return F32(wasm_f32x4_sqrt(v128_t(x))); }
inline F32 rint(F32 x) { return F32(wasm_f32x4_nearest(v128_t(x))); }
inline F32 floor(F32 x) { return F32(wasm_f32x4_floor(v128_t(x))); }
inline I32 saturated(F32 x) { return I32(wasm_i32x4_trunc_sat_f32x4(v128_t(x))); }
inline I32 truncated(F32 x) { return saturated(x); }
inline U8 count_bits(U8 x) { return U8(wasm_i8x16_popcnt(v128_t(x))); }

inline I32 high_multiply(I32 a, I32 b) {
  const auto rounded = [](v128_t wide) { return wasm_i64x2_shl(wasm_i64x2_add(wide, wasm_i64x2_splat(1 << 30)), 1); };
  const v128_t low = rounded(wasm_i64x2_extmul_low_i32x4(v128_t(a), v128_t(b)));
  const v128_t high = rounded(wasm_i64x2_extmul_high_i32x4(v128_t(a), v128_t(b)));
  return I32(wasm_i32x4_shuffle(low, high, 1, 3, 5, 7));
}

// Each lane adds the products of two neighbouring words.
struct WordProducts {
  static constexpr int kGroup = 2, kSteps = 1;

  template <int N>
  static v128_t data(Count<N>, const int16_t* x) {
    return N == 1 ? wasm_v128_load16_splat(x) : wasm_v128_load32_splat(x);
  }
  static v128_t weights(const int16_t* w) { return wasm_v128_load(w); }
  template <int Offset>
  static v128_t widened(const int8_t* w) {
    return wasm_i16x8_add(wasm_i16x8_load8x8(w), wasm_i16x8_splat(Offset));
  }

  template <int Step>
  static I32 add(I32 sum, v128_t data, v128_t weights) {
    return I32(U32(sum) + U32(wasm_i32x4_dot_i16x8(data, weights)));
  }
};

}  // namespace ck
}  // namespace
