// What newlib and C++ code expect of an operating system, for other people's code on a Cortex-M. It is all weak, so
// that a port's own definitions win.
#pragma once

#include "port.h"

namespace newlib {

inline char printed[256];  // the end of what the code has printed, which a failure then shows
inline size_t printed_size, heap_size;
inline void (*release)(void*);

inline void print(char byte) {
  if (printed_size == sizeof printed - 1) __builtin_memmove(printed, printed + 1, --printed_size);
  printed[printed_size++] = byte;
}

[[noreturn]] inline void crash(const char* cause) {
  static char text[64 + sizeof printed];
  char* end = text;
  const char* const parts[] = {cause, printed_size ? ", after it printed: " : "", printed};
  for (const char* part : parts) {
    while (*part) *end++ = *part++;
  }
  while (end[-1] == '\n') *--end = 0;
  crosskern_crash(text);
}

}  // namespace newlib

extern "C" {

[[gnu::weak]] int _write(int, const char* data, int size) {
  for (int i = 0; i < size; ++i) newlib::print(data[i]);
  return size;
}

[[gnu::weak]] int _read(int, char*, int) { return 0; }
[[gnu::weak]] int _open(const char*, int, int) { return -1; }
[[gnu::weak]] int _close(int) { return -1; }
[[gnu::weak]] int _lseek(int, int, int) { return -1; }
[[gnu::weak]] int _fstat(int, void*) { return -1; }
[[gnu::weak]] int _isatty(int) { return 1; }
[[gnu::weak]] int _gettimeofday(void*, void*) { return -1; }
[[gnu::weak]] int _times(void*) { return -1; }
[[gnu::weak]] int _getpid() { return 1; }
[[gnu::weak]] int _kill(int, int) { newlib::crash("abort"); }
[[gnu::weak]] void _exit(int) { newlib::crash("exit"); }
[[gnu::weak]] void _fini() {}

#ifdef CROSSKERN_EMULATED_BOARD  // only a board's own port knows where its heap may lie
extern char bss_end[], ram_end[];

[[gnu::weak]] void* _sbrk(ptrdiff_t increment) {
  static ptrdiff_t size;
  if (increment > ram_end - bss_end - size) return reinterpret_cast<void*>(-1);
  size += increment;
  if (size_t(size) > newlib::heap_size) newlib::heap_size = size;
  return bss_end + (size - increment);
}
#endif

// With these, code that uses neither exceptions nor the containers needs no C++ library.
[[gnu::weak]] void* __dso_handle;
[[gnu::weak]] int __aeabi_atexit(void*, void (*)(void*), void*) { return 0; }
[[gnu::weak]] int __cxa_guard_acquire(int* guard) { return !(*guard & 1); }
[[gnu::weak]] void __cxa_guard_release(int* guard) { *guard = 1; }
[[gnu::weak]] void __cxa_guard_abort(int*) {}
[[gnu::weak]] void __cxa_pure_virtual() { newlib::crash("a pure call"); }

}  // extern "C"

[[gnu::weak]] void* operator new(size_t size) {
  void* memory = __builtin_malloc(size ? size : 1);
  if (!memory) newlib::crash("a full heap");
  newlib::release = [](void* unwanted) { __builtin_free(unwanted); };
  return memory;
}

// A virtual destructor refers to `delete`, which must not bring a heap into a program that never calls `new`.
[[gnu::weak]] void operator delete(void* memory) noexcept {
  if (newlib::release) newlib::release(memory);
}

[[gnu::weak]] void* operator new[](size_t size) { return operator new(size); }
[[gnu::weak]] void operator delete[](void* memory) noexcept { operator delete(memory); }
[[gnu::weak]] void operator delete(void* memory, size_t) noexcept { operator delete(memory); }
[[gnu::weak]] void operator delete[](void* memory, size_t) noexcept { operator delete(memory); }
