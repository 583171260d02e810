// x86-64 with AVX2 and FMA.
#pragma once

#include <immintrin.h>

#define CROSSKERN_LANES 8
#include "types.h"

namespace {
namespace ck {

constexpr bool kMultipliesByLane = false;

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

// vmaxps and vminps return their second operand when either is NaN.
inline F32 at_least(F32 x, F32 bound) { return _mm256_max_ps(bound, x); }
inline F32 at_most(F32 x, F32 bound) { return _mm256_min_ps(bound, x); }
inline F32 max(F32 a, F32 b) { return F32(I32(at_least(a, b)) | (b != b)); }
inline F32 min(F32 a, F32 b) { return F32(I32(at_most(a, b)) | (b != b)); }

inline F32 floor(F32 x) { return _mm256_floor_ps(x); }
inline F32 rint(F32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline F32 sqrt(F32 x) { return _mm256_sqrt_ps(x); }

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
    return _mm256_zextps128_ps256(load_half<N>(p));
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

}  // namespace ck
}  // namespace
