// A Cortex-M with the DSP extension: the M4, M7 and M33. Its products are in kernels/dsp_dot.h.
#pragma once

#ifndef __ARM_FEATURE_DSP
#error "This code needs the DSP instructions of a Cortex-M4. Give the compiler -mcpu=, or generate for cortex-m0."
#endif

#include "scalar.h"

namespace {
namespace ck {

// The magnitude of x is below 2^29, so twice it fits. SMMLAR rounds the first product, and adds the second rounding.
inline I32 shifted_product(int32_t x, int32_t multiplier, int32_t shift, int32_t nudge) {
  int32_t sum;
  asm("smmlar %0, %1, %2, %3" : "=r"(sum) : "r"(2 * uint32_t(x)), "r"(multiplier), "r"((1 << (~shift & 31)) + nudge));
  return I32{sum >> (-shift & 31)};
}

inline I32 rescale_up(I32 x, I32 multiplier, I32 shift) { return shifted_product(x[0], multiplier[0], shift[0], 0); }

inline I32 rescale_away(I32 x, I32 multiplier, I32 shift) {
  return shifted_product(x[0], multiplier[0], shift[0], x[0] >> 31);
}

}  // namespace ck
}  // namespace
