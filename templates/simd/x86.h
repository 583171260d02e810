// The intrinsics of x86-64, up to the level that is being compiled for, and what all the levels share.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Reading all of immintrin.h takes GCC longer than compiling a small network. The parts that are used here can be
// included only under that header's name.
#if defined(__GNUC__) && !defined(__clang__) && !defined(_IMMINTRIN_H_INCLUDED)
#define _IMMINTRIN_H_INCLUDED
// clang-format off
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <fmaintrin.h>
#ifdef __AVXVNNI__
#include <avxvnniintrin.h>
#endif
#ifdef __AVX512F__
#include <avx512fintrin.h>
#include <avx512vlintrin.h>
#include <avx512bwintrin.h>
#include <avx512vlbwintrin.h>
#endif
// clang-format on
#undef _IMMINTRIN_H_INCLUDED
#else
#include <immintrin.h>
#endif

namespace {
namespace ck {

// Its stores go past the caches, which saves reading each line before it is overwritten.
inline void copy_large(char* to, const char* from, size_t bytes) {
  size_t done = -reinterpret_cast<uintptr_t>(to) % 64;
  __builtin_memcpy(to, from, done);
  for (; done + 32 <= bytes; done += 32) {
    const __m256i part = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + done));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + done), part);
  }
  _mm_sfence();
  __builtin_memcpy(to + done, from + done, bytes - done);
}

}  // namespace ck
}  // namespace
