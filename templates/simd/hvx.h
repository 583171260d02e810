// Hexagon's vector unit, in 128-byte mode, for integers.
//
// HVX has no partial load. One here reads the aligned vectors that hold its bytes, and leaves any value in the other
// lanes. So it is given only the arena and the weights, which are whole aligned vectors. Stores are exact.
#pragma once

#if !defined(__HVX__) || __HVX_LENGTH__ != 128
#error "compile this file with -mhvx -mhvx-length=128b"
#endif

#include <hexagon_protos.h>
#include <hvx_hexagon_protos.h>

#define CROSSKERN_LANES 32
#include "types.h"

// Of a pointer parameter. It lets the compiler choose aligned loads, and drop the second half of most stores.
#define CROSSKERN_ALIGNED __attribute__((align_value(128)))

namespace {
namespace ck {

// As the intrinsics take them.
typedef int Vector __attribute__((vector_size(128), aligned(128)));
typedef int Pair __attribute__((vector_size(256), aligned(128)));

constexpr int kVectorBytes = 128;
constexpr bool kMultipliesByLane = false;

// The shared kernels name it, but HVX has no floats.
template <class V>
V multiply_add(V a, V b, V c) = delete;

inline Vector low(Pair pair) { return Q6_V_lo_W(pair); }
inline Vector high(Pair pair) { return Q6_V_hi_W(pair); }

inline int offset_in_vector(const void* p) { return int(reinterpret_cast<uintptr_t>(p) % kVectorBytes); }

inline Vector* vector_around(const void* p) {
  return reinterpret_cast<Vector*>(const_cast<char*>(static_cast<const char*>(p)) - offset_in_vector(p));
}

inline Vector load_aligned(const void* p) { return *static_cast<const Vector*>(p); }

// A vector that starts with these N bytes.
template <int N>
Vector load_first(const void* p) {
  if constexpr (N == kVectorBytes) {
    return load_bytes<Vector, N>(p);
  } else {
    const Vector* last = vector_around(static_cast<const char*>(p) + N - 1);
    return Q6_V_valign_VVR(*last, *vector_around(p), offset_in_vector(p));
  }
}

// The bytes are rotated into place, and written under a mask to the one or two aligned vectors that they lie in.
template <int N>
void store_first(void* p, Vector v) {
  if constexpr (N == kVectorBytes) {
    store_bytes<N>(p, v);
  } else {
    const int offset = offset_in_vector(p);
    const Vector placed = Q6_V_vlalign_VVR(v, v, offset), none = Q6_V_vzero();
    const Vector mask = Q6_V_vand_QR(Q6_Q_vsetq_R(N), -1);
    Q6_vmem_QRIV(Q6_Q_vand_VR(Q6_V_vlalign_VVR(mask, none, offset), -1), vector_around(p), placed);
    if (offset + N > kVectorBytes) Q6_vmem_QRIV(Q6_Q_vsetq_R(offset + N), vector_around(p) + 1, placed);
  }
}

// 128 bytes as halfwords, in order.
template <class T>
Pair widened(Vector bytes) {
  return T(-1) < 0 ? Q6_Wh_vunpack_Vb(bytes) : Q6_Wuh_vunpack_Vub(bytes);
}

template <int N, class T>
I32 load_narrow(Count<N>, const T* p) {
  const Vector v = load_first<N * sizeof(T)>(p), halves = sizeof(T) == 1 ? low(widened<T>(v)) : v;
  return I32(low(T(-1) < 0 ? Q6_Ww_vunpack_Vh(halves) : Q6_Wuw_vunpack_Vuh(halves)));
}

template <int N, class T>
void store_narrow(Count<N>, T* p, I32 v) {
  const Vector words = Vector(v);
  store_first<N * sizeof(T)>(p, sizeof(T) == 1 ? Q6_Vb_vdeale_VbVb(words, words) : Q6_Vh_vpacke_VwVw(words, words));
}

template <int N>
I32 load_dense(Count<N>, const int32_t* p) {
  return I32(load_first<4 * N>(p));
}

template <int N>
void store_dense(Count<N>, int32_t* p, I32 v) {
  store_first<4 * N>(p, Vector(v));
}

template <int N>
I32 load_dense(Count<N> n, const bool* p) {
  return -load_narrow(n, reinterpret_cast<const uint8_t*>(p));
}

template <int N>
void store_dense(Count<N> n, bool* p, I32 v) {
  store_narrow(n, reinterpret_cast<uint8_t*>(p), v & 1);
}

inline I32 at_least(I32 x, I32 bound) { return I32(Q6_Vw_vmax_VwVw(Vector(x), Vector(bound))); }
inline I32 at_most(I32 x, I32 bound) { return I32(Q6_Vw_vmin_VwVw(Vector(x), Vector(bound))); }
inline I32 leading_zeros(I32 x) { return I32(Q6_Vuw_vcl0_Vuw(Vector(x))); }

// The product with b's low half, over 2^16, joins that with its high half before the one rounding.
inline I32 high_multiply(I32 a, I32 b) {
  return I32(Q6_Vw_vmpyoacc_VwVwVh_s1_rnd_sat_shift(Q6_Vw_vmpye_VwVuh(Vector(a), Vector(b)), Vector(a), Vector(b)));
}

inline U8 accumulate(U8 sum, U8 term) { return sum + term; }

inline void add_widened(uint16_t* totals, U8 bytes) {
  Vector* const sums = reinterpret_cast<Vector*>(totals);
  const Pair terms = widened<uint8_t>(Vector(bytes));
  sums[0] = Q6_Vh_vadd_VhVh(sums[0], low(terms));
  sums[1] = Q6_Vh_vadd_VhVh(sums[1], high(terms));
}

// For data or weights that need more than a byte: 32 weights times one halfword.
struct WordProducts {
  static constexpr int kGroup = 1, kSteps = 1;

  template <class T>
  static int32_t data(Count<1>, const T* x) {
    return Q6_R_combine_RlRl(*x, *x);
  }
  static I32 weights(const int16_t* w) { return load_narrow(Count<kLanes>{}, w); }

  template <int Step>
  static I32 add(I32 sum, int32_t data, I32 weights) {
    return I32(Q6_Vw_vmpyiacc_VwVwRh(Vector(sum), Vector(weights), data));
  }
};

}  // namespace ck
}  // namespace
