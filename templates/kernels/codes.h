// Stores a tile as 8-bit or 16-bit codes. Several vectors are packed into one, which saturates them for nothing, and
// what is left of the clamp and the zero point is done once for all of them.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// The kernel of a plain loop, whose epilogue does all the work.
template <class = void, int Channels>
Tile<1, Channels, I32> blank(Count<1>, Count<Channels>) {
  return Tile<1, Channels, I32>(nullptr);
}

template <int Size, bool IsSigned>
auto integer_of_size() {
  if constexpr (Size == 1 && IsSigned) return int8_t{};
  if constexpr (Size == 1 && !IsSigned) return uint8_t{};
  if constexpr (Size == 2 && IsSigned) return int16_t{};
  if constexpr (Size == 2 && !IsSigned) return uint16_t{};
  if constexpr (Size == 4) return uint32_t{};
  if constexpr (Size == 8) return uint64_t{};
}

// Stores N bytes of a vector from the First on, in pieces that the processor can take from a register.
template <int First, int N>
void store_part(char* p, U8 bytes) {
  constexpr int kFitting = 1 << (31 - __builtin_clz(N)), kAligned = First ? First & -First : kFitting;
  constexpr int kSize = kFitting < kAligned ? kFitting : kAligned;
  if constexpr (kSize == 32) {  // GCC would copy half a vector through the stack
    typedef uint64_t Words __attribute__((vector_size(sizeof(U8))));
    typedef uint64_t Piece __attribute__((vector_size(kSize)));
    const Words words = Words(bytes);
    store_bytes<kSize>(p, Piece{words[First / 8], words[First / 8 + 1], words[First / 8 + 2], words[First / 8 + 3]});
  } else if constexpr (kSize > 8) {
    __builtin_memcpy(p, reinterpret_cast<const char*>(&bytes) + First, kSize);
  } else {
    typedef decltype(integer_of_size<kSize, false>()) Piece;
    typedef Piece Pieces __attribute__((vector_size(sizeof(U8))));
    store_bytes<kSize>(p, Piece(Pieces(bytes)[First / kSize]));
  }
  if constexpr (kSize < N) store_part<First + kSize, N - kSize>(p + kSize, bytes);
}

// A tile's vectors in memory, numbered row by row.
template <int RowStride, int Channels>
struct Places {
  static constexpr int kVectors = (Channels + kLanes - 1) / kLanes;

  static constexpr int start(int n) { return n / kVectors * RowStride + n % kVectors * kLanes; }
  static constexpr int lanes(int n) { return n % kVectors == kVectors - 1 ? (Channels - 1) % kLanes + 1 : kLanes; }
  // The last of the vectors before `end` that lie side by side with vector n.
  static constexpr int last_of_run(int n, int end) {
    while (n + 1 < end && lanes(n) == kLanes && start(n + 1) == start(n) + kLanes) ++n;
    return n;
  }
};

template <class P, int First, int End, int At = First, class T>
void store_runs(T* y, U8 bytes) {
  constexpr int kLast = P::last_of_run(At, End), kLength = (kLast - At) * kLanes + P::lanes(kLast);
  store_part<(At - First) * kLanes * sizeof(T), kLength * sizeof(T)>(reinterpret_cast<char*>(y + P::start(At)), bytes);
  if constexpr (kLast + 1 < End) store_runs<P, First, End, kLast + 1>(y, bytes);
}

// Stores clip(value, Low, High) + Offset. The two bounds lie within one integer type of T's size.
template <int RowStride, int Low, int High, int Offset, int First = 0, int Rows, int Channels, class T>
void store_codes(T* y, const Tile<Rows, Channels, I32>& tile) {
  using P = Places<RowStride, Channels>;
  using Clipped = decltype(integer_of_size<sizeof(T), (Low < 0)>());
  using Wrapping = decltype(integer_of_size<sizeof(T), false>());
  typedef Clipped ClippedVector __attribute__((vector_size(sizeof(U8))));
  typedef Wrapping WrappingVector __attribute__((vector_size(sizeof(U8))));
  constexpr int kLeft = Rows * P::kVectors - First, kMost = 4 / sizeof(T), kCount = kLeft < kMost ? kLeft : kMost;
  I32 vectors[kCount];
#pragma GCC unroll 4
  for (int n = 0; n < kCount; ++n) vectors[n] = tile.values[(First + n) / P::kVectors][(First + n) % P::kVectors];
  ClippedVector codes = ClippedVector(pack<Clipped>(vectors));
  if constexpr (Low > kLowest<Clipped>) codes = at_least(codes, ClippedVector{} + Clipped(Low));
  if constexpr (High < kHighest<Clipped>) codes = at_most(codes, ClippedVector{} + Clipped(High));
  store_runs<P, First, First + kCount>(y, U8(WrappingVector(codes) + Wrapping(Offset)));
  if constexpr (kCount < kLeft) store_codes<RowStride, Low, High, Offset, First + kCount>(y, tile);
}

}  // namespace ck
}  // namespace
