// The products of byte_sums.h with VMLADAVA, which adds sixteen products of bytes to one of the eight even registers.
//
// The weights have sixteen taps of each channel in turn. This is assembly because GCC would work out each address
// apart, and would let the sums stray into odd registers.
#pragma once

#include "byte_sums.h"

namespace {
namespace ck {

// clang-format off
#define CROSSKERN_ADD(a, n, row) "vmladav" a ".s8 %" #n ", %q[" row "], %q[weights]\n"
#define CROSSKERN_ONE(a, n) "vldrb.8 %q[weights], [%[w]], #16\n" CROSSKERN_ADD(a, n, "upper")
#define CROSSKERN_TWO(a, n, m) CROSSKERN_ONE(a, n) CROSSKERN_ADD(a, m, "lower")
#define CROSSKERN_1_BY_4(a) CROSSKERN_ONE(a, 0) CROSSKERN_ONE(a, 1) CROSSKERN_ONE(a, 2) CROSSKERN_ONE(a, 3)
#define CROSSKERN_1_BY_8(a) CROSSKERN_1_BY_4(a) CROSSKERN_ONE(a, 4) CROSSKERN_ONE(a, 5) CROSSKERN_ONE(a, 6) CROSSKERN_ONE(a, 7)
#define CROSSKERN_2_BY_4(a) CROSSKERN_TWO(a, 0, 4) CROSSKERN_TWO(a, 1, 5) CROSSKERN_TWO(a, 2, 6) CROSSKERN_TWO(a, 3, 7)
#define CROSSKERN_4(use) use(sums[0]), use(sums[1]), use(sums[2]), use(sums[3])
#define CROSSKERN_8(use) CROSSKERN_4(use), use(sums[4]), use(sums[5]), use(sums[6]), use(sums[7])
#define CROSSKERN_REST [weights] "=&w"(weights), [w] "+r"(w) : [upper] "w"(upper), [lower] "w"(lower)
#define CROSSKERN_PRODUCTS(code, registers)                                      \
  if (is_first) asm volatile(code("") : registers("=&Te"), CROSSKERN_REST);      \
  if (!is_first) asm volatile(code("a") : registers("+Te"), CROSSKERN_REST)
// clang-format on

// Each weight stands for itself plus Offset, whose share of a row's sums is that many times the sum of its data.
template <int Width, int Offset>
struct Vmladava {
  template <int Rows, int RowStride>
  struct Block {
    static constexpr int kGroup = 16, kWidth = Width, kUnrolled = 10;

    int32_t sums[Rows * Width];
    I32 data_sums[Rows];

    void add(const int8_t*& x, const int8_t*& w, bool is_first) {
      constexpr int kNear = Rows == 2 && -128 < RowStride && RowStride < 128 ? RowStride : 0;
      U8 upper, lower, weights;
      if constexpr (Rows == 2)
        asm volatile("vldrb.8 %q0, [%1, %2]" : "=w"(lower) : "r"(x + RowStride - kNear), "i"(kNear));
      asm volatile("vldrb.8 %q0, [%1], #16" : "=w"(upper), "+r"(x));
      if constexpr (Rows == 1) lower = upper;
      if constexpr (Rows == 2) {
        CROSSKERN_PRODUCTS(CROSSKERN_2_BY_4, CROSSKERN_8);
      } else if constexpr (Width == 8) {
        CROSSKERN_PRODUCTS(CROSSKERN_1_BY_8, CROSSKERN_8);
      } else {
        CROSSKERN_PRODUCTS(CROSSKERN_1_BY_4, CROSSKERN_4);
      }
      if constexpr (Offset != 0) {
        data_sums[0] = with_bytes(data_sums[0], upper);
        if constexpr (Rows == 2) data_sums[1] = with_bytes(data_sums[1], lower);
      }
    }

    // There is no even register left for these.
    static I32 with_bytes(I32 total, U8 bytes) {
      const int16x8_t pairs = vaddq_s16(vmovlbq_s8(int8x16_t(bytes)), vmovltq_s8(int8x16_t(bytes)));
      return in_place(total + I32(vmovlbq_s16(pairs)) + I32(vmovltq_s16(pairs)));
    }

    template <int Pitch>
    void store(int32_t* to) const {
      if constexpr (Rows * Width == 8) {
        asm volatile("strd %0, %1, [%8]\n strd %2, %3, [%8, #8]\n strd %4, %5, [%8, %9]\n strd %6, %7, [%8, %9 + 8]"
                     :
                     : CROSSKERN_8("Te"), "r"(to), "i"(Rows == 2 ? 4 * Pitch : 16)
                     : "memory");
      } else {
        asm volatile("strd %0, %1, [%4]\n strd %2, %3, [%4, #8]" : : CROSSKERN_4("Te"), "r"(to) : "memory");
      }
#pragma GCC unroll 2
      for (int i = 0; i < (Offset ? Rows * Width : 0); i += kLanes) {
        int32_t* const four = to + i / Width * Pitch + i % Width;
        const int32_t share = multiply(vaddvq_s32(int32x4_t(data_sums[i / Width])), int32_t{Offset});
        ck::store(Count<kLanes>{}, four, ck::add(load(Count<kLanes>{}, four), splat(share)));
      }
    }
  };
};

}  // namespace ck
}  // namespace
