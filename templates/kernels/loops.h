// The loops that generated steps are made of.
#pragma once

#include "access.h"

// A step is compiled as one piece, so that its vectors stay in registers.
#define CROSSKERN_STEP [[gnu::noinline, gnu::flatten]] void

namespace {
namespace ck {

// The tensor that starts `offset` bytes into a buffer.
template <class T, class Void>
T* at(Void* buffer, size_t offset) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(buffer) + offset);
}

// Calls body(start, Count<length>) for each tile. Only the last one may be shorter.
template <int Extent, int Length, class Body>
void tiles(Body body) {
  constexpr int kWhole = Extent / Length * Length;
  if constexpr (kWhole > 0) {
    for (Index start = 0; start < kWhole; start += Length) body(start, Count<Length>{});
  }
  if constexpr (kWhole < Extent) body(kWhole, Count<Extent - kWhole>{});
}

// clang-format off
struct Add { template <class T> static T apply(T a, T b) { return add(a, b); } };
struct Multiply { template <class T> static T apply(T a, T b) { return multiply(a, b); } };
struct Max { template <class T> static T apply(T a, T b) { return max(a, b); } };
struct Min { template <class T> static T apply(T a, T b) { return min(a, b); } };
// clang-format on

// Combines term(first) to term(first + Extent - 1). Long runs go in blocks, so rounding errors do not pile up.
// Within a block the order is that of ONNX Runtime's sums over an outer axis, so those round alike. A block is as long
// as it can be while its worst error, 2^-14 of the terms' magnitudes, stays below the default tolerance.
template <class Op, int Extent, class T, class Term>
T fold(T identity, Term term, Index first = 0) {
  constexpr int kBlock = 1024;
  T total = identity;
  if constexpr (Extent <= kBlock) {
    for (Index i = 0; i < Extent; ++i) total = Op::apply(total, T(term(first + i)));
  } else {
    const auto block = [&](Index i) { return fold<Op, kBlock>(identity, term, first + i * kBlock); };
    const T rest = fold<Op, Extent % kBlock>(identity, term, first + Extent / kBlock * kBlock);
    total = Op::apply(fold<Op, Extent / kBlock>(identity, block), rest);
  }
  return total;
}

// The same for a term(start, Count<lanes>) that gives a vector of terms at a time.
template <class Op, int Extent, class T, class Term>
T fold_lanes(T identity, Term term) {
  constexpr int kVectors = Extent / kLanes, kRest = Extent % kLanes;
  T total = identity;
  if constexpr (kVectors > 0) {
    const auto lanes = fold<Op, kVectors>(splat(identity), [&](Index i) { return term(i * kLanes, Count<kLanes>{}); });
    total = fold<Op, kLanes>(identity, [&](Index lane) { return lanes[lane]; });
  }
  if constexpr (kRest > 0) {
    const auto lanes = term(Extent - kRest, Count<kRest>{});
    total = Op::apply(total, fold<Op, kRest>(identity, [&](Index lane) { return lanes[lane]; }));
  }
  return total;
}

}  // namespace ck
}  // namespace
