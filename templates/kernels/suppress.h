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
  bool admit(const float* edges, float limit) {
    const float box[] = {edges[0], edges[1], edges[2], edges[3], (edges[2] - edges[0]) * (edges[3] - edges[1])};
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
// with -1. `edges` has four numbers for each box, for each `sharing` rows of scores.
// `work` holds the counts of a sort, two entries for each box, and then the picked boxes.
inline void suppress(Index rows, Index sharing, Index boxes, Index most, const float* edges, const float* scores,
                     const float* least, const float* overlap, uint64_t* work, int32_t* picks) {
  using Entry = Ranked<uint32_t>;
  uint32_t* const counts = reinterpret_cast<uint32_t*>(work);
  Entry* const found = reinterpret_cast<Entry*>(counts + kCounts<Entry>);
  const float limit = *least;
  for (Index row = 0; row < rows; ++row, scores += boxes, picks += most) {
    Index size = 0, count = 0;
    for (Index start = 0; start < boxes; start += kSkipped) {
      const Index end = at_most(start + kSkipped, boxes);
      if (end - start == kSkipped && can_skip<true>(scores + start, limit)) continue;
      for (Index i = start; i < end; ++i) {
        found[size].position = uint32_t(i);
        size += scores[i] > limit;
      }
    }
    for (Index i = 0; i < size; ++i) found[i] = ranked<true>(scores[found[i].position], found[i].position);
    const Entry* const order = radix_sort(size, found, found + boxes, counts);
    const float* const own = edges + row / sharing * 4 * boxes;
    PickedBoxes picked(reinterpret_cast<float*>(found + 2 * boxes));
    for (Index i = 0; i < size && count < most; ++i) {
      if (picked.admit(own + 4 * Index(order[i].position), *overlap)) picks[count++] = int32_t(order[i].position);
    }
    while (count < most) picks[count++] = -1;
  }
}

}  // namespace ck
}  // namespace
