// The kernel of a matrix product whose sum has an open length, such as that of attention's weights and values.
#pragma once

#include "dot.h"
#include "open.h"

namespace {
namespace ck {

template <int RowStride, class Tap, int Rows, int Channels>
Tile<Rows, Channels> open_dot(Count<Rows>, Count<Channels>, const float* data, const float* weights, Index depth) {
  using Sums = Tile<Rows, Channels>;
  constexpr Index kBlock = Tap::kExtent <= 2048 ? 2048 : 512;  // as in dot.h
  const auto block = [&](Index first) {
    Sums sums(nullptr);
    const float *x = data + first * Tap::kData, *w = weights + first * Tap::kWeights;
#pragma GCC unroll 2
    for (Index k = least(kBlock, depth - first); k > 0; --k, x += Tap::kData, w += Tap::kWeights) {
      add_products<Exact>(sums, w,
                          [&](int r, F32 row, F32 sum) { return add_product(sum, splat(x[r * RowStride]), row); });
    }
    return sums;
  };
  if constexpr (Tap::kExtent <= kBlock) {
    return block(0);
  } else {
    Sums tile(nullptr);
    for (Index first = 0; first < depth; first += kBlock) {
      const Sums more = block(first);
#pragma GCC unroll 64
      for (int i = 0; i < Rows * Sums::kVectors; ++i) {
        F32& sum = tile.values[i / Sums::kVectors][i % Sums::kVectors];
        sum = add(sum, more.values[i / Sums::kVectors][i % Sums::kVectors]);
      }
    }
    return tile;
  }
}

}  // namespace ck
}  // namespace
