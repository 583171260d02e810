// The kernel that transposes: it loads vectors along the rows, and gives them along the lanes.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// Half of the lanes of each, in turns.
template <class V>
V interleaved(V a, V b, int first) {
  V v = a;
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = lane % 2 ? b[first + lane / 2] : a[first + lane / 2];
  return v;
}

// Interleaving the first half of the vectors with the second, once for each bit of a lane's number, transposes them.
template <class V, int N>
void transpose(V (&v)[N]) {
#pragma GCC unroll 4
  for (int bit = 1; bit < kLanes; bit *= 2) {
    V next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) next[i] = interleaved(v[i / 2], v[(i + kLanes) / 2], i % 2 * kLanes / 2);
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
}

template <int LaneStride, int Rows, int Lanes, class T>
Tile<Rows, Lanes, VectorOf<T>> transposed(Count<Rows> rows, Count<Lanes>, const T* data) {
  VectorOf<T> vectors[kLanes] = {};
#pragma GCC unroll 16
  for (int lane = 0; lane < Lanes; ++lane) vectors[lane] = load(rows, data + lane * LaneStride);
  transpose(vectors);
  Tile<Rows, Lanes, VectorOf<T>> tile(nullptr);
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) tile.values[r][0] = vectors[r];
  return tile;
}

}  // namespace ck
}  // namespace
