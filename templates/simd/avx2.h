// x86-64 with AVX2 and FMA, and perhaps AVX-VNNI.
#pragma once

#include "x86.h"

#define CROSSKERN_LANES 8
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = false;

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

// Adds where the code says, in the sum's own register. Left to itself, the compiler loads far ahead, moves sums about
// with the instruction's other forms, and then spills.
inline F32 add_product(F32 sum, F32 a, F32 b) {
  asm volatile("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// vmaxps and vminps return their second operand when either is NaN.
inline F32 at_least(F32 x, F32 bound) { return _mm256_max_ps(bound, x); }
inline F32 at_most(F32 x, F32 bound) { return _mm256_min_ps(bound, x); }
inline F32 max(F32 a, F32 b) { return F32(I32(at_least(a, b)) | (b != b)); }
inline F32 min(F32 a, F32 b) { return F32(I32(at_most(a, b)) | (b != b)); }

inline F32 floor(F32 x) { return _mm256_floor_ps(x); }
inline F32 rint(F32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline F32 sqrt(F32 x) { return _mm256_sqrt_ps(x); }

// Whatever does not fit becomes the lowest value. GCC would fold a constant otherwise, and so is not shown the operand.
inline I32 saturated(F32 x) {
  I32 whole;
  asm("vcvttps2dq {%1, %0|%0, %1}" : "=x"(whole) : "x"(x));
  return (whole ^ (x >= 0x1p31f)) & (x == x);
}

// Partial vectors move in pieces: masked stores are very slow on some processors.
template <int N>
__m128 load_half(const float* p) {
  if constexpr (N == 4) return _mm_loadu_ps(p);
  if constexpr (N == 1) return _mm_load_ss(p);
  const __m128 pair = _mm_castsi128_ps(_mm_loadu_si64(p));
  return N == 2 ? pair : _mm_movelh_ps(pair, _mm_load_ss(p + 2));
}

template <int N>
void store_half(float* p, __m128 v) {
  if constexpr (N == 4) _mm_storeu_ps(p, v);
  if constexpr (N == 2 || N == 3) _mm_storeu_si64(p, _mm_castps_si128(v));
  if constexpr (N == 1 || N == 3) p[N - 1] = v[N - 1];
}

template <int N>
F32 load_dense(Count<N>, const float* p) {
  if constexpr (N == 8) {
    return _mm256_loadu_ps(p);
  } else if constexpr (N > 4) {
    return _mm256_set_m128(load_half<N - 4>(p + 4), load_half<4>(p));
  } else {
    return _mm256_insertf128_ps(F32{}, load_half<N>(p), 0);  // GCC 9 has no _mm256_zextps128_ps256
  }
}

template <int N>
void store_dense(Count<N>, float* p, F32 v) {
  if constexpr (N == 8) {
    _mm256_storeu_ps(p, v);
  } else {
    store_half<(N > 4 ? 4 : N)>(p, _mm256_castps256_ps128(v));
    if constexpr (N > 4) store_half<N - 4>(p + 4, _mm256_extractf128_ps(v, 1));
  }
}

// Elements 0, 2, 4... of a, then 1, 3, 5... of b.
inline F32 even_then_odd(F32 a, F32 b) {
  const __m256d pairs = _mm256_castps_pd(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 2, 0)));
  return _mm256_castpd_ps(_mm256_permute4x64_pd(pairs, _MM_SHUFFLE(3, 1, 2, 0)));
}

template <class V>
void transpose(V (&v)[8]) {
  F32 pairs[8], fours[8];
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(F32(v[i]), F32(v[i + 1]));
    pairs[i + 1] = _mm256_unpackhi_ps(F32(v[i]), F32(v[i + 1]));
  }
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i % 4 / 2;
    fours[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], _MM_SHUFFLE(1, 0, 1, 0));
    fours[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], _MM_SHUFFLE(3, 2, 3, 2));
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    v[i] = V(_mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20));
    v[i + 4] = V(_mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31));
  }
}

inline F32 sum_pairs(F32 a, F32 b) { return F32(_mm256_permute4x64_pd(__m256d(_mm256_hadd_ps(a, b)), 0xd8)); }

inline F32 sum_each(const F32 (&v)[8]) {
  const F32 low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  const F32 high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
}

// Integer sums are added in place. Left to itself, the compiler regroups and copies them, and then spills some.
inline U8 accumulate(U8 sum, U8 term) {
  asm("vpaddb %1, %0, %0" : "+x"(sum) : "x"(term));
  return sum;
}

