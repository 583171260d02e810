// Launches Ascend kernels on device 0, through CANN's runtime.
//
// The device has its own arena and a copy of the weights. What the host uses too is copied in before each kernel that
// touches it, and out after each that writes it. Runs take turns, since they share that memory.
#pragma once

#include <acl/acl.h>
#include <pthread.h>
#include <stdio.h>

#include "ascend.h"

// From CANN's rt.h, which lies in another folder in each release.
extern "C" {
struct crosskern_device_binary {
  uint32_t magic, version;
  const void* data;
  uint64_t length;
};
int32_t rtDevBinaryRegister(const crosskern_device_binary* binary, void** handle);
int32_t rtFunctionRegister(void* handle, const void* stub, const char* stub_name, const void* name, uint32_t mode);
int32_t rtGetC2cCtrlAddr(uint64_t* address, uint32_t* length);
int32_t rtKernelLaunch(const void* stub, uint32_t blocks, void* arguments, uint32_t size, void* shared, void* stream);
}

namespace {
namespace ascend {

enum class Magic : uint32_t { cube = 0x43554245, vector = 0x41415246 };  // RT_DEV_BINARY_MAGIC_ELF and its _AIVEC

struct Kernel {
  const char* name;
  const char *begin, *end;
  Magic magic;
  uint32_t blocks;
  bool is_registered;
};

struct Device {
  aclrtContext context, callers_context;
  aclrtStream stream;
  char* memory;
  uint64_t ffts;  // the address that cores signal each other through, which every kernel takes
  bool is_ready, is_whole_run;
} device;

pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
thread_local char error[1024];

inline bool succeeded(int status, const char* call, const char* kernel = "the model") {
  if (status == ACL_SUCCESS) return true;
  const char* text = aclGetRecentErrMsg();
  snprintf(error, sizeof error, "on Ascend device 0, %s failed for %s with status %d%s%s", call, kernel, status,
           text ? ": " : "", text ? text : "");
  return false;
}

inline bool copy(void* to, const void* from, size_t size, aclrtMemcpyKind kind) {
  return size == 0 || succeeded(aclrtMemcpy(to, size, from, size, kind), "aclrtMemcpy");
}

inline bool synchronise(const char* kernel) {
  return succeeded(aclrtSynchronizeStream(device.stream), "aclrtSynchronizeStream", kernel);
}

// What this takes is kept until the process ends. After a failure, the next run goes on from there.
inline bool open(const Layout& layout) {
  if (!device.context) {
    const aclError status = aclInit(nullptr);
    if (status != ACL_ERROR_REPEAT_INITIALIZE && !succeeded(status, "aclInit")) return false;
    if (!succeeded(aclrtCreateContext(&device.context, 0), "aclrtCreateContext")) return false;
  }
  if (!succeeded(aclrtSetCurrentContext(device.context), "aclrtSetCurrentContext")) return false;
  if (device.is_ready) return true;
  if (!device.stream && !succeeded(aclrtCreateStream(&device.stream), "aclrtCreateStream")) return false;
  if (!device.memory) {
    void* memory = nullptr;
    if (!succeeded(aclrtMalloc(&memory, layout.size, ACL_MEM_MALLOC_HUGE_FIRST), "aclrtMalloc")) return false;
    device.memory = static_cast<char*>(memory);
  }
  uint32_t length = 0;
  device.is_ready =
      succeeded(rtGetC2cCtrlAddr(&device.ffts, &length), "rtGetC2cCtrlAddr") &&
      copy(device.memory + layout.weights_offset, layout.weights, layout.weights_size, ACL_MEMCPY_HOST_TO_DEVICE);
  return device.is_ready;
}

// `end` must follow, even if this fails. In a part of a run the caller may look at the arena, so all of it is shared.
inline bool begin(const Layout& layout, bool is_whole_run) {
  pthread_mutex_lock(&turn);
  device.is_whole_run = is_whole_run;
  if (aclrtGetCurrentContext(&device.callers_context) != ACL_SUCCESS) device.callers_context = nullptr;
  return open(layout);
}

inline bool end() {
  const bool is_done = device.is_ready && synchronise("the last kernels");
  if (device.callers_context) aclrtSetCurrentContext(device.callers_context);
  pthread_mutex_unlock(&turn);
  return is_done;
}

inline bool is_registered(Kernel& kernel) {
  if (kernel.is_registered) return true;
  const crosskern_device_binary binary = {uint32_t(kernel.magic), 0, kernel.begin, uint64_t(kernel.end - kernel.begin)};
  char unique[256];  // two libraries may have kernels of one name
  snprintf(unique, sizeof unique, "%p_%s", static_cast<void*>(&kernel), kernel.name);
  void* handle = nullptr;
  kernel.is_registered =
      succeeded(rtDevBinaryRegister(&binary, &handle), "rtDevBinaryRegister", kernel.name) &&
      succeeded(rtFunctionRegister(handle, &kernel, unique, kernel.name, 0), "rtFunctionRegister", kernel.name);
  return kernel.is_registered;
}

// A copy does not wait for the stream by itself.
inline bool exchange(const Kernel& kernel, const Operand& x, bool is_after) {
  if (x.use == Use::constant || (device.is_whole_run && !x.is_shared) || (is_after && x.use != Use::write)) return true;
  char* on_device = device.memory + x.device_offset;
  return synchronise(kernel.name) && (is_after ? copy(x.on_host(), on_device, x.size, ACL_MEMCPY_DEVICE_TO_HOST)
                                               : copy(on_device, x.on_host(), x.size, ACL_MEMCPY_HOST_TO_DEVICE));
}

template <size_t kCount>
bool launch(Kernel& kernel, const Operand (&operands)[kCount]) {
  struct {
    uint64_t ffts;
    void *lock, *workspace, *operands[kCount];
    uint32_t blocks[3], padding;
  } arguments = {device.ffts, nullptr, nullptr, {}, {kernel.blocks, 1, 1}, 0};
  if (!is_registered(kernel)) return false;
  for (size_t i = 0; i < kCount; ++i) {
    arguments.operands[i] = device.memory + operands[i].device_offset;
    if (!exchange(kernel, operands[i], false)) return false;
  }
  const int32_t status = rtKernelLaunch(&kernel, kernel.blocks, &arguments, sizeof arguments, nullptr, device.stream);
  if (!succeeded(status, "rtKernelLaunch", kernel.name)) return false;
  for (const Operand& x : operands) {
    if (!exchange(kernel, x, true)) return false;
  }
  return true;
}

}  // namespace ascend
}  // namespace

#define CROSSKERN_KERNEL(name, unit, blocks, count)                                 \
  extern "C" [[gnu::visibility("hidden")]] const char name##_begin[], name##_end[]; \
  static ascend::Kernel name##_kernel = {#name, name##_begin, name##_end, ascend::Magic::unit, blocks, false};
