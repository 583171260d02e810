// Winograd's convolution. A patch of data is evaluated at a few points, `dot` multiplies it with the weights at each
// point, and the products are interpolated to a tile of outputs. The points are 0, ±1 and infinity; or 0, ±a, ±b and
// infinity; or 0, ±a, ±b, ±1 and infinity. lowering/winograd.py transforms the weights to match.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// One axis of a tile, with the stride of what is read along it.
template <int Points, int Window, int Stride>
struct Along {
  static constexpr int kPoints = Points, kWindow = Window, kStride = Stride;
};

// These points keep the rounding error near twice that of a plain sum; ±1 and ±2 would give five times.
struct FloatPoints {
  using V = F32;
  static constexpr float kA = 0.625f, kB = 1.5f, kLast = 1;

  static V read(F32 x) { return x; }
  static V times(V x, float factor) { return factor == 1 ? x : multiply(x, splat(factor)); }
  static V times_plus(V x, float factor, V y) { return factor == 1 ? add(x, y) : multiply_add(x, splat(factor), y); }
  static V plus(V x, V y) { return add(x, y); }
  static V minus(V x, V y) { return subtract(x, y); }
  template <int, int>
  static F32 result(V x) {
    return x;
  }
  static F32 value(V x) { return x; }
};

// For a window along one axis alone.
struct EightPoints : FloatPoints {
  static constexpr float kA = 0.5f, kB = 2;
};

// The weights are scaled to be whole, by 2 for an axis of four points and by 24 for one of six. Sums wrap, so
// multiplying by the inverse of 3 modulo 2^32 divides exactly. The generator checks that the powers of two fit.
struct IntegerPoints {
  using V = U32;
  static constexpr int kA = 1, kB = 2, kLast = 2;

  static V read(I32 x) { return V(x); }
  static V times(V x, int factor) { return x * uint32_t(factor); }
  static V times_plus(V x, int factor, V y) { return factor < 0 ? y - times(x, -factor) : y + times(x, factor); }
  static V plus(V x, V y) { return x + y; }
  static V minus(V x, V y) { return x - y; }
  template <int Y, int X>
  static I32 result(V x) {
    constexpr uint32_t kThird = 0xaaaaaaab;
    constexpr int kBits = (Y > 1 ? Y - 3 : 0) + (X > 1 ? X - 3 : 0);
    return I32(x * ((Y == 6 ? kThird : 1) * (X == 6 ? kThird : 1))) >> kBits;
  }
  static I32 value(V x) { return I32(x); }
};

template <class P, int N, class V>
void evaluate(V (&d)[N]) {
  if constexpr (N == 4) {
    const V d1 = d[1], d2 = d[2];
    d[0] = P::minus(d2, d[0]), d[1] = P::plus(d2, d1), d[2] = P::minus(d2, d1), d[3] = P::minus(d[3], d1);
  } else if constexpr (N == 6) {
    constexpr auto kAA = P::kA * P::kA, kBB = P::kB * P::kB;
    const V even_a = P::times_plus(d[2], -kBB, d[4]), odd_a = P::times_plus(d[1], -kBB, d[3]);
    const V even_b = P::times_plus(d[2], -kAA, d[4]), odd_b = P::times_plus(d[1], -kAA, d[3]);
    d[0] = P::times_plus(P::times_plus(d[0], -kBB, d[2]), -kAA, even_a);
    d[5] = P::times_plus(odd_a, -kAA, P::times_plus(d[3], -kBB, d[5]));
    d[1] = P::times_plus(odd_a, P::kA, even_a), d[2] = P::times_plus(odd_a, -P::kA, even_a);
    d[3] = P::times_plus(odd_b, P::kB, even_b), d[4] = P::times_plus(odd_b, -P::kB, even_b);
  } else if constexpr (N == 8) {  // the factor x^2 - 1 leaves the six other points
    constexpr auto kSum = P::kA * P::kA + P::kB * P::kB, kProduct = P::kA * P::kA * P::kB * P::kB;
    const V even = P::times_plus(d[2], kProduct, P::times_plus(d[4], -kSum, d[6]));
    const V odd = P::times_plus(d[1], kProduct, P::times_plus(d[3], -kSum, d[5]));
    V six[6];
#pragma GCC unroll 8
    for (int i = 0; i < 6; ++i) six[i] = P::minus(d[i + 2], d[i]);
    evaluate<P>(six);
#pragma GCC unroll 8
    for (int i = 0; i < 5; ++i) d[i] = six[i];
    d[5] = P::plus(even, odd), d[6] = P::minus(even, odd), d[7] = six[5];
  }
}

