// The part of the runner's port that platforms with a C library share: frames go over stdin and stdout.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

namespace port {

static FILE* requests = stdin;
static FILE* replies = stdout;

inline bool receive(void* into, size_t size) { return fread(into, 1, size, requests) == size; }
inline void send(const void* data, size_t size) { fwrite(data, 1, size, replies); }
inline bool end_reply() { return fflush(replies) == 0; }

inline uint64_t* times(uint64_t count) {
  static void* room;
  free(room);
  room = count <= 1000000 ? malloc(count * sizeof(uint64_t) + 1) : nullptr;
  return static_cast<uint64_t*>(room);
}

template <class Function>
uint64_t nanoseconds(Function function) {
  timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  function();
  clock_gettime(CLOCK_MONOTONIC, &end);
  return uint64_t(int64_t{end.tv_sec - start.tv_sec} * 1000000000 + (end.tv_nsec - start.tv_nsec));
}

}  // namespace port
