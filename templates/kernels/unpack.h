// Takes one tensor out of the several that a custom operator's C function has written, one after another.
#pragma once

#include "loops.h"

namespace {
namespace ck {

template <class T>
void unpack(Index offset, Index count, const uint64_t* words, T* y) {
  __builtin_memcpy(y, words + offset, size_t(count) * sizeof(T));
}

}  // namespace ck
}  // namespace
