// Integer products for a target that multiplies a vector of weights by one element of data. Include it last.
#pragma once

namespace {
namespace ck {

struct WordProducts {
  static constexpr int kGroup = 1, kSteps = 1;

  template <class T>
  static int32_t data(Count<1>, const T* x) {
    return *x;
  }
  static I32 weights(const int16_t* w) { return load_narrow(Count<kLanes>{}, w); }
  template <int Offset>
  static I32 widened(const int8_t* w) {
    return load_narrow(Count<kLanes>{}, w) + Offset;
  }

  template <int Step>
  static I32 add(I32 sum, int32_t data, I32 weights) {
    return add_product(sum, data - I32{}, weights);
  }
};

}  // namespace ck
}  // namespace
