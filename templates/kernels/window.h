// The kernels that keep channels apart: depthwise convolution and pooling. Their tiles are one vector wide.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// Sets each row's value to combine(tap, data, value) for every tap of one row of the window. It goes column by
// column, so that an element which neighbouring windows share is loaded once.
template <class Last, int RowStride, int Rows, int Channels, class V, class X, class Combine>
void slide(Tile<Rows, Channels, V>& tile, const X* x, Combine combine) {
  static_assert(Channels <= kLanes);
  constexpr bool kOverlaps = Last::kData > 0 && RowStride > 0 && RowStride < Last::kExtent * Last::kData;
  constexpr int kStep = kOverlaps && RowStride % Last::kData == 0 ? RowStride / Last::kData : Last::kExtent;
#pragma GCC unroll 128
  for (int column = 0; column < (Rows - 1) * kStep + Last::kExtent; ++column) {
    const int last = column / kStep < Rows ? column / kStep : Rows - 1;
    const V data = load(Count<Channels>{}, x + last * RowStride + (column - last * kStep) * Last::kData);
#pragma GCC unroll 8
    for (int back = 0; back * kStep < Last::kExtent; ++back) {
      const int row = last - back, tap = column - row * kStep;
      if (row >= 0 && tap < Last::kExtent) tile.values[row][0] = combine(tap, data, tile.values[row][0]);
    }
  }
}

template <WeightLayout Layout, int RowStride, class... Taps, int Rows, int Channels, class Bias = decltype(nullptr)>
Tile<Rows, Channels> depthwise(Count<Rows>, Count<Channels>, const float* data, const float* weights,
                               Bias bias = nullptr) {
  Tile<Rows, Channels> tile(bias);
  over_taps<Taps...>(data, weights, [&](auto tap, const float* x, const float* w) {
    using Last = decltype(tap);
    F32 row[Last::kExtent];
#pragma GCC unroll 8
    for (int k = 0; k < Last::kExtent; ++k) row[k] = load_weights<Layout, Channels>(w + k * Last::kWeights, 0);
    slide<Last, RowStride>(tile, x, [&](int k, F32 value, F32 sum) { return multiply_add(value, row[k], sum); });
  });
  return tile;
}

template <class Op, int RowStride, class... Taps, int Rows, int Channels>
Tile<Rows, Channels> pool(Count<Rows>, Count<Channels>, const float* data) {
  Tile<Rows, Channels> tile(splat(kSame<Op, Max> ? -__builtin_inff() : 0.0f));
  over_taps<Taps...>(data, data, [&](auto tap, const float* x, const float*) {
    slide<decltype(tap), RowStride>(tile, x, [](int, F32 value, F32 total) { return Op::apply(total, value); });
  });
  return tile;
}

}  // namespace ck
}  // namespace
