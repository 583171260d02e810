// The kernel of integer convolutions and matrix products. Sums are exact: nothing saturates on the way.
//
// Products is the target's way to multiply. Each 32-bit lane takes kGroup neighbouring taps of one channel at once, so
// no sums are added across lanes. One load of data serves kSteps such groups. The last tap's data must be dense.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// For weights that are stored as bytes, less an offset.
template <class Products, int Offset>
struct Widening : Products {
  static auto weights(const int8_t* w) { return Products::template widened<Offset>(w); }
};

template <class Products, int Steps, int WeightStride, int Step = 0, int Rows, int Channels, class Data, class W>
void add_steps(Tile<Rows, Channels, I32>& tile, Data data, const W* w) {
  constexpr int kVectors = Tile<Rows, Channels, I32>::kVectors;
  decltype(Products::weights(w)) weights[kVectors];
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    const auto row = data(r);
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      if (r == 0) weights[v] = Products::weights(w + v * kLanes * Products::kGroup);
      tile.values[r][v] = Products::template add<Step>(tile.values[r][v], row, weights[v]);
    }
  }
  if constexpr (Step + 1 < Steps) {
    add_steps<Products, Steps, WeightStride, Step + 1>(tile, data, w + Products::kGroup * WeightStride);
  }
}

template <class Products, int RowStride, class... Taps, int Rows, int Channels, class X, class W,
          class Bias = decltype(nullptr)>
Tile<Rows, Channels, I32> integer_dot(Count<Rows>, Count<Channels>, const X* data, const W* weights,
                                      Bias bias = nullptr) {
  Tile<Rows, Channels, I32> tile(bias);
  over_taps<Taps...>(data, weights, [&](auto tap, const X* x, const W* w) {
    using Last = decltype(tap);
    constexpr int kGroup = Products::kGroup, kLoad = kGroup * Products::kSteps, kRest = Last::kExtent % kLoad;
    const auto add_taps = [&](int k, auto count) {
      constexpr int kSteps = (decltype(count)::kValue + kGroup - 1) / kGroup;
      const auto row = [&](int r) { return Products::data(count, x + r * RowStride + k); };
      add_steps<Products, kSteps, Last::kWeights>(tile, row, w + k * Last::kWeights);
    };
    if constexpr (Products::kSteps == 1) {  // two loads a trip, by hand: GCC spills where it unrolls for itself
      constexpr int kPairs = Last::kExtent / (2 * kLoad) * 2 * kLoad;
#pragma GCC unroll 1
      for (int k = 0; k < kPairs; k += 2 * kLoad) add_taps(k, Count<kLoad>{}), add_taps(k + kLoad, Count<kLoad>{});
      if constexpr (kPairs < Last::kExtent - kRest) add_taps(kPairs, Count<kLoad>{});
    } else if constexpr (Last::kExtent >= kLoad) {
#pragma GCC unroll 1
      for (int k = 0; k < Last::kExtent - kRest; k += kLoad) add_taps(k, Count<kLoad>{});
    }
    if constexpr (kRest > 0) add_taps(Last::kExtent - kRest, Count<kRest>{});
  });
  return tile;
}

}  // namespace ck
}  // namespace
