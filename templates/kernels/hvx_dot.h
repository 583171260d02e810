// The kernel of 8-bit convolutions and matrix products on HVX. One vrmpy multiplies four taps of 32 channels by four
// bytes of data from a scalar register.
//
// In that form the instruction takes only unsigned bytes in its vector. So the weights are stored plus Offset, and
// one more accumulator per row, whose weights are all Offset, sums what that adds.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// The first N of four bytes, from an address that is a multiple of Alignment; the others may be anything. The scalar
// core faults on an unaligned word, so this reads the aligned ones that hold them.
template <int Alignment, int N>
uint32_t load_group(const void* p) {
  if constexpr (Alignment % 4 == 0) {
    return *static_cast<const uint32_t*>(p);
  } else {
    const auto word_around = [](uintptr_t byte) { return *reinterpret_cast<const uint32_t*>(byte / 4 * 4); };
    const uintptr_t first = reinterpret_cast<uintptr_t>(p);
    return uint32_t((uint64_t{word_around(first + N - 1)} << 32 | word_around(first)) >> first % 4 * 8);
  }
}

template <class X>
I32 add_byte_products(I32 sums, Vector weights, uint32_t data) {
  return I32(kIsSigned<X> ? Q6_Vw_vrmpyacc_VwVubRb(Vector(sums), weights, data)
                          : Q6_Vuw_vrmpyacc_VuwVubRub(Vector(sums), weights, data));
}

// Every group of four taps starts at a multiple of Alignment. The last tap's data must be dense.
template <int Offset, int Alignment, int RowStride, class... Taps, int Rows, int Channels, class X,
          class Bias = decltype(nullptr)>
Tile<Rows, Channels, I32> byte_dot(Count<Rows>, Count<Channels>, const X* data, const uint8_t* weights,
                                   Bias bias = nullptr) {
  using Sums = Tile<Rows, Channels, I32>;
  Sums tile(bias);
  I32 excess[Rows] = {};
  over_taps<Taps...>(data, weights, [&](auto tap, const X* x, const uint8_t* w) {
    using Last = decltype(tap);
    const auto add_group = [&](int k, auto taps) {
      constexpr int kTaps = decltype(taps)::kValue;
      // Zeros fill the weights of a short group, and so they do here.
      const Vector offsets = Q6_V_vsplat_R(Offset * (0x01010101u >> 8 * (4 - kTaps)));
      Vector columns[Sums::kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < Sums::kVectors; ++v) columns[v] = load_aligned(w + k * Last::kWeights + v * kVectorBytes);
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) {
        const uint32_t group = load_group<Alignment, kTaps>(x + r * RowStride + k);
#pragma GCC unroll 16
        for (int v = 0; v < Sums::kVectors; ++v) {
          tile.values[r][v] = add_byte_products<X>(tile.values[r][v], columns[v], group);
        }
        if constexpr (Offset > 0) excess[r] = add_byte_products<X>(excess[r], offsets, group);
      }
    };
    constexpr int kRest = Last::kExtent % 4;
#pragma GCC unroll 1
    for (int k = 0; k < Last::kExtent - kRest; k += 4) add_group(k, Count<4>{});
    if constexpr (kRest > 0) add_group(Last::kExtent - kRest, Count<kRest>{});
  });
#pragma GCC unroll 64
  for (int i = 0; i < Rows * Sums::kVectors; ++i) {
    I32& sums = tile.values[i / Sums::kVectors][i % Sums::kVectors];
    sums = subtract(sums, excess[i / Sums::kVectors]);
  }
  return tile;
}

}  // namespace ck
}  // namespace
