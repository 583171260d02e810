// The kernel of convolutions of 2-bit data with weights of +1 and -1, one output channel to a byte lane.
//
// A word of data holds the codes of several channels, and a byte of weights has a bit set for each of them whose
// weight is -1. A step adds the code a for a weight of +1 and 3 - a for -1; Method says how.
#pragma once

#include "tile.h"

namespace {
namespace ck {

constexpr int kByteLanes = 4 * kLanes;

// For a target whose add_widened keeps its totals in a form of its own.
template <class = void>
void put_in_order(uint16_t*) {}

template <int Rows, int Channels>
struct Totals {
  static constexpr int kVectors = (Channels + kByteLanes - 1) / kByteLanes;

  alignas(U8) uint16_t values[Rows][kVectors * kByteLanes];

  Totals() {
#pragma GCC unroll 64
    for (size_t i = 0; i < sizeof values; i += sizeof(U8))
      store_bytes<sizeof(U8)>(reinterpret_cast<char*>(values) + i, U8{});
  }

  // As Tile::each.
  template <class Epilogue>
  void each(Index row, Index channel, Epilogue epilogue) const {
    tiles<Channels, kLanes>([&](Index c, auto lanes) {
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) epilogue(row + r, channel + c, lanes, load(Count<kLanes>{}, &values[r][c]));
    });
  }
};

// Adds one word of each of Width neighbouring pixels, for every row. Rows whose windows overlap share the loads.
template <class Method, int Width, int PixelStride, int WeightStride, int Rows, int Vectors>
void add_words(U8 (&bytes)[Rows][Vectors], const uint16_t* x, const uint8_t* w) {
  U8 signs[Width][Vectors];
#pragma GCC unroll 16
  for (int pixel = 0; pixel < Rows + Width - 1; ++pixel) {
    const auto codes = Method::data(x + pixel * PixelStride);
#pragma GCC unroll 32
    for (int i = 0; i < Width * Vectors; ++i) {
      const int tap = i / Vectors, v = i % Vectors, r = pixel - tap;
      if (r == 0) __builtin_memcpy(&signs[tap][v], w + tap * WeightStride + v * kByteLanes, sizeof(U8));
      if (0 <= r && r < Rows) bytes[r][v] = accumulate(bytes[r][v], Method::step(codes, signs[tap][v]));
    }
  }
}

// If Width is above 1, the last tap spans just so many row strides.
template <class Method, int Width, int RowStride, class... Taps, int Rows, int Channels>
Totals<Rows, Channels> binary(Count<Rows>, Count<Channels>, const uint16_t* data, const uint8_t* weights) {
  constexpr int kVectors = Totals<Rows, Channels>::kVectors;
  Totals<Rows, Channels> totals;
  over_taps<Taps...>(data, weights, [&](auto tap, const uint16_t* x, const uint8_t* w) {
    using Last = decltype(tap);
    constexpr int kWords = Last::kExtent / Width;
    static_assert(Width == 1 || (Last::kData == 1 && Last::kExtent == Width * RowStride));
    // Runs of equal length, each too short to overflow a byte.
    constexpr int kLongest = 255 / (Width * Method::kMostPerStep), kRuns = (kWords + kLongest - 1) / kLongest;
    tiles<kWords, (kWords + kRuns - 1) / kRuns>([&](Index first, auto steps) {
      U8 bytes[Rows][kVectors] = {};
#pragma GCC unroll 1
      for (Index k = first; k < first + decltype(steps)::kValue; ++k) {
        add_words<Method, Width, RowStride, kWords * Last::kWeights>(bytes, x + k * Last::kData,
                                                                     w + k * Last::kWeights);
      }
#pragma GCC unroll 64
      for (int i = 0; i < Rows * kVectors; ++i) {
        add_widened(&totals.values[i / kVectors][i % kVectors * kByteLanes], bytes[i / kVectors][i % kVectors]);
      }
      asm("" : "+m"(totals.values));  // they stay in memory, and leave the registers to the bytes
    });
  });
#pragma GCC unroll 64
  for (int i = 0; i < Rows * kVectors; ++i) put_in_order(&totals.values[i / kVectors][i % kVectors * kByteLanes]);
  return totals;
}

}  // namespace ck
}  // namespace
