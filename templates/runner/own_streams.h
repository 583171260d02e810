// Gives the frames streams of their own, so that what other people's code prints goes to the log.
#pragma once

#include <unistd.h>

#include "streams.h"

#ifdef __wasi__
#include <sys/uio.h>
#include <wasi/api.h>

// WASI cannot copy a descriptor. So these replace the C library's, and only this made-up one reaches stdout.
constexpr int kReplies = 1000;

extern "C" ssize_t writev(int stream, const iovec* parts, int count) {
  size_t written;
  const int actual = stream == kReplies ? STDOUT_FILENO : stream == STDOUT_FILENO ? STDERR_FILENO : stream;
  return __wasi_fd_write(actual, reinterpret_cast<const __wasi_ciovec_t*>(parts), count, &written) ? -1 : written;
}

extern "C" ssize_t write(int stream, const void* data, size_t size) {
  const iovec part = {const_cast<void*>(data), size};
  return writev(stream, &part, 1);
}
#endif

namespace port {

inline void take_streams() {
#ifdef __wasi__
  if (!(replies = fdopen(kReplies, "wb"))) exit(3);
#else
  requests = fdopen(dup(STDIN_FILENO), "rb");
  replies = fdopen(dup(STDOUT_FILENO), "wb");
  if (!requests || !replies || !freopen("/dev/null", "rb", stdin) || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) exit(3);
#endif
  setvbuf(stdout, nullptr, _IONBF, 0);
}

}  // namespace port