// vpmuldq takes the even lanes. The rounded products' bits 31 to 62 move into their own lanes.
inline I32 high_multiply(I32 a, I32 b) {
  const __m256i x = __m256i(a), y = __m256i(b), half = _mm256_set1_epi64x(1 << 30);
  const __m256i even = _mm256_add_epi64(_mm256_mul_epi32(x, y), half);
  const __m256i odd = _mm256_add_epi64(_mm256_mul_epi32(_mm256_shuffle_epi32(x, 0xf5), _mm256_srli_epi64(y, 32)), half);
  return I32(_mm256_blend_epi32(_mm256_srli_epi64(even, 31), _mm256_add_epi64(odd, odd), 0xaa));
}

inline I32 upper_product(I32 a, I32 b) {
  const __m256i x = __m256i(a), y = __m256i(b), even = _mm256_mul_epu32(x, y);
  const __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32(x, 0xf5), _mm256_shuffle_epi32(y, 0xf5));
  return I32(_mm256_blend_epi32(_mm256_shuffle_epi32(even, 0xf5), odd, 0xaa));
}

// The instructions pack each 128 bits apart, so a permutation follows them.
template <class T, int N>
U8 pack(const I32 (&v)[N]) {
  const __m256i a = __m256i(v[0]), b = __m256i(v[1 % N]);
  if constexpr (sizeof(T) == 2) {
    return U8(_mm256_permute4x64_epi64(T(-1) < 0 ? _mm256_packs_epi32(a, b) : _mm256_packus_epi32(a, b), 0xd8));
  } else {
    const __m256i low = _mm256_packs_epi32(a, b);
    const __m256i high = N > 2 ? _mm256_packs_epi32(__m256i(v[2 % N]), __m256i(v[3 % N])) : low;
    const __m256i bytes = T(-1) < 0 ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    return U8(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
}

template <int N, class T>
I32 load_narrow(Count<N>, const T* p) {
  const __m128i v = N * sizeof(T) == 8 ? _mm_loadu_si64(p) : load_bytes<__m128i, N * sizeof(T)>(p);
  if constexpr (sizeof(T) == 1) return I32(T(-1) < 0 ? _mm256_cvtepi8_epi32(v) : _mm256_cvtepu8_epi32(v));
  return I32(T(-1) < 0 ? _mm256_cvtepi16_epi32(v) : _mm256_cvtepu16_epi32(v));
}

// The lanes hold values of type T, so saturating changes none.
template <int N, class T>
void store_narrow(Count<N>, T* p, I32 v) {
  const __m128i low = _mm256_castsi256_si128(__m256i(v)), high = _mm256_extracti128_si256(__m256i(v), 1);
  __m128i packed = T(-1) < 0 ? _mm_packs_epi32(low, high) : _mm_packus_epi32(low, high);
  if constexpr (sizeof(T) == 1) packed = T(-1) < 0 ? _mm_packs_epi16(packed, packed) : _mm_packus_epi16(packed, packed);
  store_bytes<N * sizeof(T)>(p, packed);
}

inline U8 load_table(const uint8_t* sixteen) {
  return U8(_mm256_broadcastsi128_si256(load_bytes<__m128i, 16>(sixteen)));
}
inline U8 look_up(U8 table, U8 indices) { return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }

// A table of 256 bytes. vpshufb looks in a row of 16, and gives 0 for a negative index. So an index that is lowered by
// 16 for each row picks from every row up to its own in its half of the table, and each row is XORed with the one
// before.
struct ByteTable {
  U8 rows[16];

  explicit ByteTable(const uint8_t* table) {
    for (int n = 0; n < 16; ++n)
      rows[n] = load_table(table + 16 * n) ^ (n % 8 ? load_table(table + 16 * n - 16) : U8{});
  }

  U8 operator[](U8 indices) const {
    U8 low{}, high{}, rest = indices & 127;
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n, rest -= 16) low ^= look_up(rows[n], rest), high ^= look_up(rows[n + 8], rest);
    return U8(_mm256_blendv_epi8(__m256i(low), __m256i(high), __m256i(indices)));
  }
};

// Widening would compete with the lookups for the shuffle units. So one vector adds the bytes as pairs, with
// wrap-around, and the other adds the odd ones alone.
inline void add_widened(uint16_t* totals, U8 bytes) {
  __m256i* sums = reinterpret_cast<__m256i*>(totals);
  sums[0] = _mm256_add_epi16(sums[0], __m256i(bytes));
  sums[1] = _mm256_add_epi16(sums[1], _mm256_srli_epi16(__m256i(bytes), 8));
}

inline void put_in_order(uint16_t* totals) {
  __m256i* sums = reinterpret_cast<__m256i*>(totals);
  const __m256i odd = sums[1], even = _mm256_sub_epi16(sums[0], _mm256_slli_epi16(odd, 8));
  const __m256i low = _mm256_unpacklo_epi16(even, odd), high = _mm256_unpackhi_epi16(even, odd);
  sums[0] = _mm256_permute2x128_si256(low, high, 0x20);
  sums[1] = _mm256_permute2x128_si256(low, high, 0x31);
}

// Pairs of words. vpmaddubsw would take bytes, but it saturates.
struct WordProducts {
  static constexpr int kGroup = 2, kSteps = 1;

  template <int N>
  static __m256i data(Count<N>, const int16_t* x) {
    return N == 1 ? _mm256_set1_epi16(*x) : _mm256_set1_epi32(load_bytes<int32_t, 4>(x));
  }
  static __m256i weights(const int16_t* w) { return load_bytes<__m256i, 32>(w); }
  template <int Offset>
  static __m256i widened(const int8_t* w) {
    return _mm256_add_epi16(_mm256_cvtepi8_epi16(load_bytes<__m128i, 16>(w)), _mm256_set1_epi16(Offset));
  }

  template <int Step>
  static I32 add(I32 sum, __m256i data, __m256i weights) {
#ifdef __AVXVNNI__
    asm volatile("%{vex%} vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(data), "x"(weights));
#else
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(data, weights)));  // as in accumulate
#endif
    return sum;
  }
};

