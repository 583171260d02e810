// Non-maximum suppression, hard or soft, that takes equal scores in LiteRT's order.
#pragma once

#include "loops.h"

namespace {
namespace ck {

struct Rival {
  float score;
  int32_t place;
  int32_t compared;  // with so many of the picks
};

// A binary heap with the best score on top. It moves equal scores as the priority queue of libstdc++ does.
class Rivals {
 public:
  // The first `size` entries of the memory are its members, in any order.
  explicit Rivals(Rival* memory, Index size = 0) : heap_(memory), size_(size) {
    for (Index n = size / 2 - 1; n >= 0; --n) replace(n, heap_[n]);
  }

  Index size() const { return size_; }

  void add(Rival rival) { raise(size_++, 0, rival); }

  Rival take_best() {
    const Rival best = heap_[0];
    replace(0, heap_[--size_]);
    return best;
  }

  // Puts a rival in place of the entry at `top`, and restores the order below it.
  void replace(Index top, Rival rival) {
    Index gap = top;
    for (Index child = 2 * top + 1; child < size_; gap = child, child = 2 * gap + 1) {
      child += child + 1 < size_ && heap_[child + 1].score >= heap_[child].score;
      heap_[gap] = heap_[child];
    }
    raise(gap, top, rival);
  }

 private:
  void raise(Index gap, Index top, Rival rival) {
    for (; gap > top && heap_[(gap - 1) / 2].score < rival.score; gap = (gap - 1) / 2)
      heap_[gap] = heap_[(gap - 1) / 2];
    heap_[gap] = rival;
  }

  Rival* heap_;
  Index size_;
};

// The positions of the `k` highest scores in each row, best first. Equal ones come as from libstdc++'s partial_sort.
inline void best_queued(Index rows, Index extent, Index k, const float* scores, uint64_t* work, int32_t* places) {
  Rival* const worst = reinterpret_cast<Rival*>(work);
  for (Index row = 0; row < rows; ++row, scores += extent, places += k) {
    for (Index n = 0; n < k; ++n) worst[n] = {-scores[n], int32_t(n), 0};
    Rivals rivals(worst, k);
    for (Index n = k; n < extent; ++n) {
      if (-scores[n] < worst->score) rivals.replace(0, {-scores[n], int32_t(n), 0});
    }
    for (Index n = k - 1; n >= 0; --n) places[n] = rivals.take_best().place;
  }
}

// Intersection over union, which is 0 if a box is empty.
inline float overlap_of(const float* a, const float* b) {
  const auto area = [](const float* box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const auto side = [&](int n) {
    const float length = (a[n + 2] < b[n + 2] ? a[n + 2] : b[n + 2]) - (a[n] > b[n] ? a[n] : b[n]);
    return length > 0 ? length : 0.0f;
  };
  const float shared = side(0) * side(1);
  return area(a) <= 0 || area(b) <= 0 ? 0.0f : shared / (area(a) + area(b) - shared);
}

// Writes `most` positions of boxes, as floats, and then their scores, which are minus infinity after the last pick.
// `settings` has the score to exceed, the overlap that drops a box, and the factor of a soft suppression's exponent.
inline void suppress_queued(Index boxes, Index most, const float* edges, const float* scores, const float* settings,
                            uint64_t* work, float* picks) {
  const float least = settings[0], limit = settings[1], decay = settings[2];
  Rivals rivals(reinterpret_cast<Rival*>(work));
  for (Index box = 0; box < boxes; ++box) {
    if (scores[box] > least) rivals.add({scores[box], int32_t(box), 0});
  }
  Index count = 0;
  for (const Index due = rivals.size() < most ? rivals.size() : most; count < due && rivals.size();) {
    const Rival best = rivals.take_best();
    float score = best.score;
    for (Index n = count - 1; n >= best.compared && score > least; --n) {
      const float overlap = overlap_of(edges + 4 * Index(best.place), edges + 4 * Index(picks[n]));
      if (overlap >= limit) {
        score = least;
      } else if (decay < 0) {
        score *= __builtin_expf(decay * overlap * overlap);
      }
    }
    // A pick goes back too. It then drops itself, unless it is empty.
    if (score > least) rivals.add({score, best.place, int32_t(count)});
    if (score == best.score) {
      picks[count] = float(best.place);
      picks[most + count++] = score;
    }
  }
  for (; count < most; ++count) {
    picks[count] = 0;
    picks[most + count] = -__builtin_inff();
  }
}

}  // namespace ck
}  // namespace
