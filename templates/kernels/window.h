// The kernels that keep channels apart: depthwise convolution and pooling. Their tiles are one vector wide.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// Goes along one row of the window for all the rows of a tile. It calls load(offset) for each column, and then
// use(row, tap) for each window that holds it, so an element which neighbouring windows share is loaded once.
template <class Last, int RowStride, int Rows, class Load, class Use>
void slide(Load load, Use use) {
  constexpr bool kOverlaps = Last::kData > 0 && RowStride > 0 && RowStride < Last::kExtent * Last::kData;
  constexpr int kStep = kOverlaps && RowStride % Last::kData == 0 ? RowStride / Last::kData : Last::kExtent;
#pragma GCC unroll 128
  for (int column = 0; column < (Rows - 1) * kStep + Last::kExtent; ++column) {
    const int last = column / kStep < Rows ? column / kStep : Rows - 1;
    load(last * RowStride + (column - last * kStep) * Last::kData);
#pragma GCC unroll 8
    for (int back = 0; back * kStep < Last::kExtent; ++back) {
      const int row = last - back, tap = column - row * kStep;
      if (row >= 0 && tap < Last::kExtent) use(row, tap);
    }
  }
}

// Sets each row's value to combine(tap, data, value) for every tap of one row of the window.
template <class Last, int RowStride, int Rows, int Channels, class V, class X, class Combine>
void slide(Tile<Rows, Channels, V>& tile, const X* x, Combine combine) {
  static_assert(Channels <= kLanes);
  VectorOf<X> data;
  slide<Last, RowStride, Rows>(
      [&](int at) { data = load(Count<Channels>{}, x + at); },
      [&](int row, int tap) { tile.values[row][0] = combine(tap, data, tile.values[row][0]); });
}

// A target with too few registers overloads this to keep the sums in their order. Elsewhere reordering them helps.
template <class = void>
F32 window_sum(F32 sum) {
  return sum;
}

// The data and the weights may be integers, whose sums are exact up to 2^24.
template <WeightLayout Layout, int RowStride, class... Taps, int Rows, int Channels, class X, class W,
          class Bias = decltype(nullptr)>
Tile<Rows, Channels> depthwise(Count<Rows>, Count<Channels>, const X* data, const W* weights, Bias bias = nullptr) {
  Tile<Rows, Channels> tile(bias);
  over_taps<Taps...>(data, weights, [&](auto tap, const X* x, const W* w) {
    using Last = decltype(tap);
    F32 row[Last::kExtent];
#pragma GCC unroll 8
    for (int k = 0; k < Last::kExtent; ++k)
      row[k] = to_float(load_weights<Layout, Channels>(w + k * Last::kWeights, 0));
    slide<Last, RowStride>(
        tile, x, [&](int k, auto value, F32 sum) { return window_sum(multiply_add(to_float(value), row[k], sum)); });
  });
  return tile;
}

// As `over_taps`, but a window of three rows is unrolled.
template <class First, class... Rest, class X, class W, class Body>
void over_few_taps(const X* x, const W* w, Body body) {
  if constexpr (sizeof...(Rest) == 1 && First::kExtent <= 3) {
#pragma GCC unroll 3
    for (int i = 0; i < First::kExtent; ++i) over_taps<Rest...>(x + i * First::kData, w + i * First::kWeights, body);
  } else {
    over_taps<First, Rest...>(x, w, body);
  }
}

// For a target whose SIMD header has none for integers.
template <class = void>
I32 add_product(I32 sum, I32 a, I32 b) {
  return add(sum, multiply(a, b));
}

// As `depthwise`, with sums of 32 bits.
template <int RowStride, class... Taps, int Rows, int Channels, class X, class W, class Bias = decltype(nullptr)>
Tile<Rows, Channels, I32> widening_depthwise(Count<Rows>, Count<Channels>, const X* data, const W* weights,
                                             Bias bias = nullptr) {
  Tile<Rows, Channels, I32> tile(bias);
  over_few_taps<Taps...>(data, weights, [&](auto tap, const X* x, const W* w) {
    using Last = decltype(tap);
    VectorOf<W> row[Last::kExtent];
#pragma GCC unroll 8
    for (int k = 0; k < Last::kExtent; ++k) row[k] = load_weights<Packed, Channels>(w + k * Last::kWeights, 0);
    slide<Last, RowStride>(tile, x, [&](int k, auto value, auto sum) { return add_product(sum, value, row[k]); });
  });
  return tile;
}

template <class T>
constexpr T lowest() {
  if constexpr (kIsFloat<T>) {
    return -__builtin_inff();
  } else {
    return kLowest<T>;
  }
}

template <class Op, int RowStride, class... Taps, int Rows, int Channels, class X, class V = VectorOf<X>>
Tile<Rows, Channels, V> pool(Count<Rows>, Count<Channels>, const X* data) {
  Tile<Rows, Channels, V> tile(kSame<Op, Max> ? splat(lowest<X>()) : V{});
  over_taps<Taps...>(data, data, [&](auto tap, const X* x, const X*) {
    slide<decltype(tap), RowStride>(tile, x, [](int, V value, V total) { return Op::apply(total, value); });
  });
  return tile;
}

}  // namespace ck
}  // namespace
