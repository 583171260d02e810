// x86-64 with AVX-512 F, BW, DQ, VL and VNNI.
#pragma once

#include "x86.h"

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 13  // it warns of its intrinsics' own undefined operands
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define CROSSKERN_LANES 16
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = false;

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

// Adds where the code says, in the sum's own register, for the reasons in avx2.h.
inline F32 add_product(F32 sum, F32 a, F32 b) {
  asm volatile("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline F32 add_only_product(F32 sum, const float* a, F32 b) {
  asm volatile("vfmadd231ps {%2%{1to16%}, %1, %0|%0, %1, %2%{1to16%}}" : "+v"(sum) : "v"(b), "m"(*a));
  return sum;
}

inline U8 accumulate(U8 sum, U8 term) {
  asm("vpaddb %1, %0, %0" : "+v"(sum) : "v"(term));
  return sum;
}

// vmaxps and vminps return their second operand when either is NaN.
inline F32 at_least(F32 x, F32 bound) { return _mm512_max_ps(bound, x); }
inline F32 at_most(F32 x, F32 bound) { return _mm512_min_ps(bound, x); }
inline F32 max(F32 a, F32 b) { return _mm512_mask_max_ps(b, _mm512_cmp_ps_mask(b, b, _CMP_ORD_Q), b, a); }
inline F32 min(F32 a, F32 b) { return _mm512_mask_min_ps(b, _mm512_cmp_ps_mask(b, b, _CMP_ORD_Q), b, a); }

inline F32 floor(F32 x) { return _mm512_floor_ps(x); }
inline F32 rint(F32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline F32 sqrt(F32 x) { return _mm512_sqrt_ps(x); }
inline F32 scaled(F32 x, F32 n) { return _mm512_scalef_ps(x, n); }

inline I32 saturated(F32 x) {
  I32 whole;  // as in avx2.h
  asm("vcvttps2dq {%1, %0|%0, %1}" : "=v"(whole) : "v"(x));
  const I32 number = x == x ? whole : I32{};
  return x >= 0x1p31f ? I32{} + INT32_MAX : number;
}

template <int N>
constexpr uint64_t kFirst = ~uint64_t{0} >> (64 - N);  // the mask of the first N lanes

// The first N bytes of a vector, and zeros. A masked access never faults on the others, but a load cannot take its
// value from a masked store that is still under way. So sizes that have an instruction of their own use that.
template <int N>
__m512i load_first(const void* p) {
  if constexpr (N == 64) return _mm512_loadu_si512(p);
  // GCC 9 has no zext intrinsics. Without optimisation these two are macros, which need the extra parentheses.
  if constexpr (N == 32) return _mm512_inserti64x4(__m512i{}, (load_bytes<__m256i, 32>(p)), 0);
  if constexpr (N == 4 || N == 8 || N == 16) return _mm512_inserti32x4(__m512i{}, (load_bytes<__m128i, N>(p)), 0);
  if constexpr (N % 4 == 0) return _mm512_maskz_loadu_epi32(kFirst<N / 4>, p);
  return _mm512_maskz_loadu_epi8(kFirst<N>, p);
}

template <int N>
void store_first(void* p, __m512i v) {
  if constexpr ((N & (N - 1)) == 0) {
    store_bytes<N>(p, v);
  } else if constexpr (N % 4 == 0) {
    _mm512_mask_storeu_epi32(p, kFirst<N / 4>, v);
  } else {
    _mm512_mask_storeu_epi8(p, kFirst<N>, v);
  }
}

template <int N>
__m128i load_sixteen(const void* p) {
  if constexpr ((N & (N - 1)) == 0) return load_bytes<__m128i, N>(p);
  return _mm_maskz_loadu_epi8(kFirst<N>, p);
}

// clang-format off
template <int N> F32 load_dense(Count<N>, const float* p) { return F32(load_first<4 * N>(p)); }
template <int N> I32 load_dense(Count<N>, const int32_t* p) { return I32(load_first<4 * N>(p)); }
template <int N> void store_dense(Count<N>, float* p, F32 v) { store_first<4 * N>(p, __m512i(v)); }
template <int N> void store_dense(Count<N>, int32_t* p, I32 v) { store_first<4 * N>(p, __m512i(v)); }
// clang-format on

template <int N, class T>
I32 load_narrow(Count<N>, const T* p) {
  if constexpr (sizeof(T) == 1) {
    const __m128i v = load_sixteen<N>(p);
    return I32(T(-1) < 0 ? _mm512_cvtepi8_epi32(v) : _mm512_cvtepu8_epi32(v));
  } else {
    const __m256i v = N == kLanes ? load_bytes<__m256i, 32>(p) : _mm256_maskz_loadu_epi16(kFirst<N>, p);
    return I32(T(-1) < 0 ? _mm512_cvtepi16_epi32(v) : _mm512_cvtepu16_epi32(v));
  }
}

template <int N, class T>
void store_narrow(Count<N>, T* p, I32 v) {
  if constexpr ((N & (N - 1)) == 0) {
    if constexpr (sizeof(T) == 1) store_bytes<N>(p, _mm512_cvtepi32_epi8(__m512i(v)));
    if constexpr (sizeof(T) == 2) store_bytes<2 * N>(p, _mm512_cvtepi32_epi16(__m512i(v)));
  } else {
    if constexpr (sizeof(T) == 1) _mm512_mask_cvtepi32_storeu_epi8(p, kFirst<N>, __m512i(v));
    if constexpr (sizeof(T) == 2) _mm512_mask_cvtepi32_storeu_epi16(p, kFirst<N>, __m512i(v));
  }
}

// Lanes 0 to 15 are those of a, and 16 to 31 those of b.
template <class V>
V picked(V a, V b, I32 lanes) {
  return V(_mm512_permutex2var_epi32(__m512i(a), __m512i(lanes), __m512i(b)));
}

constexpr I32 kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Elements 0, 2, 4... of a, then 1, 3, 5... of b.
inline F32 even_then_odd(F32 a, F32 b) { return picked(a, b, 2 * kLaneNumbers + (kLaneNumbers >> 3)); }

// Which lanes of a vector of memory hold one of N elements that lie Stride apart.
template <int Stride, int N>
constexpr __mmask16 spread(int vector) {
  constexpr uint64_t kAll = kFirst<N * Stride> / kFirst<Stride>;
  return __mmask16(kAll >> 16 * vector);
}

template <int Stride, int N>
F32 load_near(Count<N>, const float* p) {
  F32 v[4] = {};
#pragma GCC unroll 4
  for (int n = 0; 16 * n <= (N - 1) * Stride; ++n) v[n] = _mm512_maskz_loadu_ps(spread<Stride, N>(n), p + 16 * n);
  constexpr I32 kPlaces = kLaneNumbers * Stride;
  const F32 low = picked(v[0], v[1], kPlaces), high = (N - 1) * Stride < 32 ? F32{} : picked(v[2], v[3], kPlaces);
  return kPlaces < 32 ? low : high;
}

template <int Stride, int N>
void store_near(Count<N>, float* p, F32 v) {
#pragma GCC unroll 4
  for (int n = 0; 16 * n <= (N - 1) * Stride; ++n) {
    _mm512_mask_storeu_ps(p + 16 * n, spread<Stride, N>(n), picked(v, v, (kLaneNumbers + 16 * n) / Stride));
  }
}

// Interleaving the first half of the vectors with the second, once for each bit of a lane's number, transposes them.
template <class V>
void transpose(V (&v)[16]) {
  const I32 in_turns = (kLaneNumbers >> 1) + ((kLaneNumbers & 1) << 4);
#pragma GCC unroll 4
  for (int bit = 1; bit < 16; bit *= 2) {
    V next[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) next[i] = picked(v[i / 2], v[i / 2 + 8], in_turns + i % 2 * 8);
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) v[i] = next[i];
  }
}

inline F32 sum_pairs(F32 a, F32 b) { return picked(a, b, 2 * kLaneNumbers) + picked(a, b, 2 * kLaneNumbers + 1); }

// Each round adds neighbouring lanes, and so halves the number of vectors.
template <int N>
F32 sum_each(const F32 (&v)[N]) {
  if constexpr (N == 1) {
    return v[0];
  } else {
    F32 halved[N / 2];
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) halved[i] = sum_pairs(v[2 * i], v[2 * i + 1]);
    return sum_each(halved);
  }
}
inline F32 sum_each(const F32 (&v)[16]) { return sum_each<16>(v); }

