// Finds the probabilities of classes from those of their pairs.
#pragma once

#include "loops.h"

namespace {
namespace ck {

// For each row's matrix Q, descends one coordinate at a time towards the p of sum 1 that minimises p'Qp.
// It stops where LIBSVM does, well short of the minimum, so a better method would give other results.
inline void couple(Index rows, Index classes, const float* q, uint64_t* work, float* p) {
  float* const slopes = reinterpret_cast<float*>(work);  // Qp
  for (Index row = 0; row < rows; ++row, q += classes * classes, p += classes) {
    for (Index i = 0; i < classes; ++i) p[i] = 1 / float(classes);
    for (int sweep = 0; sweep < 100; ++sweep) {
      float value = 0;
      for (Index i = 0; i < classes; ++i) {
        slopes[i] = 0;
        for (Index j = 0; j < classes; ++j) slopes[i] += q[i * classes + j] * p[j];
        value += p[i] * slopes[i];
      }
      bool is_far = false;
      for (Index i = 0; i < classes; ++i) is_far |= abs(slopes[i] - value) >= 0.005f / float(classes);
      if (!is_far) break;
      for (Index i = 0; i < classes; ++i) {
        const float* const own = q + i * classes;
        const float step = (value - slopes[i]) / own[i], total = 1 + step;
        p[i] += step;
        value = (value + step * (step * own[i] + 2 * slopes[i])) / total / total;
        for (Index j = 0; j < classes; ++j) {
          slopes[j] = (slopes[j] + step * own[j]) / total;
          p[j] /= total;
        }
      }
    }
  }
}

}  // namespace ck
}  // namespace
