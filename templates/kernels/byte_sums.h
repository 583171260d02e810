// The kernel of integer convolutions and matrix products on cores that add products to scalar registers.
//
// The sums leave no register for anything else. So a function of their own computes a large tile of them into memory,
// and the epilogue follows apart. That function also serves every layer of the same shape.
//
// A Block has the sums of one or two rows by Width channels, and adds kGroup taps at a time. A run's last group ends
// with the run, and has zeros for the taps that it shares with the group before. Shorter runs are gathered first.
#pragma once

#include "tile.h"

namespace {
namespace ck {

template <class First, class... Rest>
constexpr int groups_in(int group) {
  if constexpr (sizeof...(Rest) == 0) {
    return (First::kExtent + group - 1) / group;
  } else {
    return First::kExtent * groups_in<Rest...>(group);
  }
}

// The compiler forgets where these came from, or it would keep older pointers too, for which it has no registers.
inline void forget(const int8_t*& x, const int8_t*& w) { asm("" : "+r"(x), "+r"(w)); }

// Clang's `flatten` goes one call deep, so each level of these functions has it.

// Adds all the taps, and leaves the data's pointer Then beyond where it was. The weights' moves on.
template <int Then, bool IsUnrolled, class First, class... Rest, class Block>
[[gnu::flatten]] void add_taps(Block& block, const int8_t*& x, const int8_t*& w, bool is_first) {
  constexpr int kGroup = Block::kGroup, kBytes = groups_in<First, Rest...>(kGroup) * kGroup * Block::kWidth;
  if constexpr (sizeof...(Rest) == 0) {
    constexpr int kGroups = First::kExtent / kGroup, kRest = First::kExtent % kGroup, kTrip = Block::kUnrolled / 2;
    constexpr int kTrips = kGroups > Block::kUnrolled ? kGroups / kTrip : 0;
    if constexpr (kTrips > 0) {
      const int8_t* const end = x + kTrips * kTrip * kGroup;
#pragma GCC unroll 1
      do {
#pragma GCC unroll 8
        for (int n = 0; n < kTrip; ++n) block.add(x, w, false);
        forget(x, w);
      } while (x != end);
    }
#pragma GCC unroll 16
    for (int n = kTrips * kTrip; n < kGroups; ++n) block.add(x, w, is_first && n == 0);
    if constexpr (kRest > 0) x += kRest - kGroup, block.add(x, w, false);
    x += Then - First::kExtent;
  } else if constexpr (IsUnrolled) {
#pragma GCC unroll 16
    for (int i = 0; i < First::kExtent; ++i) add_taps<First::kData, true, Rest...>(block, x, w, is_first && i == 0);
    x += Then - First::kExtent * First::kData;
  } else {
    const int8_t* const end = w + kBytes;
#pragma GCC unroll 1
    do {
      add_taps<First::kData, false, Rest...>(block, x, w, false);
      forget(x, w);
    } while (w != end);
    x += Then - First::kExtent * First::kData;
  }
}

// Computes the sums of one Block's rows, for all the channels.
template <class Block, int Channels, class... Taps>
[[gnu::flatten]] void add_rows(const int8_t* x, const int8_t* w, int32_t* sums) {
  constexpr bool kIsUnrolled = groups_in<Taps...>(Block::kGroup) <= Block::kUnrolled;
  const int32_t* const end = sums + Channels;
#pragma GCC unroll 1
  do {
    Block block{};
    add_taps<0, kIsUnrolled, Taps...>(block, x, w, kIsUnrolled);
    block.template store<Channels>(sums);
    sums += Block::kWidth;
    forget(x, w);
    asm("" : "+r"(sums));
  } while (sums != end);
}

template <class Products, int Rows, int Channels, int RowStride, class... Taps>
[[gnu::noinline, gnu::flatten]] void add_up(const int8_t* x, const int8_t* w, int32_t* sums) {
  asm volatile("" : : : "memory");  // the compiler cannot see what assembly reads
  if constexpr (Rows > 1) {
    const int32_t* const end = sums + Rows / 2 * 2 * Channels;
#pragma GCC unroll 1
    do {
      add_rows<typename Products::template Block<2, RowStride>, Channels, Taps...>(x, w, sums);
      x += 2 * RowStride, sums += 2 * Channels;
      asm("" : "+r"(sums));
    } while (sums != end);
  }
  if constexpr (Rows % 2) add_rows<typename Products::template Block<1, RowStride>, Channels, Taps...>(x, w, sums);
  asm volatile("" : : : "memory");
}

template <class First, class... Rest>
void gather(int8_t*& to, const int8_t* x) {
  if constexpr (sizeof...(Rest) == 0) {
#pragma GCC unroll 4
    for (int k = 0; k + 4 <= First::kExtent; k += 4) store_bytes<4>(to + k, load_bytes<uint32_t, 4>(x + k));
#pragma GCC unroll 3
    for (int k = First::kExtent / 4 * 4; k < First::kExtent; ++k) to[k] = x[k];
    to += First::kExtent;
  } else {
#pragma GCC unroll 10
    for (int i = 0; i < First::kExtent; ++i) gather<Rest...>(to, x + i * First::kData);
  }
}

template <int Rows, int Channels, int Width, bool IsShort, class Bias>
struct Sums {
  static constexpr int kPitch = (Channels + Width - 1) / Width * Width;

  alignas(8) int32_t values[Rows][kPitch];
  Bias bias;

  // As Tile::each. A short epilogue is unrolled over the rows.
  template <class Epilogue>
  void each(Index row, Index channel, Epilogue epilogue) const {
    tiles<Channels, kLanes>([&](Index c, auto lanes) {
      I32 start{};
      if constexpr (!kSame<Bias, decltype(nullptr)>) start = load(lanes, bias + c);
      const auto finish = [&](int r) {
        epilogue(row + r, channel + c, lanes, add(load(Count<kLanes>{}, &values[r][c]), start));
      };
      if constexpr (IsShort) {
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) finish(r);
      } else {
#pragma GCC unroll 1
        for (int r = 0; r < Rows; ++r) finish(r);
      }
    });
  }
};

// The last tap's data must be dense. If IsGathered, the weights have all the taps as one run of whole groups.
template <class Products, bool IsGathered, bool IsShort, int RowStride, class... Taps, int Rows, int Channels,
          class Bias = decltype(nullptr)>
auto byte_sums(Count<Rows>, Count<Channels>, const int8_t* data, const int8_t* weights, Bias bias = nullptr) {
  using Block = typename Products::template Block<1, 0>;
  Sums<Rows, Channels, Block::kWidth, IsShort, Bias> sums;
  sums.bias = bias;
  if constexpr (IsGathered) {
    constexpr int kDepth = ((Taps::kExtent * ...) + Block::kGroup - 1) / Block::kGroup * Block::kGroup;
    alignas(4) int8_t patches[Rows][kDepth];  // what follows the last tap meets weights of zero
#pragma GCC unroll 1
    for (int r = 0; r < Rows; ++r) {
      int8_t* to = patches[r];
      gather<Taps...>(to, data + r * RowStride);
    }
    add_up<Products, Rows, sums.kPitch, kDepth, Tap<kDepth, 1>>(patches[0], weights, sums.values[0]);
  } else {
    add_up<Products, Rows, sums.kPitch, RowStride, Taps...>(data, weights, sums.values[0]);
  }
  return sums;
}

}  // namespace ck
}  // namespace