// The 64-bit products take the even lanes.
inline __m512i odd_lanes(I32 x) { return _mm512_srli_epi64(__m512i(x), 32); }
inline I32 upper_halves(__m512i even, __m512i odd) {
  return I32(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB));
}

inline I32 upper_product(I32 a, I32 b) {
  return upper_halves(_mm512_mul_epu32(__m512i(a), __m512i(b)), _mm512_mul_epu32(odd_lanes(a), odd_lanes(b)));
}

inline I32 high_multiply(I32 a, I32 b) {
  const __m512i half = _mm512_set1_epi64(1 << 30);
  const __m512i even = _mm512_add_epi64(_mm512_mul_epi32(__m512i(a), __m512i(b)), half);
  const __m512i odd = _mm512_add_epi64(_mm512_mul_epi32(odd_lanes(a), odd_lanes(b)), half);
  return upper_halves(_mm512_add_epi64(even, even), _mm512_add_epi64(odd, odd));
}

// The instructions pack each 128 bits apart, so a permutation follows them.
template <class T, int N>
U8 pack(const I32 (&v)[N]) {
  const __m512i a = __m512i(v[0]), b = __m512i(v[1 % N]);
  if constexpr (sizeof(T) == 2) {
    const __m512i words = T(-1) < 0 ? _mm512_packs_epi32(a, b) : _mm512_packus_epi32(a, b);
    return U8(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), words));
  } else {
    const __m512i low = _mm512_packs_epi32(a, b);
    const __m512i high = N > 2 ? _mm512_packs_epi32(__m512i(v[2 % N]), __m512i(v[3 % N])) : low;
    const __m512i bytes = T(-1) < 0 ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high);
    return U8(_mm512_permutexvar_epi32(__m512i((kLaneNumbers & 3) * 4 + (kLaneNumbers >> 2)), bytes));
  }
}

