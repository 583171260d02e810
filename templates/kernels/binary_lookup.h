// Binary convolution by table: four codes pick a row of 16 sums, and four sign bits in each lane pick from that row.
#pragma once

#include "binary.h"

namespace {
namespace ck {

struct SumTable {
  alignas(16) uint8_t sums[256 * 16] = {};

  constexpr SumTable() {
    for (int entry = 0; entry < 256 * 16; ++entry) {
      for (int n = 0; n < 4; ++n) sums[entry] += (entry >> (4 + 2 * n) & 3) ^ (entry >> n & 1 ? 3 : 0);
    }
  }
};

struct Lookup {
  static constexpr int kMostPerStep = 4 * 3;
  static constexpr SumTable kTable{};

  // The word is the row's offset.
  static U8 data(const uint16_t* word) { return load_table(kTable.sums + *word); }
  static U8 step(U8 row, U8 signs) { return look_up(row, signs); }
};

}  // namespace ck
}  // namespace
