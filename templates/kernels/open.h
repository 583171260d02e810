// Loops whose lengths are open sizes.
#pragma once

#include "loops.h"

namespace {
namespace ck {

inline Index least(Index a, Index b) { return a < b ? a : b; }

template <int Divisor>
Index floor_quotient(Index x) {
  return x / Divisor - (x % Divisor < 0);
}

template <int Length, int Unit, class Body>
void last_tiles(Index start, Index stop, Body body) {
  if constexpr (Length >= Unit) {
    if (stop - start >= Length) body(start, Count<Length>{}), start += Length;
    last_tiles<Length / Unit / 2 * Unit, Unit>(start, stop, body);
  }
}

// Calls body(start, Count<length>) for each tile of at most Most positions, whose number is a multiple of Unit. Lengths
// are constants, so what the whole tiles leave goes in powers of two.
template <int Length, int Most, int Unit, class Body>
void open_tiles(Index start, Index stop, Body body) {
  if constexpr (Length <= Most) {
    for (; start + Length <= stop; start += Length) body(start, Count<Length>{});
  }
  constexpr int kLeft = (Length <= Most ? Length - 1 : Most) / Unit;
  if constexpr (kLeft > 0) last_tiles<Unit << (31 - __builtin_clz(kLeft)), Unit>(start, stop, body);
}

// As the `fold` of a constant extent, in blocks of the same length.
template <class Op, class T, class Term>
T fold(Index extent, T identity, Term term) {
  T total = identity;
  for (Index first = 0; first < extent; first += 1024) {
    T block = identity;
    for (Index i = first, end = least(first + 1024, extent); i < end; ++i) block = Op::apply(block, T(term(i)));
    total = first > 0 ? Op::apply(total, block) : block;
  }
  return total;
}

template <class Op, class T, class Term>
T fold_lanes(Index extent, T identity, Term term) {
  const auto vector = [&](Index i) { return term(i, Count<kLanes>{}); };
  const auto pair = [&](Index i) { return Op::apply(vector(2 * kLanes * i), vector(2 * kLanes * i + kLanes)); };
  auto lanes = fold<Op>(extent / (2 * kLanes), splat(identity), pair);
  last_tiles<kLanes, 1>(extent / (2 * kLanes) * (2 * kLanes), extent, [&](Index i, auto count) {
    I32 is_used{};
#pragma GCC unroll 32
    for (int lane = 0; lane < decltype(count)::kValue; ++lane) is_used[lane] = -1;
    lanes = Op::apply(lanes, select(is_used, term(i, count), splat(identity)));
  });
  return fold_vector<Op, kLanes>(identity, lanes);
}

}  // namespace ck
}  // namespace
