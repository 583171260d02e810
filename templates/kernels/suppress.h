// Non-maximum suppression.
#pragma once

#include "ranking.h"

namespace {
namespace ck {

// The boxes that have been picked. Each group of kLanes is five vectors: their four edges, and their areas.
class PickedBoxes {
 public:
  explicit PickedBoxes(float* memory) : memory_(memory) {}

  // Adds a box, unless its intersection over union with one of them exceeds `limit`. An empty box overlaps none.
  bool admit(float top, float left, float bottom, float right, float limit) {
    const float box[] = {top, left, bottom, right, (bottom - top) * (right - left)};
    if (!(box[4] > 0)) return true;
    for (const float* group = memory_; group < memory_ + 5 * count_; group += 5 * kLanes) {
      const auto part = [&](int n) { return load(Count<kLanes>{}, group + n * kLanes); };
      const auto side = [&](int n) {
        return at_least(at_most(part(n + 2), splat(box[n + 2])) - at_least(part(n), splat(box[n])), F32{});
      };
      const F32 shared = side(0) * side(1);
      if (any_lane(less(splat(limit), divide(shared, splat(box[4]) + part(4) - shared)))) return false;
    }
    const Index lane = count_++ % kLanes;
    float* const group = memory_ + 5 * (count_ - 1 - lane);
    for (int n = 0; n < 5; ++n) {
      if (lane == 0) store(Count<kLanes>{}, group + n * kLanes, F32{});
      group[n * kLanes + lane] = box[n];
    }
    return true;
  }

 private:
  float* memory_;
  Index count_ = 0;
};

// For each row of scores, picks up to `most` of the boxes that score above `*least`, best first, and fills the rest
// with -1. `edges` has the four rows of edges of the boxes, for each `sharing` rows of scores.
// `work` holds an entry for each box, and then the picked boxes.
inline void suppress(Index rows, Index sharing, Index boxes, Index most, const float* edges, const float* scores,
                     const float* least, const float* overlap, uint64_t* work, int32_t* picks) {
  auto* heap = reinterpret_cast<Ranked<uint32_t>*>(work);
  for (Index row = 0; row < rows; ++row, scores += boxes, picks += most) {
    Index left = 0, count = 0;
    for (Index start = 0; start < boxes; start += kSkipped) {
      const Index end = at_most(start + kSkipped, boxes);
      if (end - start == kSkipped && can_skip<true>(scores + start, *least)) continue;
      for (Index i = start; i < end; ++i) {
        if (scores[i] > *least) heap[left++] = ranked<false>(scores[i], boxes - i);  // the first of equals is on top
      }
    }
    make_heap(heap, left);
    PickedBoxes picked(reinterpret_cast<float*>(work + boxes));
    for (; left > 0 && count < most; --left) {
      const Index box = boxes - Index(pop_heap(heap, left).position);
      const float* own = edges + row / sharing * 4 * boxes + box;
      if (picked.admit(own[0], own[boxes], own[2 * boxes], own[3 * boxes], *overlap)) picks[count++] = int32_t(box);
    }
    while (count < most) picks[count++] = -1;
  }
}

}  // namespace ck
}  // namespace