#ifdef __AVXVNNI__
// Four unsigned bytes of data by four signed ones of weights. Nothing saturates.
struct ByteProducts {
  static constexpr int kGroup = 4, kSteps = 1;

  template <int N>
  static U8 data(Count<N>, const uint8_t* x) {
    return U8(_mm256_set1_epi32(load_bytes<int32_t, N>(x)));
  }
  static U8 weights(const int8_t* w) { return load_bytes<U8, 32>(w); }

  static I32 add_each(I32 sum, U8 data, U8 weights) {
    asm volatile("%{vex%} vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(data), "x"(weights));
    return sum;
  }
  template <int Step>
  static I32 add(I32 sum, U8 data, U8 weights) {
    return add_each(sum, data, weights);
  }
  static I32 total(I32 sums) { return sums; }

  // A blend puts two taps side by side in each 128 bits, and a shuffle takes both to their lanes.
  template <int Taps, int Stride, int Channels>
  static void interleave(U8 (&lanes)[1], Count<Channels>, const uint8_t* x) {
    const auto tap = [&](int n) { return _mm256_set1_epi64x(load_bytes<int64_t, Channels>(x + n * Stride)); };
    const auto pair = [&](int n) { return n + 1 < Taps ? _mm256_blend_epi32(tap(n), tap(n + 1), 0xcc) : tap(n); };
    const __m256i own = __m256i(U32{0, 1, 2, 3, 4, 5, 6, 7} * 0x01010101u + 0x08000800u);
    __m256i bytes = _mm256_shuffle_epi8(pair(0), own);
    if constexpr (Taps > 2) bytes = _mm256_blend_epi16(bytes, _mm256_shuffle_epi8(pair(2), own), 0xaa);
    lanes[0] = U8(bytes);
  }
};
#else
// Four signed bytes at a time, for weights that are never -128. The data's signs move to the weights, and then no pair
// of products can saturate.
struct ByteProducts {
  static constexpr int kGroup = 4, kSteps = 1;

  template <int N>
  static __m256i data(Count<N>, const int8_t* x) {
    return _mm256_set1_epi32(load_bytes<int32_t, N>(x));
  }
  static __m256i weights(const int8_t* w) { return load_bytes<__m256i, 32>(w); }

  template <int Step>
  static I32 add(I32 sum, __m256i data, __m256i weights) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(data), _mm256_sign_epi8(weights, data));
    return WordProducts::add<Step>(sum, pairs, _mm256_set1_epi16(1));
  }
};
#endif

}  // namespace ck
}  // namespace
