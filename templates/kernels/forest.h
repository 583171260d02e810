// Walks decision trees, in the tables that ops/forests.py packs.
#pragma once

#include "loops.h"

namespace {
namespace ck {

// A step down a tree waits for two loads, so several walks take their steps in turn. One lane means a small core,
// which would gain nothing from that.
constexpr int kWalks = kLanes == 1 ? 1 : sizeof(void*);

// Moves each walk from its slot to a leaf. Walk i reads its keys from i * Stride on.
// A slot is a bound and a link: the distance to its two children above ColumnBits, and the column to compare below.
// A leaf's link is 0, and column 0 exceeds no bound, so a walk that has arrived stays where it is.
template <int ColumnBits, int Stride, class Word>
void descend(const Word* (&slots)[kWalks], const Word* keys) {
  decltype(wrapping(Word{})) links;
  do {
    links = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kWalks; ++i) {
      const auto link = wrapping(slots[i][1]);
      const Word key = (keys + i * Stride)[link & ((1u << ColumnBits) - 1)];
      slots[i] += 2 * (size_t(link >> ColumnBits) + (key > slots[i][0]));
      links |= link;
    }
  } while (links);
}

// Joins a leaf's votes to the scores. In place of a bound it has the weight for its tree's target, or, if IsListed, the
// distance to its votes. Each of those is a weight, and twice its target, plus 1 if another vote follows.
template <class Op, bool IsListed, class Word, class T>
void vote(const Word* leaf, Index target, T* scores) {
  const auto join = [scores](Index to, const Word* bits) {
    T weight;
    __builtin_memcpy(&weight, bits, sizeof weight);
    scores[to] = Op::apply(scores[to], weight);
  };
  if constexpr (IsListed) {
    for (const Word* listed = leaf + 2 * leaf[0];; listed += 2) {
      join(Index(listed[1] >> 1), listed);
      if (!(listed[1] & 1)) break;
    }
  } else {
    join(target, leaf);
  }
}

// Each row of scores is `start`, joined with the votes of all the trees in their order. A tree is its root and target.
template <class Op, bool IsListed, int Columns, int ColumnBits, class Word, class T>
void forest(Index rows, Index count, Index targets, const Word* keys, const int32_t* trees, const Word* table,
            const T* start, T* scores) {
  for (Index i = 0; i < rows * targets; ++i) scores[i] = *start;
  // Rows go down one tree together, in blocks whose keys stay in the cache.
  constexpr Index kBlock = kWalks * (1 + (1 << 17) / (kWalks * Columns * sizeof(Word)));
  const Index whole = rows / kWalks * kWalks;
  for (Index first = 0; first < whole; first += kBlock) {
    const Index end = at_most(first + kBlock, whole);
    for (const int32_t* tree = trees; tree < trees + 2 * count; tree += 2) {
      for (Index row = first; row < end; row += kWalks) {
        const Word* slots[kWalks];
#pragma GCC unroll 8
        for (auto& slot : slots) slot = table + 2 * Index(tree[0]);
        descend<ColumnBits, Columns>(slots, keys + row * Columns);
#pragma GCC unroll 8
        for (int i = 0; i < kWalks; ++i) vote<Op, IsListed>(slots[i], tree[1], scores + (row + i) * targets);
      }
    }
  }
  // Each row that is left goes down several trees together.
  for (Index first = 0; first < count && whole < rows; first += kWalks) {
    for (Index row = whole; row < rows; ++row) {
      const Word* slots[kWalks];
#pragma GCC unroll 8
      for (int i = 0; i < kWalks; ++i) slots[i] = table + 2 * Index(trees[2 * at_most(first + i, count - 1)]);
      descend<ColumnBits, 0>(slots, keys + row * Columns);
#pragma GCC unroll 8
      for (int i = 0; i < kWalks; ++i) {
        if (first + i < count) vote<Op, IsListed>(slots[i], trees[2 * (first + i) + 1], scores + row * targets);
      }
    }
  }
}

}  // namespace ck
}  // namespace
