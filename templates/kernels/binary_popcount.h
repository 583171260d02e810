// Binary convolution by counting bits: 3 - a is a with both bits flipped, so the sign bits flip each bit plane.
#pragma once

#include "binary.h"

namespace {
namespace ck {

template <class = void>
U8 count_bits(U8 x) {
  x -= x >> 1 & 0x55;
  x = (x & 0x33) + (x >> 2 & 0x33);
  return (x + (x >> 4)) & 0x0f;
}

struct Popcount {
  static constexpr int kMostPerStep = 8 * 3;

  struct Planes {
    U8 low, high;
  };

  static Planes data(const uint16_t* word) {
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(word);
    if constexpr (kLanes == 1) return {U8(U32{} + bytes[0] * 0x01010101u), U8(U32{} + bytes[1] * 0x01010101u)};
    return {bytes[0] - U8{}, bytes[1] - U8{}};
  }

  static U8 step(Planes planes, U8 signs) {
    const U8 high = count_bits(planes.high ^ signs);
    return U8(U32(count_bits(planes.low ^ signs)) + 2 * U32(high));  // no byte carries
  }
};

}  // namespace ck
}  // namespace