inline U8 load_table(const uint8_t* sixteen) { return U8(_mm512_broadcast_i32x4(load_bytes<__m128i, 16>(sixteen))); }
inline U8 look_up(U8 table, U8 indices) { return U8(_mm512_shuffle_epi8(__m512i(table), __m512i(indices))); }

// A table of 256 bytes. vpermi2w looks in 64 words, which are half of it, and a shift picks the byte.
struct ByteTable {
  __m512i quarters[4];

  explicit ByteTable(const uint8_t* table) {
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) quarters[n] = _mm512_loadu_si512(table + 64 * n);
  }

  U8 operator[](U8 indices) const {
    const __m512i all = __m512i(indices);
    const auto pairs = [&](int byte) {
      const __m512i words = _mm512_srli_epi16(all, 8 * byte + 1);
      const __m512i low = _mm512_permutex2var_epi16(quarters[0], words, quarters[1]);
      const __m512i high = _mm512_permutex2var_epi16(quarters[2], words, quarters[3]);
      return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(words, _mm512_set1_epi16(64)), low, high);
    };
    const __m512i even = pairs(0), odd = pairs(1);
    const __mmask32 takes_second = _mm512_test_epi16_mask(all, _mm512_set1_epi16(1));
    const __mmask32 takes_first = _mm512_testn_epi16_mask(all, _mm512_set1_epi16(256));
    return U8(_mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, _mm512_mask_srli_epi16(even, takes_second, even, 8),
                                     _mm512_mask_slli_epi16(odd, takes_first, odd, 8)));
  }
};

// As in avx2.h, one vector adds the bytes as pairs, with wrap-around, and the other adds the odd ones alone.
inline void add_widened(uint16_t* totals, U8 bytes) {
  __m512i* sums = reinterpret_cast<__m512i*>(totals);
  sums[0] = _mm512_add_epi16(sums[0], __m512i(bytes));
  sums[1] = _mm512_add_epi16(sums[1], _mm512_srli_epi16(__m512i(bytes), 8));
}

