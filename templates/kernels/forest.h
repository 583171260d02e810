// Walks decision trees, in the tables that ops/forests.py packs.
#pragma once

#include "loops.h"

namespace {
namespace ck {

// A step down a tree waits for two loads, so several walks take their steps in turn: 8, or 4 with the registers of a
// 32-bit processor. One lane means a small core, which would gain nothing from that.
constexpr int kWalks = kLanes == 1 ? 1 : sizeof(void*);

// A split, a leaf or a vote. A Word is twice as wide as a Half.
template <class Word, class Half>
struct [[gnu::may_alias]] Slot {
  Word bound;     // a vote's weight; a leaf's weight too, or else the distance to its first vote
  Half column;    // of the key that a split compares; a vote's target
  Half distance;  // to a split's two children; 1 if another vote follows this one
};

// Moves each walk to a leaf. Walk i reads its keys from i * Stride on.
// A leaf's column and distance are 0, and key 0 exceeds no bound, so a walk that has arrived stays where it is.
template <int Depth, int Stride, class Slot, class Word>
void descend(const Slot* (&slots)[kWalks], const Word* keys) {
#pragma GCC unroll 1
  for (int level = 0; level < Depth; ++level) {
    size_t moves = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kWalks; ++i) {
      const size_t distance = slots[i]->distance;
      slots[i] += distance + (slots[i]->bound < (keys + i * Stride)[slots[i]->column]);
      moves |= distance;
    }
    if (Depth > kWalks && !moves) break;  // in shallow trees, some walk nearly always goes to the bottom
  }
}

// Joins the votes of a leaf to a row of scores. Unless they are listed, it has one, for the target of its tree.
template <class Op, bool IsListed, int Targets, class Slot, class T>
void vote(const Slot* leaf, Index target, T* __restrict scores) {
  const auto join = [scores](Index to, const Slot* voter) {
    T weight, &score = scores[Targets == 1 ? 0 : to];
    __builtin_memcpy(&weight, &voter->bound, sizeof weight);
    score = Op::apply(score, weight);
  };
  if constexpr (IsListed) {
    const Slot* listed = leaf + leaf->bound;
    do join(listed->column, listed);
    while (listed++->distance);
  } else {
    join(target, leaf);
  }
}

// Each row of scores is `start`, joined with the votes of all the trees in their order.
// A tree is its root and its target. After `count` of them come some that change nothing, up to a multiple of 8.
template <class Op, bool IsListed, class Half, int Depth, int Columns, int Targets, class Word, class T>
void forest(Index rows, Index count, const Word* keys, const int32_t* trees, const Word* table, const T* start,
            T* __restrict scores) {
  const auto* const all = reinterpret_cast<const Slot<Word, Half>*>(table);
  const Slot<Word, Half>* slots[kWalks];
  for (Index i = 0; i < rows * Targets; ++i) scores[i] = *start;
  // Rows go down one tree together, in blocks whose keys stay in the cache.
  constexpr Index kBlock = kWalks * (1 + (1 << 17) / (kWalks * Columns * sizeof(Word)));
  const Index whole = rows / kWalks * kWalks;
  for (Index first = 0; first < whole; first += kBlock) {
    const Index end = at_most(first + kBlock, whole);
    for (const int32_t* tree = trees; tree < trees + 2 * count; tree += 2) {
      for (Index row = first; row < end; row += kWalks) {
#pragma GCC unroll 8
        for (auto& slot : slots) slot = all + tree[0];
        descend<Depth, Columns>(slots, keys + row * Columns);
#pragma GCC unroll 8
        for (int i = 0; i < kWalks; ++i) vote<Op, IsListed, Targets>(slots[i], tree[1], scores + (row + i) * Targets);
      }
    }
  }
  // Each row that is left goes down several trees together.
  for (const int32_t* group = trees; group < trees + 2 * count && whole < rows; group += 2 * kWalks) {
    for (Index row = whole; row < rows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kWalks; ++i) slots[i] = all + group[2 * i];
      descend<Depth, 0>(slots, keys + row * Columns);
#pragma GCC unroll 8
      for (int i = 0; i < kWalks; ++i) vote<Op, IsListed, Targets>(slots[i], group[2 * i + 1], scores + row * Targets);
    }
  }
}

}  // namespace ck
}  // namespace
