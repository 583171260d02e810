// Depthwise convolution of bytes, for a target that adds four products to a lane at once.
//
// The last three taps are special. Four neighbours along the last are interleaved, so that each lane has its own
// channel's bytes, and every window that overlaps them along the first uses that. The one between them moves only in
// the weights: one that is too large for a byte is the sum of two.
#pragma once

#include "window.h"

namespace {
namespace ck {

template <int RowStride, class Across, class Parts, class Down, int First = 0, int Rows, int Channels, class X>
void add_interleaved(Tile<Rows, Channels, I32>& tile, const X* x, const int8_t* w) {
  constexpr int kVectors = Tile<Rows, Channels, I32>::kVectors, kFactors = Parts::kExtent * kVectors;
  constexpr int kTaps = Down::kExtent - First < 4 ? Down::kExtent - First : 4;
  U8 weights[Across::kExtent][kFactors], data[kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < Across::kExtent * kFactors; ++i) {
    const int tap = i / kFactors, n = i % kFactors;
    const int at = tap * Across::kWeights + n / kVectors * Parts::kWeights + First * Down::kWeights;
    weights[tap][n] = U8(ByteProducts::weights(w + at + n % kVectors * sizeof(U8)));
  }
  const auto load = [&](int at) {
    ByteProducts::interleave<kTaps, Down::kData>(data, Count<Channels>{}, x + at + First * Down::kData);
  };
  slide<Across, RowStride, Rows>(load, [&](int row, int tap) {
#pragma GCC unroll 4
    for (int n = 0; n < kFactors; ++n) {
      I32& sum = tile.values[row][n % kVectors];
      sum = ByteProducts::add_each(sum, data[n % kVectors], weights[tap][n]);
    }
  });
  if constexpr (First + 4 < Down::kExtent) add_interleaved<RowStride, Across, Parts, Down, First + 4>(tile, x, w);
}

template <int RowStride, class First, class... Rest, class Sums, class X>
void add_window(Sums& tile, const X* x, const int8_t* w) {
  if constexpr (sizeof...(Rest) == 2) {
    add_interleaved<RowStride, First, Rest...>(tile, x, w);
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < First::kExtent; ++i) {
      add_window<RowStride, Rest...>(tile, x + i * First::kData, w + i * First::kWeights);
    }
  }
}

template <int RowStride, class... Taps, int Rows, int Channels, class X, class Bias = decltype(nullptr)>
Tile<Rows, Channels, I32> integer_depthwise(Count<Rows>, Count<Channels>, const X* data, const int8_t* weights,
                                            Bias bias = nullptr) {
  Tile<Rows, Channels, I32> tile(bias);
  add_window<RowStride, Taps...>(tile, data, weights);
  return tile;
}

}  // namespace ck
}  // namespace
