// The kernel of a matrix product with few rows, whose weights are narrow codes. It unpacks them in registers.
//
// A 32-bit lane holds the codes of one channel for neighbouring taps. Each vector of channels has a run of its own of
// such words, of scales and of zero points.
#pragma once

#include "tile.h"

namespace {
namespace ck {

enum CodeType { Int2 = 2, Int4 = 4, Int8 = 8, Float16 = 16, Bfloat16, Float32 = 32 };

// Parts counts what is stored: the words, and then the scales and the zero points, if there are any.
template <CodeType Type, int Depth, int Block, int Parts>
struct Codes {
  static constexpr int kBits = Type == Bfloat16 ? 16 : Type, kPerWord = 32 / kBits;
  static constexpr int kDepth = Depth, kBlock = Block, kParts = Parts;
  static constexpr int kBlocks = (Depth + Block - 1) / Block, kWords = kBlocks * Block / kPerWord;
  // A sum goes in pieces that lie within a block, and are short enough that rounding errors do not pile up.
  static constexpr int kPiece = kBlocks == 1 ? 512 : (Block & -Block) < 512 ? Block & -Block : 512;

  // A weight without its scale.
  static F32 unpacked(I32 words, int position, [[maybe_unused]] I32 zero_points) {
    const U32 top = U32(words) << (32 - kBits * (position + 1));
    if constexpr (Type == Float32) {
      return F32(top);
    } else if constexpr (Type == Bfloat16) {
      return F32(top & 0xffff0000u);
    } else if constexpr (Type == Float16) {  // it is finite, and no subnormal float arises on the way
      const F32 normal = F32((top >> 3 & 0x0fffe000u) + (112u << 23));
      const F32 subnormal = multiply_add(normal, splat(2.0f), splat(-0x1p-14f));
      return F32(U32(min(I32(normal), I32(subnormal))) | (top & 0x80000000u));
    } else {
      const I32 code = I32(top) >> (32 - kBits);
      return convert<float, int32_t>(Parts == 3 ? subtract(code, zero_points) : code);
    }
  }
};

template <int Vectors>
void fetch_on(uintptr_t& address) {
#pragma GCC unroll 4
  for (size_t byte = 0; byte < Vectors * sizeof(I32); byte += 64)
    __builtin_prefetch(reinterpret_cast<void*>(address + byte), 0, 2);
  address += Vectors * sizeof(I32);
}

template <class Codes, int RowStride, int DataStride, int Rows, int Channels, class Bias>
Tile<Rows, Channels> coded_sums(const float* data, const int32_t* words, [[maybe_unused]] const float* scales,
                                [[maybe_unused]] const int8_t* zero_points, Bias bias) {
  constexpr int kVectors = Tile<Rows, Channels>::kVectors, kPerWord = Codes::kPerWord;
  Tile<Rows, Channels> tile(bias);
  // A tile's runs are too short for the processor to fetch ahead by itself, so each tile fetches the next one's.
  uintptr_t next_words = reinterpret_cast<uintptr_t>(words) + kVectors * Codes::kWords * sizeof(I32);
  [[maybe_unused]] uintptr_t next_scales =
      reinterpret_cast<uintptr_t>(scales) + kVectors * Codes::kBlocks * sizeof(F32);
  tiles<Codes::kDepth, Codes::kPiece>([&](Index first, auto length) {
    constexpr int kLength = decltype(length)::kValue;
    [[maybe_unused]] const auto of_block = [&](auto* values, int v) {
      return load(Count<kLanes>{}, values + (v * Codes::kBlocks + first / Codes::kBlock) * kLanes);
    };
    if constexpr (Codes::kParts > 1) fetch_on<kVectors>(next_scales);
    I32 zeros[kVectors] = {};
    if constexpr (Codes::kParts == 3) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) zeros[v] = of_block(zero_points, v);
    }
    Tile<Rows, Channels> piece(nullptr);
    const float* x = data + first * DataStride;
    const int32_t* w = words + first / kPerWord * kLanes;
    const auto add_word = [&](auto count) {
      fetch_on<kVectors>(next_words);
      I32 loaded[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) loaded[v] = load(Count<kLanes>{}, w + v * Codes::kWords * kLanes);
#pragma GCC unroll 16
      for (int j = 0; j < decltype(count)::kValue; ++j) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const F32 weights = Codes::unpacked(loaded[v], j, zeros[v]);
#pragma GCC unroll 8
          for (int r = 0; r < Rows; ++r) {
            piece.values[r][v] = add_product(piece.values[r][v], splat(x[r * RowStride + j * DataStride]), weights);
          }
        }
      }
    };
#pragma GCC unroll 1
    for (int i = 0; i < kLength / kPerWord; ++i, x += kPerWord * DataStride, w += kLanes) add_word(Count<kPerWord>{});
    if constexpr (kLength % kPerWord > 0) add_word(Count<kLength % kPerWord>{});
#pragma GCC unroll 64
    for (int i = 0; i < Rows * kVectors; ++i) {
      const F32 sums = piece.values[i / kVectors][i % kVectors];
      F32& total = tile.values[i / kVectors][i % kVectors];
      if constexpr (Codes::kParts > 1) total = multiply_add(sums, of_block(scales, i % kVectors), total);
      if constexpr (Codes::kParts == 1) total = add(total, sums);
    }
  });
  return tile;
}

// After the words come the other parts, and then the bias, if there is one.
template <class Codes, int RowStride, int DataStride, int Rows, int Channels, class... More>
Tile<Rows, Channels> coded_dot(Count<Rows>, Count<Channels>, const float* data, const int32_t* words, More... more) {
  const auto sums = [&](const float* scales, const int8_t* zero_points, auto bias, auto...) {
    return coded_sums<Codes, RowStride, DataStride, Rows, Channels>(data, words, scales, zero_points, bias);
  };
  if constexpr (Codes::kParts == 1) {
    return sums(nullptr, nullptr, more..., nullptr);
  } else if constexpr (Codes::kParts == 2) {
    return [&](const float* scales, auto... bias) { return sums(scales, nullptr, bias..., nullptr); }(more...);
  } else {
    return sums(more..., nullptr);
  }
}

}  // namespace ck
}  // namespace
