// Binary convolution by table on HVX: four codes pick a row of 16 sums, and vlut32 picks from it for 128 channels.
#pragma once

#include "binary.h"

namespace {
namespace ck {

// A row is a whole aligned vector, with a sum in each of its first halfwords, which is where vlut32 looks.
struct VectorSumTable {
  alignas(kVectorBytes) uint16_t sums[256][kVectorBytes / 2] = {};

  constexpr VectorSumTable() {
    for (int codes = 0; codes < 256; ++codes) {
      for (int signs = 0; signs < 16; ++signs) {
        for (int n = 0; n < 4; ++n) sums[codes][signs] += (codes >> 2 * n & 3) ^ (signs >> n & 1 ? 3 : 0);
      }
    }
  }
};

struct Vlut {
  static constexpr int kMostPerStep = 4 * 3;
  static constexpr VectorSumTable kTable{};

  // The word is 16 times the row.
  static Vector data(const uint16_t* word) {
    return load_aligned(reinterpret_cast<const char*>(kTable.sums) + *word * (kVectorBytes / 16));
  }
  static U8 step(Vector row, U8 signs) { return U8(Q6_Vb_vlut32_VbVbI(Vector(signs), row, 0)); }
};

}  // namespace ck
}  // namespace