// The outputs take the first places.
template <class P, int Outputs, int N, class V>
void interpolate(V (&m)[N]) {
  if constexpr (N > 1) {
    const V a[] = {P::plus(m[1], m[2]), P::minus(m[1], m[2])}, last = m[N - 1];
    if constexpr (N == 4) {
      m[0] = P::plus(m[0], a[0]), m[1] = a[1], m[2] = a[0];
      m[Outputs - 1] = P::plus(m[Outputs - 1], last);
    } else {
      const V b[] = {P::plus(m[3], m[4]), P::minus(m[3], m[4])};
      [[maybe_unused]] const V ones[] = {P::plus(m[N - 3], m[N - 2]), P::minus(m[N - 3], m[N - 2])};
      auto power_a = P::kA, power_b = P::kB;
      m[0] = P::plus(P::plus(a[0], b[0]), m[0]);
#pragma GCC unroll 8
      for (int i = 1; i < Outputs; ++i, power_a *= P::kA, power_b *= P::kB) {
        m[i] = P::times_plus(b[i % 2], power_b, P::times(a[i % 2], power_a));
      }
      if constexpr (N == 8) {
#pragma GCC unroll 8
        for (int i = 0; i < Outputs; ++i) m[i] = P::plus(m[i], ones[i % 2]);
      }
      m[Outputs - 1] = P::times_plus(last, P::kLast, m[Outputs - 1]);
    }
  }
}

// Both transforms go down the columns first. They finish a row only when `each` hands it on, to spare registers.
template <class P, class Y, class X, int Channels>
struct Evaluated {
  typename P::V rows[Y::kPoints][X::kPoints];

  template <class Store>
  void each(Index point, Index channel, Store store) {
#pragma GCC unroll 8
    for (int i = 0; i < Y::kPoints; ++i) {
      evaluate<P>(rows[i]);
#pragma GCC unroll 8
      for (int j = 0; j < X::kPoints; ++j) {
        store(point + i * X::kPoints + j, channel, Count<Channels>{}, P::value(rows[i][j]));
      }
    }
  }
};

// The data for Rows by Columns outputs. A tile at the edge gets zeros for the rest.
template <class P, class Y, class X, int Rows, int Columns, int Channels, class T>
Evaluated<P, Y, X, Channels> winograd_input(Count<Rows>, Count<Columns>, Count<Channels> lanes, const T* data) {
  Evaluated<P, Y, X, Channels> tile;
#pragma GCC unroll 8
  for (int j = 0; j < X::kPoints; ++j) {
    typename P::V column[Y::kPoints] = {};
    if (j < Columns + X::kWindow - 1) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows + Y::kWindow - 1; ++i) {
        column[i] = P::read(load(lanes, data + i * Y::kStride + j * X::kStride));
      }
      evaluate<P>(column);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Y::kPoints; ++i) tile.rows[i][j] = column[i];
  }
  return tile;
}

template <class P, class Y, class X, int Rows, int Columns, int Channels>
struct Interpolated {
  typename P::V values[Rows][X::kPoints];

  template <int Fewer>
  using Part = Interpolated<P, Y, X, Fewer, Columns, Channels>;

  template <class Epilogue>
  void each(Index row, Index column, Index channel, Epilogue epilogue) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      interpolate<P, X::kPoints - X::kWindow + 1>(values[i]);
#pragma GCC unroll 8
      for (int j = 0; j < Columns; ++j) {
        const auto result = P::template result<Y::kPoints, X::kPoints>(values[i][j]);
        epilogue(row + i, column + j, channel, Count<Channels>{}, result);
      }
    }
  }
};

template <class P, class Y, class X, int Rows, int Columns, int Channels, class T>
auto winograd_output(Count<Rows>, Count<Columns>, Count<Channels> lanes, const T* products) {
  Interpolated<P, Y, X, Rows, Columns, Channels> tile;
#pragma GCC unroll 8
  for (int j = 0; j < X::kPoints; ++j) {
    typename P::V column[Y::kPoints];
#pragma GCC unroll 8
    for (int i = 0; i < Y::kPoints; ++i) column[i] = P::read(load(lanes, products + i * Y::kStride + j * X::kStride));
    interpolate<P, Y::kPoints - Y::kWindow + 1>(column);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) tile.values[i][j] = column[i];
  }
  return tile;
}

}  // namespace ck
}  // namespace
