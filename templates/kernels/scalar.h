// The scalar operations, for scalars and for whichever vectors the same C++ suits. None is ever undefined.
#pragma once

namespace {
namespace ck {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
constexpr bool kIsFloat = kSame<T, float> || kSame<T, double> || kSame<T, F32>;

template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr T kHighest = T(~uint64_t{0} >> (64 - 8 * sizeof(T) + kIsSigned<T>));
template <class T>
constexpr T kLowest = T(~kHighest<T>);

// The value in a type whose arithmetic wraps around.
template <class T>
auto wrapping(T x) {
  if constexpr (kIsFloat<T>) {
    return x;
  } else if constexpr (kSame<T, I32>) {
    return U32(x);
  } else if constexpr (sizeof(T) == 8) {
    return uint64_t(x);
  } else {
    return uint32_t(x);
  }
}

// The result of a comparison. On a 32-bit processor Clang gives vectors one of long, which is not I32.
inline bool truth(bool x) { return x; }
template <class Mask>
I32 truth(Mask x) {
  return I32(x);
}

// clang-format off
template <class T> T add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <class T> T subtract(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <class T> T multiply(T a, T b) { return T(wrapping(a) * wrapping(b)); }
template <class T> T negate(T x) { return T(-wrapping(x)); }
template <class T> auto less(T a, T b) { return truth(a < b); }
template <class T> auto less_equal(T a, T b) { return truth(a <= b); }
template <class T> auto equal(T a, T b) { return truth(a == b); }
template <class T> T bit_and(T a, T b) { return T(a & b); }
template <class T> T bit_or(T a, T b) { return T(a | b); }
template <class T> T bit_xor(T a, T b) { return T(a ^ b); }
template <class Condition, class T> T select(Condition condition, T a, T b) { return condition ? a : b; }
// All four keep a NaN. The bound of the first two is never one.
template <class T> T at_least(T x, T bound) { return x < bound ? bound : x; }
template <class T> T at_most(T x, T bound) { return bound < x ? bound : x; }
template <class T> T max(T a, T b) { return equal(b, b) ? at_least(a, b) : b; }
template <class T> T min(T a, T b) { return equal(b, b) ? at_most(a, b) : b; }
// clang-format on

template <class T>
T abs(T x) {
  return less(x, T{}) ? negate(x) : x;
}
inline float abs(float x) { return __builtin_fabsf(x); }
inline double abs(double x) { return __builtin_fabs(x); }

// Integers truncate. Division by zero gives 0, and the lowest value over -1 wraps.
template <class T>
T divide(T a, T b) {
  if constexpr (!kIsFloat<T>) {
    if (b == 0) return 0;
    if (kIsSigned<T> && b == T(-1)) return negate(a);
  }
  return T(a / b);
}

template <class T>
T fmod(T a, T b) {
  return b == 0 ? T(0) : subtract(a, multiply(divide(a, b), b));
}

template <class T>
T shift_left(T x, T bits) {
  return T(wrapping(x) << wrapping(bits & 31));
}

template <class T>
T shift_right(T x, T bits) {
  return x >> (bits & 31);
}

inline int32_t leading_zeros(int32_t x) { return x == 0 ? 32 : __builtin_clz(uint32_t(x)); }

// a * b / 2^31, with ties up. The two must not both be the lowest value.
inline int32_t high_multiply(int32_t a, int32_t b) { return int32_t((int64_t{a} * b + (1 << 30)) >> 31); }

inline int32_t upper_product(int32_t a, int32_t b) { return int32_t(uint64_t{uint32_t(a)} * uint32_t(b) >> 32); }

// A float becomes an integer by truncating and saturating, and NaN becomes 0. Integers wrap.
template <class To, class From>
To convert(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool>) {
    if (!equal(x, x)) return 0;
    if (x >= From(kHighest<To>)) return kHighest<To>;
    if (x <= From(kLowest<To>)) return kLowest<To>;
  }
  return To(x);
}

// The same bits, as another type of that size. A vector holds an integer of any size in a whole lane.
template <class To, class From>
auto reinterpret(From x) {
  if constexpr (kSame<From, F32>) {
    return I32(x);
  } else if constexpr (kSame<From, I32> && kSame<To, float>) {
    return F32(x);
  } else if constexpr (kSame<From, I32>) {
    return x;
  } else {
    To same;
    __builtin_memcpy(&same, &x, sizeof same);
    return same;
  }
}

template <int Extent, class T>
Index clamp_index(T x) {
  return __builtin_expect(uint64_t(x) < uint64_t(Extent), 1) ? Index(x) : x <= T(0) ? 0 : Extent - 1;
}

}  // namespace ck
}  // namespace
