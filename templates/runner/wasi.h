// The runner's port to WASI.
#pragma once

#include "fences.h"
#include "streams.h"

namespace port {

inline void crash(const char* cause) {
  fprintf(stderr, "%s\n", cause);
  abort();
}

inline bool guard(void*) { return false; }

}  // namespace port
