// The runner's memory on a platform without pages. Each buffer lies between two fences of a known byte.
//
// CROSSKERN_RUNNER_MEMORY is its size. The port defines `crash`, and `guard`, which may make a fence fault instead.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace port {

[[noreturn]] void crash(const char* cause);
bool guard(void* fence);

constexpr size_t kFence = 32, kSlot = 2 * kFence;
constexpr unsigned char kPaint = 0xa5;

alignas(kSlot) inline unsigned char memory[CROSSKERN_RUNNER_MEMORY];
inline size_t allocated;
inline const unsigned char* last_guarded = memory;  // guards go to the first buffers, until there are no more

inline void* allocate(size_t size) {
  allocated += kSlot + (size + kSlot - 1) / kSlot * kSlot;
  unsigned char *end = memory + allocated, *start = end - size;
  __builtin_memset(start - kFence, kPaint, size + 2 * kFence);
  if (guard(end)) last_guarded = end;
  return start;
}

inline void check(const void* buffer, size_t size) {
  const unsigned char *start = static_cast<const unsigned char*>(buffer), *end = start + size;
  for (size_t i = 0; i < kFence; ++i) {
    if (*(start - 1 - i) != kPaint) crash("a write before the start of a buffer");
    if (end > last_guarded && end[i] != kPaint) crash("a write past the end of a buffer");
  }
}

}  // namespace port
