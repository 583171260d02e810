// A core without vectors. A vector of one lane is an ordinary register, so the same kernels tile the register file.
#pragma once

#define CROSSKERN_LANES 1
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = false;

template <class T>
I32 load_narrow(Count<1>, const T* p) {
  return I32{*p};
}

template <class T>
void store_narrow(Count<1>, T* p, I32 v) {
  *p = T(v[0]);
}

}  // namespace ck
}  // namespace
