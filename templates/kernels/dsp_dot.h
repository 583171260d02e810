// The products of byte_sums.h with SMLAD, which adds two products of 16-bit halves to a sum.
//
// Channels go in pairs. A word of weights has two taps, each with the first channel's byte below the second's. Two such
// words serve a word of data: one for its even bytes, and one for its odd ones.
//
// Where the sums are small enough, the weights are stacked: each half of the word is 256 times the second weight plus
// the first, as a number. It is multiplied as it is, and only the first weight is unpacked. The second channel's sum is
// then what is left without the first's, over 256.
#pragma once

#include "byte_sums.h"

namespace {
namespace ck {

// Bytes Which and Which + 2 of a word, plus Offset, as two halves.
template <int Which, int Offset = 0>
uint32_t halves(uint32_t word) {
  if constexpr (Offset == 0) {
    asm volatile("sxtb16 %0, %1, ror %2" : "=r"(word) : "r"(word), "i"(8 * Which));
  } else {
    asm volatile("sxtab16 %0, %1, %2, ror %3"
                 : "=r"(word)
                 : "r"(uint16_t(Offset) * 0x10001u), "r"(word), "i"(8 * Which));
  }
  return word;
}

inline void add_two_products(uint32_t& sum, uint32_t a, uint32_t b, bool is_first) {
  if (is_first) asm volatile("smuad %0, %1, %2" : "=r"(sum) : "r"(a), "r"(b));
  if (!is_first) asm volatile("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b));
}

// Each weight stands for itself plus Offset.
template <int Width, int Offset, bool IsStacked>
struct Smlad {
  template <int Rows, int RowStride>
  struct Block {
    static constexpr int kGroup = 4, kWidth = Width, kUnrolled = 16;

    uint32_t sums[Rows][Width];

    void add(const int8_t*& x, const int8_t*& w, bool is_first) {
      uint32_t words[Rows], data[Rows];
#pragma GCC unroll 2
      for (int r = 0; r < Rows; ++r) words[r] = load_bytes<uint32_t, 4>(x + r * RowStride);
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
#pragma GCC unroll 2
        for (int r = 0; r < Rows; ++r) data[r] = odd ? halves<1>(words[r]) : halves<0>(words[r]);
#pragma GCC unroll 2
        for (int c = 0; c < Width; c += 2) {
          const uint32_t both = reinterpret_cast<const uint32_t*>(w)[c + odd];
          const uint32_t second = IsStacked ? both : halves<1, Offset>(both);
#pragma GCC unroll 2
          for (int r = 0; r < Rows; ++r) add_two_products(sums[r][c + 1], data[r], second, is_first && !odd);
          const uint32_t first = halves<0, Offset>(both);
#pragma GCC unroll 2
          for (int r = 0; r < Rows; ++r) add_two_products(sums[r][c], data[r], first, is_first && !odd);
        }
      }
      x += kGroup, w += kGroup * Width;
    }

    template <int Pitch>
    void store(int32_t* to) const {
#pragma GCC unroll 4
      for (int i = 0; i < Rows * Width; ++i) {
        const int r = i / Width, c = i % Width;
        to[r * Pitch + c] = IsStacked && c % 2 ? int32_t(sums[r][c] - sums[r][c & ~1]) >> 8 : int32_t(sums[r][c]);
      }
    }
  };
};

}  // namespace ck
}  // namespace
