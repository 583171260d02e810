// What the two ways to launch an Ascend kernel share: ascend_device.h, and ascend_cpu.h.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace {
namespace ascend {

enum class Use { constant, read, write };

// The bytes of a buffer that a kernel touches.
struct Operand {
  const void* memory;  // the host's
  size_t offset, size;
  size_t device_offset;
  Use use;
  bool is_shared;  // the host uses it too

  char* on_host() const { return const_cast<char*>(static_cast<const char*>(memory)) + offset; }
};

// The device's memory, as one block.
struct Layout {
  size_t size;
  const void* weights;
  size_t weights_offset, weights_size;
};

}  // namespace ascend
}  // namespace
