// Any processor: the compiler maps the vectors onto what it has, or onto scalars.
#pragma once

#define CROSSKERN_LANES 4
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = false;

inline F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

}  // namespace ck
}  // namespace
