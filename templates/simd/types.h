// The vector types. A target's header defines CROSSKERN_LANES and includes this one, then overloads whichever
// functions of kernels/scalar.h, vector.h and access.h its processor does better.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Nothing here has linkage, so that models built for different processors can share a program.
namespace {
namespace ck {

constexpr int kLanes = CROSSKERN_LANES;

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
// Also holds narrower integers, widened, and bools, as 0 or -1.
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));

using Index = ptrdiff_t;

// A number that is known when compiling: the length of a tile, or how many lanes are in use.
template <int N>
struct Count {};

}  // namespace ck
}  // namespace
