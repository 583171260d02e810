// Runs Ascend kernels that were lowered to the CPU, one core's share after another, in the host's own memory.
#pragma once

#include <string.h>

#include <type_traits>
#include <utility>

#include "ascend.h"

namespace {
namespace ascend {

// MLIR's descriptor of a memref of one dimension. Kernels read only its pointers.
struct Memref {
  void *allocated, *aligned;
  int64_t offset, size, stride;
};

template <size_t>
using Pointer = const void*;  // to a `Memref`

template <size_t... kIndex>
auto entry_with(std::index_sequence<kIndex...>) -> void (*)(Pointer<kIndex>..., int, int, int, int, int, int);

// A kernel's function. The lock and the workspace come before its operands.
template <size_t kCount>
using Entry = std::remove_pointer_t<decltype(entry_with(std::make_index_sequence<2 + kCount>()))>;

template <size_t kCount>
struct Kernel {
  Entry<kCount>* entry;
  int blocks;
};

template <size_t kCount, size_t... kIndex>
void call(const Kernel<kCount>& kernel, const Operand* operands, std::index_sequence<kIndex...>) {
  const Memref none = {}, memrefs[] = {{operands[kIndex].on_host(), operands[kIndex].on_host(), 0, 0, 1}...};
  for (int block = 0; block < kernel.blocks; ++block) {
    kernel.entry(&none, &none, &memrefs[kIndex]..., kernel.blocks, 1, 1, block, 0, 0);
  }
}

template <size_t kCount>
bool launch(const Kernel<kCount>& kernel, const Operand (&operands)[kCount]) {
  call(kernel, operands, std::make_index_sequence<kCount>());
  return true;
}

inline bool begin(const Layout&, bool) { return true; }
inline bool end() { return true; }
constexpr const char* error = "no error";

}  // namespace ascend
}  // namespace

#define CROSSKERN_KERNEL(name, unit, blocks, count)    \
  extern "C" ascend::Entry<count> _mlir_ciface_##name; \
  static const ascend::Kernel<count> name##_kernel = {_mlir_ciface_##name, blocks};

// What MLIR calls for a copy between strided tiles, which have one or two dimensions here.
struct crosskern_tile {
  int64_t rank;
  struct Descriptor {
    char *allocated, *aligned;
    int64_t offset;
    int64_t sizes_and_strides[4];
  } const* descriptor;

  int64_t size(int64_t axis) const { return axis < 0 ? 1 : descriptor->sizes_and_strides[axis]; }
  int64_t stride(int64_t axis) const { return axis < 0 ? 0 : descriptor->sizes_and_strides[rank + axis]; }
  char* at(int64_t row, int64_t lane, int64_t bytes) const {
    return descriptor->aligned + bytes * (descriptor->offset + row * stride(rank - 2) + lane * stride(rank - 1));
  }
};

extern "C" [[gnu::weak, gnu::visibility("hidden")]] void memrefCopy(int64_t bytes, const crosskern_tile* from,
                                                                    const crosskern_tile* to) {
  const int64_t last = from->rank - 1, lanes = from->size(last);
  const int64_t run = from->stride(last) == 1 && to->stride(last) == 1 ? lanes : 1;
  for (int64_t row = 0; row < from->size(last - 1); ++row) {
    for (int64_t lane = 0; lane < lanes; lane += run) {
      memcpy(to->at(row, lane, bytes), from->at(row, lane, bytes), size_t(run * bytes));
    }
  }
}
