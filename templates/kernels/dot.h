// The kernel of convolutions and matrix products: each data element meets a row of weights, one per channel.
//
// Channels that would leave half a vector empty can have Paired weights. Each then has two lanes, for neighbouring
// taps, which are added at the end. The last tap's data must be dense for that.
#pragma once

#include "tile.h"

namespace {
namespace ck {

constexpr int kGroup = 4;  // taps in one trip of the innermost loop

// Adds one row of weights to every row of the tile, through accumulate(row, weights, sum).
template <WeightLayout Layout, int Rows, int Channels, class Accumulate>
void add_products(Tile<Rows, Channels>& tile, const float* w, Accumulate accumulate) {
  constexpr int kVectors = Tile<Rows, Channels>::kVectors;
  if constexpr (kMultipliesByLane && Rows == 1 && kVectors % 2 == 0) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; v += 2) {
      F32 pair[] = {load_weights<Layout, Channels>(w, v), load_weights<Layout, Channels>(w, v + 1)};
      load_together(pair);
      tile.values[0][v] = accumulate(0, pair[0], tile.values[0][v]);
      tile.values[0][v + 1] = accumulate(0, pair[1], tile.values[0][v + 1]);
    }
    return;
  }
  F32 weights[kVectors];
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) weights[v] = load_weights<Layout, Channels>(w, v);
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) tile.values[r][v] = accumulate(r, weights[v], tile.values[r][v]);
  }
}

template <WeightLayout Layout, int WeightStride, int Lane = 0, int Rows, int Channels>
void add_lane_products(Tile<Rows, Channels>& tile, const F32 (&data)[Rows], const float* w) {
  add_products<Layout>(tile, w + Lane * WeightStride,
                       [&](int r, F32 weights, F32 sum) { return add_lane_product<Lane>(sum, data[r], weights); });
  if constexpr (Lane + 1 < kLanes) add_lane_products<Layout, WeightStride, Lane + 1>(tile, data, w);
}

// The first two floats in every pair of lanes, or the first and a zero.
inline F32 splat_pair(const float* x, bool is_whole) {
  typedef uint64_t Pairs __attribute__((vector_size(kLanes > 1 ? sizeof(F32) : 8)));
  const Pairs pairs = Pairs{} + (is_whole ? load_bytes<uint64_t, 8>(x) : load_bytes<uint32_t, 4>(x));
  return load_bytes<F32, sizeof(F32)>(&pairs);
}

// Adds the products along the first Length elements of the last tap. Each group fetches so many bytes.
template <WeightLayout Layout, int Fetched, int RowStride, class Last, int Length, int Rows, int Channels>
void add_run(Tile<Rows, Channels>& tile, const float* x, const float* w, uintptr_t& ahead) {
  constexpr int kWhole = Length / kGroup * kGroup, kAtOnce = Layout == Paired ? 2 : 1;
  const auto add_tap = [&](const float* x, const float* w, [[maybe_unused]] int left) {
    // Where the rows' windows overlap, the compiler must not see that, or it keeps data in registers that it lacks.
    if constexpr (Rows > 1 && RowStride < 2 * kGroup * Last::kData) asm("" : "+r"(x));
    add_products<Layout>(tile, w, [&](int r, F32 row, F32 sum) {
      if constexpr (Layout == Paired) return add_product(sum, splat_pair(x + r * RowStride, left > 1), row);
      if constexpr (Channels <= kLanes) return add_only_product(sum, x + r * RowStride, row);
      return add_product(sum, splat(x[r * RowStride]), row);
    });
  };
#pragma GCC unroll 1
  for (int k = 0; k < kWhole; k += kGroup, x += kGroup * Last::kData, w += kGroup * Last::kWeights) {
#pragma GCC unroll 4
    for (int byte = 0; byte < Fetched; byte += 64) __builtin_prefetch(reinterpret_cast<void*>(ahead + byte), 0, 2);
    ahead += Fetched;
    if constexpr (kMultipliesByLane && Last::kData == 1) {  // one load serves a vector of taps
      F32 rows[Rows];
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) rows[r] = load(Count<kGroup>{}, x + r * RowStride);
      add_lane_products<Layout, Last::kWeights>(tile, rows, w);
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < kGroup; i += kAtOnce) add_tap(x + i * Last::kData, w + i * Last::kWeights, kGroup - i);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Length - kWhole; i += kAtOnce)
    add_tap(x + i * Last::kData, w + i * Last::kWeights, Length - kWhole - i);
}

