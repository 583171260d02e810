// What the tile kernels share. A kernel computes Rows pixels by Channels channels in registers and returns them;
// the generated step then hands each vector to its epilogue. Borders are stored around the data, so a kernel has
// no edge cases, and every stride is a constant.
#pragma once

#include "loops.h"

namespace {
namespace ck {

// An axis that a kernel sums over, with the strides of the data and the weights along it.
template <int Extent, int DataStride, int WeightStride = 0>
struct Tap {
  static constexpr int kExtent = Extent, kData = DataStride, kWeights = WeightStride;
};

// For a target that can load two vectors at once.
template <class Pair>
void load_together(Pair&) {}

// Packed weights fill their last vector. Weights that are computed at run time end with their last channel.
// Paired ones are packed with two neighbouring taps side by side.
enum WeightLayout { Packed, Exact, Paired };

template <WeightLayout Layout, int Channels, class T>
VectorOf<T> load_weights(const T* w, int vector) {
  const bool is_whole = Layout != Exact || (vector + 1) * kLanes <= Channels;
  w += vector * kLanes;
  return is_whole ? load(Count<kLanes>{}, w) : load(Count<(Channels - 1) % kLanes + 1>{}, w);
}

template <int Rows, int Channels, class V = F32>
struct Tile {
  static constexpr int kVectors = (Channels + kLanes - 1) / kLanes;
  static constexpr int kLastLanes = Channels - (kVectors - 1) * kLanes;

  V values[Rows][kVectors];

  template <int Fewer>
  using Part = Tile<Fewer, Channels, V>;

  Tile() = default;
  explicit Tile(V start) {
#pragma GCC unroll 64
    for (int i = 0; i < Rows * kVectors; ++i) values[i / kVectors][i % kVectors] = start;
  }

  // Every row starts from a value per channel, or from zero.
  explicit Tile(decltype(nullptr)) : Tile(V{}) {}
  template <class T>
  explicit Tile(const T* bias) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const V start = load_weights<Exact, Channels>(bias, v);
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) values[r][v] = start;
    }
  }

  // Calls epilogue(row, channel, Count<lanes>, vector), counting from the given first row and channel.
  template <class Epilogue>
  void each(Index row, Index channel, Epilogue epilogue) const {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors - 1; ++v) {
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) epilogue(row + r, channel + v * kLanes, Count<kLanes>{}, values[r][v]);
    }
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      epilogue(row + r, channel + (kVectors - 1) * kLanes, Count<kLastLanes>{}, values[r][kVectors - 1]);
    }
  }

  // The tile of the integers that such an epilogue returns.
  template <class Epilogue>
  Tile<Rows, Channels, I32> map(Index row, Index channel, Epilogue epilogue) const {
    Tile<Rows, Channels, I32> results(nullptr);
    each(0, 0, [&](Index r, Index c, auto lanes, V value) {
      results.values[r][c / kLanes] = epilogue(row + r, channel + c, lanes, value);
    });
    return results;
  }
};

// Calls body(first row, part) for a few rows of a tile at a time. They wait in memory, and leave the registers to an
// epilogue that is too long to repeat for each vector.
template <int Step, class Whole, class Body>
void by_rows(const Whole& tile, Index row, Body body) {
  constexpr int kRows = sizeof tile.values / sizeof *tile.values, kWidth = sizeof *tile.values / sizeof **tile.values;
  Whole waiting;
#pragma GCC unroll 64
  for (int i = 0; i < kRows * kWidth; ++i) waiting.values[i / kWidth][i % kWidth] = tile.values[i / kWidth][i % kWidth];
  asm("" : "+m"(waiting));
  tiles<kRows, Step>([&](Index first, auto rows) {
    typename Whole::template Part<decltype(rows)::kValue> part;
#pragma GCC unroll 64
    for (int i = 0; i < decltype(rows)::kValue * kWidth; ++i) {
      part.values[i / kWidth][i % kWidth] = waiting.values[first + i / kWidth][i % kWidth];
    }
    body(row + first, part);
  });
}

// Starts to bring a tile's part of a tensor into the cache. What it will write is taken from the other cores.
template <int RowStride, int Rows, int Channels, class T>
void fetch(Count<Rows>, Count<Channels>, T* first) {
  constexpr int kLine = 64 / sizeof(T), kLines = (Channels + kLine - 1) / kLine;
#pragma GCC unroll 64
  for (int i = 0; i < Rows * kLines; ++i) {
    __builtin_prefetch(first + i / kLines * RowStride + i % kLines * kLine, !kSame<T, const T>);
  }
}

// Loops over every tap but the last, and leaves that one to body(last tap, data, weights).
template <class First, class... Rest, class X, class W, class Body>
void over_taps(const X* x, const W* w, Body body) {
  if constexpr (sizeof...(Rest) == 0) {
    body(First{}, x, w);
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < First::kExtent; ++i) over_taps<Rest...>(x + i * First::kData, w + i * First::kWeights, body);
  }
}

}  // namespace ck
}  // namespace
