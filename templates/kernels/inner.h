// The kernel of layers with too few outputs to fill a vector. Its vectors run along the sum, with one for each pixel,
// and the result has a pixel in each lane. The last tap is dense in the data and in the weights.
#pragma once

#include "tile.h"

namespace {
namespace ck {

template <class = void>
F32 sum_each(const F32 (&vectors)[kLanes]) {
  F32 totals{};
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i) totals[i] = fold_vector<Add, kLanes>(0.0f, vectors[i]);
  return totals;
}

template <int PixelStride, class... Taps, int Pixels>
Tile<1, Pixels> inner(Count<1>, Count<Pixels>, const float* data, const float* weights) {
  F32 sums[kLanes] = {};
  over_taps<Taps...>(data, weights, [&](auto tap, const float* x, const float* w) {
    tiles<decltype(tap)::kExtent, kLanes>([&](Index k, auto lanes) {
      const F32 factors = load(lanes, w + k);
#pragma GCC unroll 16
      for (int i = 0; i < Pixels; ++i) sums[i] = multiply_add(load(lanes, x + i * PixelStride + k), factors, sums[i]);
    });
  });
  return Tile<1, Pixels>(sum_each(sums));
}

}  // namespace ck
}  // namespace
