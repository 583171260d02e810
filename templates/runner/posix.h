// The runner's port to Linux. Include processor.h first.
#pragma once

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "streams.h"

namespace port {

// The memory ends at a page which faults, so that an access past its end is a crash and never a lucky pass.
inline void* allocate(size_t size) {
  const size_t page = size_t(sysconf(_SC_PAGESIZE)), usable = (size + page - 1) / page * page;
  char* mapped = static_cast<char*>(mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (mapped == MAP_FAILED || (usable > 0 && mprotect(mapped + page, usable, PROT_READ | PROT_WRITE) != 0)) {
    fprintf(stderr, "cannot allocate %zu bytes\n", size);
    exit(3);
  }
  return mapped + page + usable - size;
}

inline void check(const void*, size_t) {}

// Answers `--probe` with the features that the processor has, or that an emulator pretends to.
inline bool probe(int count, char** arguments) {
  if (count != 2 || strcmp(arguments[1], "--probe") != 0) return false;
  fputs("probed", replies);
  unsigned feature = 1;
  for (const char* name : processor::kNames) {
    if (processor::has(feature)) fprintf(replies, " %s", name);
    feature <<= 1;
  }
  fputs("\n", replies);
  return true;
}

}  // namespace port
