// The runner's port to a processor without an operating system. The board's own part is declared in port.h.
//
// A serial line can lose or invent bytes, a board can reset, and flashing can fail in silence. So a session starts with
// a handshake, and each reply is checked:
//
// - The runner sends its greeting when it starts, and again for each kAsk. It answers kBegin with kReady.
// - Frames follow, one request at a time. After each reply comes the CRC-32 of all the frames so far, in both
//   directions, as four bytes with the lowest first.
// - A crash is a reply with the status 4 and its cause.
#pragma once

#include "fences.h"
#include "port.h"

#pragma weak crosskern_port_start_timer
#pragma weak crosskern_port_stop_timer
#pragma weak crosskern_port_guard

namespace port {

// crosskern replaces the dots with a digest of the program, to know that the board runs this one.
alignas(4) inline const char kGreeting[] = "\n<crosskern runner ................>\n";
constexpr char kReady[] = "<ready>\n", kAsk = 5, kBegin = 2;
constexpr uint64_t kCrashed = 4, kMaxRepeats = 32;

inline uint32_t checksum = ~uint32_t{0};

inline void add_to_checksum(const void* data, size_t size) {
  uint32_t crc = checksum;
  for (size_t i = 0; i < size; ++i) {
    crc ^= static_cast<const unsigned char*>(data)[i];
#pragma GCC unroll 8
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (0xedb88320 & -(crc & 1));
  }
  checksum = crc;
}

inline void await_session() {
  for (char byte = kAsk; byte != kBegin; crosskern_port_read(&byte, 1)) {
    const char* volatile greeting = kGreeting;  // the compiler must not copy its bytes into the code
    if (byte == kAsk) crosskern_port_write(greeting, sizeof kGreeting - 1);
  }
  crosskern_port_write(kReady, sizeof kReady - 1);
}

inline bool receive(void* into, size_t size) {
  if (size) crosskern_port_read(into, size);
  add_to_checksum(into, size);
  return true;
}

inline void send(const void* data, size_t size) {
  add_to_checksum(data, size);
  if (size) crosskern_port_write(data, size);
}

inline bool end_reply() {
  const uint32_t crc = ~checksum;
  crosskern_port_write(&crc, sizeof crc);
  return true;
}

inline void crash(const char* cause) {
  const size_t size = __builtin_strlen(cause);
  const uint64_t head[] = {sizeof kCrashed + size, kCrashed};
  send(head, sizeof head);
  send(cause, size);
  end_reply();
  for (char unwanted;;) crosskern_port_read(&unwanted, 1);
}

inline bool guard(void* fence) { return crosskern_port_guard && crosskern_port_guard(fence); }

inline uint64_t* times(uint64_t count) {
  static uint64_t room[kMaxRepeats];
  return count <= kMaxRepeats ? room : nullptr;
}

// It is 0 on a board without a timer.
template <class Function>
uint64_t nanoseconds(Function function) {
  const bool has_timer = crosskern_port_start_timer && crosskern_port_stop_timer;
  if (has_timer) crosskern_port_start_timer();
  function();
  return has_timer ? crosskern_port_stop_timer() : 0;
}

}  // namespace port

void crosskern_crash(const char* cause) { port::crash(cause); }
