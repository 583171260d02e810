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

template <class Method, int RowStride, class... Taps, int Rows, int Channels>
Totals<Rows, Channels> binary(Count<Rows>, Count<Channels>, const uint16_t* data, const uint8_t* weights) {
  constexpr int kVectors = Totals<Rows, Channels>::kVectors;
  Totals<Rows, Channels> totals;
  over_taps<Taps...>(data, weights, [&](auto tap, const uint16_t* x, const uint8_t* w) {
    using Last = decltype(tap);
    // Runs of equal length, each too short to overflow a byte.
    constexpr int kLongest = 255 / Method::kMostPerStep, kRuns = (Last::kExtent + kLongest - 1) / kLongest;
    tiles<Last::kExtent, (Last::kExtent + kRuns - 1) / kRuns>([&](Index first, auto steps) {
      U8 bytes[Rows][kVectors] = {};
#pragma GCC unroll 2
      for (Index k = first; k < first + decltype(steps)::kValue; ++k) {
        U8 signs[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v)
          __builtin_memcpy(&signs[v], w + k * Last::kWeights + v * kByteLanes, sizeof(U8));
#pragma GCC unroll 16
        for (int r = 0; r < Rows; ++r) {
          const auto codes = Method::data(x + r * RowStride + k * Last::kData);
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) bytes[r][v] = accumulate(bytes[r][v], Method::step(codes, signs[v]));
        }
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
