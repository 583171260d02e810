// RISC-V's vector extension. It uses the first 128 bits of each register, and so is right at every vector length.
#pragma once

#include <riscv_vector.h>

#define CROSSKERN_LANES 4
#include "converting.h"

namespace {
namespace ck {

inline F32 multiply_add(F32 a, F32 b, F32 c) {
#if __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#else
  return a * b + c;
#endif
}
inline F32 add_product(F32 sum, F32 a, F32 b) { return multiply_add(a, b, sum); }

// It rounds to nearest and then corrects that, since qemu 7.2 dies on the instruction that truncates.
inline I32 truncated(F32 x) {
  I32 nearest;
  const vfloat32m1_t values = __riscv_vle32_v_f32m1(reinterpret_cast<const float*>(&x), kLanes);
  __riscv_vse32_v_i32m1(reinterpret_cast<int32_t*>(&nearest), __riscv_vfcvt_x_f_v_i32m1(values, kLanes), kLanes);
  const F32 back = __builtin_convertvector(nearest, F32);
  return nearest + (x < 0 ? -I32(back < x) : I32(back > x));
}

inline I32 high_multiply(I32 a, I32 b) {
  using Wide = Narrow<int64_t, kLanes>::Vector;
  const Wide products = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  return __builtin_convertvector((products + (1 << 30)) >> 31, I32);
}

inline I32 add_product(I32 sum, I32 a, I32 b) { return I32(U32(sum) + U32(a) * U32(b)); }

}  // namespace ck
}  // namespace

#include "scalar_products.h"
