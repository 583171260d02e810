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

// Adds one group of taps from each row's load of data. A target that multiplies by lane keeps those loads in registers,
// and needs only two vectors of weights at a time. The others keep the weights, and need only one row at a time.
template <class Products, int Steps, int WeightStride, int Step = 0, int Rows, int Channels, class Data, class W>
void add_steps(Tile<Rows, Channels, I32>& tile, Data data, const W* w) {
  constexpr int kVectors = Tile<Rows, Channels, I32>::kVectors, kAtOnce = Products::kSteps > 1 ? 2 : kVectors;
#pragma GCC unroll 8
  for (int first = 0; first < kVectors; first += kAtOnce) {
    decltype(Products::weights(w)) weights[kAtOnce];
    const auto load = [&](int n) { weights[n] = Products::weights(w + (first + n) * kLanes * Products::kGroup); };
    if constexpr (Products::kSteps > 1) {
      load(0);
      if (first + 1 < kVectors) load(1), load_together(weights);
    }
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const auto row = data(r);
#pragma GCC unroll 16
      for (int n = 0; n < kAtOnce; ++n) {
        if (Products::kSteps == 1 && r == 0) load(n);
        if (first + n == kVectors) break;
        I32& sum = tile.values[r][first + n];
        sum = Products::template add<Step>(sum, row, weights[n]);
      }
    }
  }
  if constexpr (Step + 1 < Steps) {
    add_steps<Products, Steps, WeightStride, Step + 1>(tile, data, w + Products::kGroup * WeightStride);
  }
}

// Each weight stands for itself plus Offset, whose share of a row's sums is that many times the sum of its data.
template <class Products, int Offset, int RowStride, class... Taps, int Rows, int Channels, class X, class W,
          class Bias = decltype(nullptr)>
Tile<Rows, Channels, I32> integer_dot(Count<Rows>, Count<Channels>, const X* data, const W* weights,
                                      Bias bias = nullptr) {
  // A few sums would each wait for their last product, so a twin takes every second group.
  constexpr bool kIsSmall = Products::kSteps == 1 && Rows * Tile<Rows, Channels, I32>::kVectors <= 4;
  Tile<Rows, Channels, I32> tile(bias), twin(nullptr);
  [[maybe_unused]] I32 shares[Rows] = {};
  over_taps<Taps...>(data, weights, [&](auto tap, const X* x, const W* w) {
    using Last = decltype(tap);
    constexpr int kGroup = Products::kGroup, kLoad = kGroup * Products::kSteps, kRest = Last::kExtent % kLoad;
    const auto add_taps = [&](int k, auto count, Tile<Rows, Channels, I32>& tile) {
      constexpr int kSteps = (decltype(count)::kValue + kGroup - 1) / kGroup;
      const auto row = [&](int r) {
        const auto loaded = Products::data(count, x + r * RowStride + k);
        if constexpr (Offset != 0) shares[r] = Products::add_each(shares[r], loaded, U8{} + uint8_t(Offset));
        return loaded;
      };
      if constexpr (Products::kSteps == 1) {
        add_steps<Products, 1, Last::kWeights>(tile, row, w + k * Last::kWeights);
      } else {
        decltype(row(0)) rows[Rows];
#pragma GCC unroll 16
        for (int r = 0; r < Rows; ++r) rows[r] = row(r);
        add_steps<Products, kSteps, Last::kWeights>(tile, [&](int r) { return rows[r]; }, w + k * Last::kWeights);
      }
    };
    if constexpr (Products::kSteps == 1) {  // two loads a trip, by hand: GCC spills where it unrolls for itself
      constexpr int kPairs = Last::kExtent / (2 * kLoad) * 2 * kLoad;
#pragma GCC unroll 1
      for (int k = 0; k < kPairs; k += 2 * kLoad) {
        add_taps(k, Count<kLoad>{}, tile), add_taps(k + kLoad, Count<kLoad>{}, kIsSmall ? twin : tile);
      }
      if constexpr (kPairs < Last::kExtent - kRest) add_taps(kPairs, Count<kLoad>{}, tile);
    } else if constexpr (Last::kExtent >= kLoad) {
#pragma GCC unroll 1
      for (int k = 0; k < Last::kExtent - kRest; k += kLoad) add_taps(k, Count<kLoad>{}, tile);
    }
    if constexpr (kRest > 0) add_taps(Last::kExtent - kRest, Count<kRest>{}, tile);
  });
  if constexpr (kIsSmall) {
    tile = tile.map(0, 0, [&](Index r, Index c, auto, I32 sums) { return add(sums, twin.values[r][c / kLanes]); });
  }
  if constexpr (Offset != 0) {
    return tile.map(0, 0, [&](Index r, Index, auto, I32 sums) { return add(sums, Products::total(shares[r])); });
  }
  return tile;
}

}  // namespace ck
}  // namespace
