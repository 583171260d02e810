// The fast Fourier transform, in Stockham's order, which needs no reversal of bits.
//
// Several rows go through it together, with their elements interleaved, so that each has a lane of the vectors. The
// runs of elements that share a root grow with each pass, so a single row fills vectors too after its first passes.
#pragma once

#include "loops.h"

namespace {
namespace ck {

template <class V>
struct Complex {
  V real, imaginary;

  Complex operator+(Complex b) const { return {real + b.real, imaginary + b.imaginary}; }
  Complex operator-(Complex b) const { return {real - b.real, imaginary - b.imaginary}; }
  template <class T>
  Complex operator*(Complex<T> b) const {
    return {real * b.real - imaginary * b.imaginary, real * b.imaginary + imaginary * b.real};
  }
};

// Complex numbers, with the real parts apart from the imaginary ones. V is a T or a vector of them.
template <class T>
struct Planes {
  T *real, *imaginary;

  template <class V>
  Complex<V> get(V, Index i) const {
    Complex<V> z;
    __builtin_memcpy(&z.real, real + i, sizeof(V));
    __builtin_memcpy(&z.imaginary, imaginary + i, sizeof(V));
    return z;
  }
  template <class V>
  void put(Index i, Complex<V> z) const {
    __builtin_memcpy(real + i, &z.real, sizeof(V));
    __builtin_memcpy(imaginary + i, &z.imaginary, sizeof(V));
  }
};

// Calls body(V{}, start) for each vector of a run, and then for each scalar that is left.
template <class T, class Body>
void along_run(Index run, Body body) {
  Index i = 0;
  if constexpr (kSame<T, float> && kLanes > 1) {
    for (; i + kLanes <= run; i += kLanes) body(F32{}, i);
  }
  for (; i < run; ++i) body(T{}, i);
}

// Turns `run` interleaved transforms of length `radix * m` into `radix * run` of length m.
template <int Length, bool Inverse, class T>
void butterflies(Index radix, Index m, Index run, const Complex<T>* roots, Planes<T> x, Planes<T> y) {
  const Index gap = m * run;
  for (Index p = 0, step = Length / (radix * m); p < m; ++p) {
    const Index from = p * run, to = radix * from, turn = p * step;
    if (Length % 4 == 0 && radix == 4) {
      const Complex<T> first = roots[turn], second = roots[2 * turn], third = roots[3 * turn];
      along_run<T>(run, [&](auto v, Index i) {
        const auto at = [&](Index j) { return x.get(v, from + j * gap + i); };
        const auto even = at(0) + at(2), odd = at(1) + at(3), across = at(0) - at(2);
        const auto up = Inverse ? at(3) - at(1) : at(1) - at(3);
        const decltype(up) turned{up.imaginary, -up.real};
        y.put(to + i, even + odd);
        y.put(to + run + i, (across + turned) * first);
        y.put(to + 2 * run + i, (even - odd) * second);
        y.put(to + 3 * run + i, (across - turned) * third);
      });
      continue;
    }
    for (Index k = 0, stride = Length / radix; k < radix; ++k) {
      along_run<T>(run, [&](auto v, Index i) {
        auto sum = x.get(v, from + i);
        for (Index j = 1, root = 0; j < radix; ++j) {
          root += k * stride - (root + k * stride >= Length ? Length : 0);
          sum = sum + x.get(v, from + j * gap + i) * roots[root];
        }
        y.put(to + k * run + i, sum * roots[k * turn]);
      });
    }
  }
}

// From the transform of real values that were taken in pairs, as `half` complex ones, finds the bins 0 to `half`.
template <class T>
void untangle(Index half, Index run, const Complex<T>* roots, Planes<T> x, Planes<T> y) {
  for (Index k = 0; k <= half; ++k) {
    const Index own = k < half ? k * run : 0, mirror = k > 0 ? (half - k) * run : 0;
    along_run<T>(run, [&](auto v, Index i) {
      const auto a = x.get(v, own + i), b = x.get(v, mirror + i);
      const decltype(a) even{(a.real + b.real) * T(0.5), (a.imaginary - b.imaginary) * T(0.5)};
      const decltype(a) odd{(a.imaginary + b.imaginary) * T(0.5), (b.real - a.real) * T(0.5)};
      y.put(k * run + i, even + odd * roots[k]);
    });
  }
}

// Gives the first `bins` of the unscaled transform of each row, whose elements have one part or two. `table` has the
// roots of unity, in the transform's direction. `work` holds four planes, each of `together` rows and one more element.
template <int Length, int Parts, bool Inverse, class T>
void fourier(Index rows, Index bins, Index together, const T* x, const T* table, uint64_t* work, T* y) {
  constexpr bool kPaired = Parts == 1 && Length % 2 == 0;
  constexpr Index kCount = kPaired ? Length / 2 : Length;
  const auto* roots = reinterpret_cast<const Complex<T>*>(table);
  together = at_most(together, Index{kLanes});
  const Index plane = (kCount + 1) * together;
  for (Index first = 0; first < rows; first += together) {
    const Index block = at_most(together, rows - first);
    T* const planes = reinterpret_cast<T*>(work);
    Planes<T> from{planes, planes + plane}, to{planes + 2 * plane, planes + 3 * plane};
    const auto next = [&] {
      const Planes<T> spent = from;
      from = to, to = spent;
    };

    for (Index row = 0; row < block; ++row, x += Length * Parts) {
      for (Index i = 0; i < kCount; ++i) {
        from.put(i * block + row, kPaired || Parts == 2 ? Complex<T>{x[2 * i], x[2 * i + 1]} : Complex<T>{x[i], 0});
      }
    }
    for (Index length = kCount, run = block; length > 1; next()) {
      Index radix = length % 4 == 0 ? 4 : 2;
      while (length % radix != 0) ++radix;
      length /= radix;
      butterflies<Length, Inverse>(radix, length, run, roots, from, to);
      run *= radix;
    }
    if constexpr (kPaired) untangle(kCount, block, roots, from, to), next();
    for (Index row = 0; row < block; ++row) {
      for (Index k = 0; k < bins; ++k) {
        const bool is_mirrored = kPaired && k > kCount;
        const Complex<T> z = from.get(T{}, (is_mirrored ? Length - k : k) * block + row);
        *y++ = z.real, *y++ = is_mirrored ? -z.imaginary : z.imaginary;
      }
    }
  }
}

}  // namespace ck
}  // namespace
