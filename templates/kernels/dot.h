// The kernel of convolutions and matrix products: each data element meets a row of weights, one per channel.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// Adds one row of weights to every row of the tile, through accumulate(row, weights, sum).
template <WeightLayout Layout, int Rows, int Channels, class Accumulate>
void add_products(Tile<Rows, Channels>& tile, const float* w, Accumulate accumulate) {
  constexpr int kVectors = Tile<Rows, Channels>::kVectors;
  F32 weights[kVectors];
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) weights[v] = load_weights<Layout, Channels>(w, v);
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) tile.values[r][v] = accumulate(r, weights[v], tile.values[r][v]);
  }
}

template <WeightLayout Layout, int WeightStride, int Lane = 0, int Rows, int Channels>
void add_lane_products(Tile<Rows, Channels>& tile, const F32 (&data)[Rows], const float* w) {
  add_products<Layout>(tile, w + Lane * WeightStride,
                       [&](int r, F32 weights, F32 sum) { return multiply_add_lane<Lane>(data[r], weights, sum); });
  if constexpr (Lane + 1 < kLanes) add_lane_products<Layout, WeightStride, Lane + 1>(tile, data, w);
}

// Adds the products along the first Length elements of the last tap.
template <WeightLayout Layout, int RowStride, class Last, int Length, int Rows, int Channels>
void add_run(Tile<Rows, Channels>& tile, const float* x, const float* w) {
  // Where a multiply can pick a lane, one load serves a vector of taps.
  constexpr int kByLane = kMultipliesByLane && Last::kData == 1 ? Length / kLanes * kLanes : 0;
  if constexpr (kByLane > 0) {
#pragma GCC unroll 1
    for (int k = 0; k < kByLane; k += kLanes) {
      F32 rows[Rows];
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) rows[r] = load(Count<kLanes>{}, x + r * RowStride + k);
      add_lane_products<Layout, Last::kWeights>(tile, rows, w + k * Last::kWeights);
    }
  }
#pragma GCC unroll 4
  for (int k = kByLane; k < Length; ++k) {
    add_products<Layout>(tile, w + k * Last::kWeights, [&](int r, F32 row, F32 sum) {
      return multiply_add(splat(x[r * RowStride + k * Last::kData]), row, sum);
    });
  }
}

template <WeightLayout Layout, int RowStride, class... Taps, int Rows, int Channels, class Bias = decltype(nullptr)>
Tile<Rows, Channels> dot(Count<Rows>, Count<Channels>, const float* data, const float* weights, Bias bias = nullptr) {
  using Sums = Tile<Rows, Channels>;
  Sums tile(bias);
  over_taps<Taps...>(data, weights, [&](auto tap, const float* x, const float* w) {
    using Last = decltype(tap);
    if constexpr ((Taps::kExtent * ...) <= 2048 || Last::kExtent < 64) {
      add_run<Layout, RowStride, Last, Last::kExtent>(tile, x, w);
    } else {  // a long sum goes in blocks, so that rounding errors do not pile up
      tiles<Last::kExtent, 512>([&](Index k, auto length) {
        Sums block(nullptr);
        add_run<Layout, RowStride, Last, decltype(length)::kValue>(block, x + k * Last::kData, w + k * Last::kWeights);
#pragma GCC unroll 64
        for (int i = 0; i < Rows * Sums::kVectors; ++i) {
          F32& sum = tile.values[i / Sums::kVectors][i % Sums::kVectors];
          sum = add(sum, block.values[i / Sums::kVectors][i % Sums::kVectors]);
        }
      });
    }
  });
  return tile;
}

}  // namespace ck
}  // namespace
