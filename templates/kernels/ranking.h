// Orders values by integer keys.
#pragma once

#include "loops.h"

namespace {
namespace ck {

// An unsigned integer that rises with the value. Both zeros have one key, and a NaN has the highest.
template <class T>
auto rising_key(T x) {
  return decltype(wrapping(x))(wrapping(x) - wrapping(kLowest<T>));
}

template <class Key, class T>
Key rising_float_key(T x) {
  constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);
  const Key bits = reinterpret<Key>(x);
  return !equal(x, x) ? ~Key{0} : bits & kSign ? Key{0} - bits : bits | kSign;
}

inline uint32_t rising_key(bool x) { return x; }
inline uint32_t rising_key(float x) { return rising_float_key<uint32_t>(x); }
inline uint64_t rising_key(double x) { return rising_float_key<uint64_t>(x); }

// A value's key and its position. The lower key comes first, and of equal keys the lower position.
template <class Key>
struct Ranked {
  Key key;
  uint32_t position;

  bool operator<(Ranked other) const {
    if constexpr (sizeof(Key) == 4) {
      return (uint64_t{key} << 32 | position) < (uint64_t{other.key} << 32 | other.position);
    } else {
      return key < other.key || (key == other.key && position < other.position);
    }
  }
};

template <bool Falling, class T>
auto ranked(T x, Index position) {
  using Key = decltype(rising_key(x));
  return Ranked<Key>{Falling ? ~rising_key(x) : rising_key(x), uint32_t(position)};
}

// How many counts `radix_sort` needs.
template <class Entry>
constexpr int kCounts = 256 * sizeof(Entry::key);

// Sorts by each byte of the keys in turn, from the lowest. Returns whichever of the two arrays has the result.
template <class Entry>
Entry* radix_sort(Index size, Entry* from, Entry* to, uint32_t* counts) {
  if (size < 2) return from;
  constexpr int kBytes = sizeof from->key;
  const auto digit = [&](Index i, int byte) { return 256 * byte + uint8_t(from[i].key >> 8 * byte); };
  __builtin_memset(counts, 0, kCounts<Entry> * sizeof *counts);
  for (Index i = 0; i < size; ++i) {
#pragma GCC unroll 8
    for (int byte = 0; byte < kBytes; ++byte) ++counts[digit(i, byte)];
  }
  for (int byte = 0; byte < kBytes; ++byte) {
    if (Index(counts[digit(0, byte)]) == size) continue;
    uint32_t total = 0;
    for (uint32_t* count = counts + 256 * byte; count < counts + 256 * (byte + 1); ++count) {
      total += *count;
      *count = total - *count;
    }
    for (Index i = 0; i < size; ++i) {
      const Entry entry = from[i];
      to[counts[digit(i, byte)]++] = entry;
    }
    Entry* const spent = from;
    from = to, to = spent;
  }
  return from;
}

// Whether any lane of a comparison is true.
inline bool any_lane(I32 mask) { return fold_vector<Add, kLanes>(0, mask) != 0; }

constexpr int kSkipped = 4 * kLanes;

// Whether none of kSkipped values would come before an earlier one that equals `limit`.
template <bool Falling, class T>
bool can_skip(const T* x, T limit) {
  if constexpr (kSame<T, float> || kSame<T, int32_t> || kSame<T, int16_t> || kSame<T, int8_t> || kSame<T, uint8_t>) {
    I32 may_enter{};
    for (int i = 0; i < kSkipped; i += kLanes) {
      const auto v = load(Count<kLanes>{}, x + i);
      may_enter |= ~(Falling ? less_equal(v, splat(limit)) : less_equal(splat(limit), v));
    }
    return !any_lane(may_enter);
  } else {
    return false;
  }
}

}  // namespace ck
}  // namespace
