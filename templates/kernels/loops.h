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

// These two take as many narrow elements as a vector has room for.
template <int N, class T>
void move(Count<N>, T* to, const T* from) {
  if constexpr (N * sizeof(T) == sizeof(U8)) {
    store_bytes<sizeof(U8)>(to, load_bytes<U8, sizeof(U8)>(from));
  } else {
    tiles<N, kLanes>([&](Index i, auto n) { store(n, to + i, load(n, from + i)); });
  }
}

template <int N, class T>
void fill(Count<N>, T* to, T value) {
  constexpr uint32_t kMask = (1u << 8 * sizeof(T)) - 1;
  store_bytes<N * sizeof(T)>(to, U32{} + (uint32_t(value) & kMask) * (UINT32_MAX / kMask));
}

template <int Extent, int Span>
Index end_of_share(Index share) {
  return (share + 1) * Span < Extent ? (share + 1) * Span : Extent;
}

// Only the tiles of one share, where each has Span positions.
template <int Extent, int Length, int Span, class Body>
void tiles(Index share, Body body) {
  constexpr int kWhole = Extent / Length * Length;
  if constexpr (kWhole > 0) {
    const Index end = end_of_share<kWhole, Span>(share);
    for (Index start = share * Span; start < end; start += Length) body(start, Count<Length>{});
  }
  if constexpr (kWhole < Extent) {
    if (share == kWhole / Span) body(kWhole, Count<Extent - kWhole>{});
  }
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

// Combines the first Count lanes, half with half.
template <class Op, int Count, class T, class V>
T fold_vector(T identity, V v) {
  if constexpr (kHasNearLanes && sizeof(T) == 4 && Count == kLanes) {
#pragma GCC unroll 4
    for (int half = kLanes / 2; half > 0; half /= 2) {
      V other{};
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) other[lane] = v[lane ^ half];
      v = Op::apply(v, other);
    }
    return v[0];
  } else {
    return fold<Op, Count>(identity, [&](Index lane) { return v[lane]; });
  }
}

// As `fold`, for a term(start, Count<lanes>) that gives a vector of terms at a time.
template <class Op, int Extent, class T, class Term>
T fold_lanes(T identity, Term term) {
  constexpr int kVectors = Extent / kLanes, kRest = Extent % kLanes;
  if constexpr (kVectors == 0) {
    return fold_vector<Op, kRest>(identity, term(0, Count<kRest>{}));
  } else {
    const auto vector = [&](Index i) { return term(i * kLanes, Count<kLanes>{}); };
    const auto pair = [&](Index i) { return Op::apply(vector(i), vector(i + 1)); };
    // A long run goes in fours, so that it does not wait for the total at each vector.
    constexpr int kFours = kHasNearLanes && kVectors >= 16 ? kVectors / 4 : 0;
    auto lanes = splat(identity);
    if constexpr (kFours > 0) {
      lanes = fold<Op, kFours>(lanes, [&](Index i) { return Op::apply(pair(4 * i), pair(4 * i + 2)); });
    }
    if constexpr (4 * kFours < kVectors) {
      const auto rest = fold<Op, kVectors - 4 * kFours>(splat(identity), vector, 4 * kFours);
      lanes = kFours > 0 ? Op::apply(lanes, rest) : rest;
    }
    if constexpr (kRest > 0) {
      I32 is_used{};
#pragma GCC unroll 32
      for (int lane = 0; lane < kRest; ++lane) is_used[lane] = -1;
      lanes = Op::apply(lanes, select(is_used, term(Extent - kRest, Count<kRest>{}), splat(identity)));
    }
    return fold_vector<Op, kLanes>(identity, lanes);
  }
}

// Whether a step in a branch runs. GCC 12 miscounts the bytes of Helium's constants, so that a test for zero may become
// a short branch that cannot reach past the step.
inline bool holds(int condition) {
  asm("" : "+r"(condition));
  return condition > 0;
}

}  // namespace ck
}  // namespace
