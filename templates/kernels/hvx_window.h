// Depthwise convolution and pooling of bytes on HVX, 128 at a time.
//
// Where a pixel has few channels, one load takes in Share rows of the tile, as they lie in memory, and the weights
// repeat to match. The rows are taken apart only once they are summed. Every load is a whole vector: the data is in
// the arena, which has room for that at its end.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// A running sum for each byte of a vector. The widening multiply keeps even and odd halfwords apart.
template <class X>
struct ByteSums {
  Pair halves[2];

  ByteSums() {
    // LLVM 22 can lose a pair that it knows to be zero, if it has to make it again within a loop.
    Vector zero = Q6_V_vzero();
    asm("" : "+v"(zero));
    halves[0] = halves[1] = Q6_W_vcombine_VV(zero, zero);
  }

  void add(Vector bytes, Vector low_weights, Vector high_weights) {
    const Pair data = widened<X>(bytes);
    halves[0] = Q6_Ww_vmpyacc_WwVhVh(halves[0], low(data), low_weights);
    halves[1] = Q6_Ww_vmpyacc_WwVhVh(halves[1], high(data), high_weights);
  }
  void add(Vector bytes) { add(bytes, Q6_Vh_vsplat_R(1), Q6_Vh_vsplat_R(1)); }

  // The results of 64 bytes, in order.
  Pair words(int half) const { return Q6_W_vshuff_VVR(high(halves[half]), low(halves[half]), -4); }
};

template <class X>
struct ByteMaxima {
  Vector maxima = Q6_Vb_vsplat_R(kLowest<X>);

  void add(Vector bytes) { maxima = kIsSigned<X> ? Q6_Vb_vmax_VbVb(maxima, bytes) : Q6_Vub_vmax_VubVub(maxima, bytes); }

  Pair words(int half) const { return Q6_Ww_vunpack_Vh(half ? high(widened<X>(maxima)) : low(widened<X>(maxima))); }
};

// The results of the 32 bytes from `first`, which is a constant once the loops are unrolled.
template <class Totals>
I32 results_from(const Totals& totals, int first) {
  const auto quarter = [&](int n) { return n % 2 ? high(totals.words(n / 2)) : low(totals.words(n / 2)); };
  const int n = first / kLanes, skipped = first % kLanes;
  return I32(skipped ? Q6_V_valign_VVR(quarter(n < 3 ? n + 1 : n), quarter(n), 4 * skipped) : quarter(n));
}

// Adds to the tile what add(totals, bytes, weights) makes of all the taps.
template <class Totals, int Share, int RowStride, class... Taps, int Rows, int Channels, class X, class W, class Adder>
void add_window(Tile<Rows, Channels, I32>& tile, const X* data, const W* weights, Adder add_tap) {
  constexpr int kLoads = (Rows + Share - 1) / Share, kVectors = Tile<Rows, Channels, I32>::kVectors;
  static_assert(sizeof(X) == 1 && (Share - 1) * RowStride + Channels <= kVectorBytes);
  Totals totals[kLoads];
  over_taps<Taps...>(data, weights, [&](auto tap, const X* row, const W* w) {
    using Last = decltype(tap);
#pragma GCC unroll 3
    for (int k = 0; k < Last::kExtent; ++k) {
#pragma GCC unroll 16
      for (int n = 0; n < kLoads; ++n) {
        const X* x = row + k * Last::kData + n * Share * RowStride;
        add_tap(totals[n], load_first<kVectorBytes>(x), w + k * Last::kWeights);
      }
    }
  });
#pragma GCC unroll 64
  for (int i = 0; i < Rows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    tile.values[r][v] = add(tile.values[r][v], results_from(totals[r / Share], r % Share * RowStride + v * kLanes));
  }
}

// A tap has 128 weights.
template <int Share, int RowStride, class... Taps, int Rows, int Channels, class X, class Bias = decltype(nullptr)>
Tile<Rows, Channels, I32> byte_depthwise(Count<Rows>, Count<Channels>, const X* data, const int16_t* weights,
                                         Bias bias = nullptr) {
  Tile<Rows, Channels, I32> tile(bias);
  add_window<ByteSums<X>, Share, RowStride, Taps...>(
      tile, data, weights,
      [](auto& sums, Vector bytes, const int16_t* w) { sums.add(bytes, load_aligned(w), load_aligned(w + 64)); });
  return tile;
}

template <template <class> class Totals, int Share, int RowStride, class... Taps, int Rows, int Channels, class X>
Tile<Rows, Channels, I32> byte_pool(Count<Rows>, Count<Channels>, const X* data) {
  Tile<Rows, Channels, I32> tile(nullptr);
  add_window<Totals<X>, Share, RowStride, Taps...>(tile, data, data,
                                                   [](auto& totals, Vector bytes, const X*) { totals.add(bytes); });
  return tile;
}

}  // namespace ck
}  // namespace
