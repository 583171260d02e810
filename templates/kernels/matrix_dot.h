// The kernel of integer products for Arm's smmla, which multiplies two rows by two channels, eight taps deep.
//
// A vector of sums is such a square until the end. Offset and the last tap are as in integer_dot.h.
#pragma once

#include "tile.h"

namespace {
namespace ck {

template <int Offset, int RowStride, class... Taps, int Rows, int Channels, class Bias = decltype(nullptr)>
Tile<Rows, Channels, I32> matrix_dot(Count<Rows>, Count<Channels>, const int8_t* data, const int8_t* weights,
                                     Bias bias = nullptr) {
  constexpr int kVectors = Tile<Rows, Channels, I32>::kVectors, kPairs = (Rows + 1) / 2, kSquares = (Channels + 1) / 2;
  Tile<Rows, Channels, I32> tile(bias);
  I32 squares[kPairs][2 * kVectors], shares[kPairs] = {};
#pragma GCC unroll 32
  for (int i = 0; i < kPairs * 2 * kVectors; ++i) {
    const I32 start = tile.values[0][i / kPairs / 2];
    squares[i % kPairs][i / kPairs] = halves(start, start, i / kPairs % 2);
  }
  over_taps<Taps...>(data, weights, [&](auto tap, const int8_t* x, const int8_t* w) {
    using Last = decltype(tap);
    const auto add_taps = [&](int k, auto count) {
      constexpr int kHalves = (decltype(count)::kValue + 7) / 8;
      I32 rows[kHalves][kPairs];
#pragma GCC unroll 8
      for (int p = 0; p < kPairs; ++p) {
        const I32 a = I32(ByteProducts::data(count, x + 2 * p * RowStride + k));
        const I32 b = 2 * p + 1 < Rows ? I32(ByteProducts::data(count, x + (2 * p + 1) * RowStride + k)) : a;
#pragma GCC unroll 2
        for (int half = 0; half < kHalves; ++half) {
          rows[half][p] = halves(a, b, half);
          if constexpr (Offset != 0) shares[p] = add_square(shares[p], rows[half][p], U8{} + uint8_t(Offset));
        }
      }
#pragma GCC unroll 32
      for (int i = 0; i < kHalves * kVectors; ++i) {
        const int half = i / kVectors, v = i % kVectors;
        const int8_t* own = w + (k + 8 * half) * Last::kWeights + v * 2 * sizeof(U8);
        U8 pair[] = {ByteProducts::weights(own), ByteProducts::weights(own + sizeof(U8))};
        load_together(pair);
#pragma GCC unroll 16
        for (int n = 0; n < 2 * kPairs; ++n) {
          I32& sums = squares[n % kPairs][2 * v + n / kPairs];
          if (2 * v + n / kPairs < kSquares) sums = add_square(sums, rows[half][n % kPairs], pair[n / kPairs]);
        }
      }
    };
    constexpr int kRest = Last::kExtent % 16;
    if constexpr (Last::kExtent >= 16) {
#pragma GCC unroll 1
      for (int k = 0; k < Last::kExtent - kRest; k += 16) add_taps(k, Count<16>{});
    }
    if constexpr (kRest > 0) add_taps(Last::kExtent - kRest, Count<kRest>{});
  });
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    tile.values[r][v] = halves(squares[r / 2][2 * v], squares[r / 2][2 * v + 1], r % 2);
    if constexpr (Offset != 0) tile.values[r][v] = add(tile.values[r][v], halves(shares[r / 2], shares[r / 2], r % 2));
  }
  return tile;
}

}  // namespace ck
}  // namespace