inline void put_in_order(uint16_t* totals) {
  __m512i* sums = reinterpret_cast<__m512i*>(totals);
  const __m512i odd = sums[1], even = _mm512_sub_epi16(sums[0], _mm512_slli_epi16(odd, 8));
  const __m512i low = _mm512_unpacklo_epi16(even, odd), high = _mm512_unpackhi_epi16(even, odd);
  const I32 quarters = (kLaneNumbers & 3) + (kLaneNumbers & 4) * 4 + (kLaneNumbers >> 3) * 4;
  sums[0] = picked(low, high, quarters);
  sums[1] = picked(low, high, quarters + 8);
}

struct WordProducts {
  static constexpr int kGroup = 2, kSteps = 1;

  template <int N>
  static __m512i data(Count<N>, const int16_t* x) {
    return _mm512_set1_epi32(load_bytes<int32_t, 2 * N>(x));
  }
  static __m512i weights(const int16_t* w) { return _mm512_loadu_si512(w); }
  template <int Offset>
  static __m512i widened(const int8_t* w) {
    return _mm512_add_epi16(_mm512_cvtepi8_epi16(load_bytes<__m256i, 32>(w)), _mm512_set1_epi16(Offset));
  }

  template <int Step>
  static I32 add(I32 sum, __m512i data, __m512i weights) {
    asm volatile("vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(data), "v"(weights));
    return sum;
  }
};

// Four unsigned bytes of data by four signed ones of weights. Nothing saturates.
struct ByteProducts {
  static constexpr int kGroup = 4, kSteps = 1;

  template <int N>
  static U8 data(Count<N>, const uint8_t* x) {
    return U8(N == 4 ? _mm512_set1_epi32(load_bytes<int32_t, N>(x)) : _mm512_broadcastd_epi32(load_sixteen<N>(x)));
  }
  static U8 weights(const int8_t* w) { return load_bytes<U8, 64>(w); }

  static I32 add_each(I32 sum, U8 data, U8 weights) {
    asm volatile("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(data), "v"(weights));
    return sum;
  }
  template <int Step>
  static I32 add(I32 sum, U8 data, U8 weights) {
    return add_each(sum, data, weights);
  }
  static I32 total(I32 sums) { return sums; }

  template <int Taps, int Stride, int Channels>
  static void interleave(U8 (&lanes)[1], Count<Channels>, const uint8_t* x) {
    const __m512i own = __m512i(kLaneNumbers * 0x01010101);
    const auto tap = [&](int n) { return _mm512_broadcast_i32x4(load_sixteen<Channels>(x + n * Stride)); };
    __m512i bytes = _mm512_shuffle_epi8(tap(0), own);
#pragma GCC unroll 4
    for (int n = 1; n < Taps; ++n) bytes = _mm512_mask_shuffle_epi8(bytes, 0x1111111111111111ull << n, tap(n), own);
    lanes[0] = U8(bytes);
  }

  // One permutation brings four channels of each tap into each 128 bits, and a shuffle transposes them there.
  template <int Taps, int Stride, int Channels>
  static void interleave(U8 (&lanes)[2], Count<Channels>, const uint8_t* x) {
    const auto tap = [&](int n) {
      const uint8_t* p = x + n * Stride;
      return Channels == 32 ? load_bytes<__m256i, 32>(p) : _mm256_maskz_loadu_epi8(kFirst<Channels>, p);
    };
    const auto two = [&](int n) {
      return n + 1 < Taps ? _mm512_inserti64x4(_mm512_castsi256_si512(tap(n)), tap(n + 1), 1)
                          : _mm512_castsi256_si512(tap(n));
    };
    const __m512i first = two(0), second = Taps > 2 ? two(2) : first;
    const I32 own = kLaneNumbers & 3, places = (own < Taps ? 8 * own : own & 0) + (kLaneNumbers >> 2);
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
      const __m512i fours = picked(first, second, places + 4 * v);
      lanes[v] = Taps == 1 ? U8(_mm512_cvtepu8_epi32(v ? load_sixteen<Channels - 16>(x + 16) : load_sixteen<16>(x)))
                           : U8(_mm512_shuffle_epi8(fours, __m512i(0x0c080400 + own * 0x01010101)));
    }
  }
};

}  // namespace ck
}  // namespace