// Elements of four bytes to bring into the cache meanwhile, for later tiles. They may lie anywhere.
template <int Elements>
struct Ahead {
  const void* first = nullptr;
};

template <WeightLayout Layout, int RowStride, class... Taps, int Rows, int Channels, class Bias, int Elements>
Tile<Rows, Channels> lane_sums(Count<Rows>, Count<Channels>, const float* data, const float* weights, Bias bias,
                               Ahead<Elements> next) {
  using Sums = Tile<Rows, Channels>;
  constexpr int kDepth = (Taps::kExtent * ...), kFetched = (Elements * sizeof(float) * kGroup + kDepth - 1) / kDepth;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(next.first);
  Sums tile(bias);
  over_taps<Taps...>(data, weights, [&](auto tap, const float* x, const float* w) {
    using Last = decltype(tap);
    if constexpr (kDepth <= 2048 || Last::kExtent < 64) {
      add_run<Layout, kFetched, RowStride, Last, Last::kExtent>(tile, x, w, ahead);
    } else {  // a long sum goes in blocks, so that rounding errors do not pile up
      tiles<Last::kExtent, 512>([&](Index k, auto length) {
        Sums block(nullptr);
        add_run<Layout, kFetched, RowStride, Last, decltype(length)::kValue>(block, x + k * Last::kData,
                                                                             w + k * Last::kWeights, ahead);
#pragma GCC unroll 64
        for (int i = 0; i < Rows * Sums::kVectors; ++i) {
          F32& sum = tile.values[i / Sums::kVectors][i % Sums::kVectors];
          sum = add(sum, block.values[i / Sums::kVectors][i % Sums::kVectors]);
        }
      });
    }
  });
  return tile;
}

// The sum of each two neighbouring lanes: those of a, and then those of b.
template <class V>
V sum_pairs(V a, V b) {
  V sums{};
  for (int lane = 0; lane < kLanes / 2; ++lane) {
    sums[lane] = a[2 * lane] + a[2 * lane + 1];
    sums[lane + kLanes / 2] = b[2 * lane] + b[2 * lane + 1];
  }
  return sums;
}

template <WeightLayout Layout, int RowStride, class... Taps, int Rows, int Channels, class Bias = decltype(nullptr),
          int Elements = 0>
Tile<Rows, Channels> dot(Count<Rows> rows, Count<Channels> channels, const float* data, const float* weights,
                         Bias bias = nullptr, Ahead<Elements> next = {}) {
  if constexpr (Layout == Paired) {
    constexpr int kVectors = Tile<Rows, Channels>::kVectors, kLast = Tile<Rows, 2 * Channels>::kVectors - 1;
    const auto pairs = lane_sums<Paired, RowStride, Taps...>(rows, Count<2 * Channels>{}, data, weights, nullptr, next);
    Tile<Rows, Channels> tile(bias);
#pragma GCC unroll 64
    for (int i = 0; i < Rows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      const F32 sums = sum_pairs(pairs.values[r][2 * v], pairs.values[r][2 * v < kLast ? 2 * v + 1 : kLast]);
      tile.values[r][v] = kSame<Bias, decltype(nullptr)> ? sums : add(tile.values[r][v], sums);
    }
    return tile;
  } else {
    return lane_sums<Layout, RowStride, Taps...>(rows, channels, data, weights, bias, next);
  }
}

}  // namespace ck
}  // namespace
