// The runner's port to the Cortex-M boards of qemu: start-up, semihosting, a timer, guards, and the causes of faults.
#include "port.h"

// From the linker script.
extern "C" char stack_bottom[], stack_top[], handler_stack_top[], ram_end[];
extern "C" char data_image[], data_start[], data_end[], bss_start[], bss_end[];

namespace {

volatile uint32_t& system_register(uintptr_t address) { return *reinterpret_cast<volatile uint32_t*>(address); }
uint32_t address_of(const void* memory) { return reinterpret_cast<uintptr_t>(memory); }

enum : uintptr_t {
  kTickControl = 0xe000e010,
  kTickReload = 0xe000e014,
  kTickValue = 0xe000e018,
  kFaultStatus = 0xe000ed28,
  kCoprocessorAccess = 0xe000ed88,
  kMpuType = 0xe000ed90,
  kMpuControl = 0xe000ed94,
  kMpuNumber = 0xe000ed98,
  kMpuBase = 0xe000ed9c,
  kMpuExtent = 0xe000eda0,
};

enum Semihosting : uint32_t { kOpen = 1, kWrite = 5, kRead = 6, kExit = 0x20 };

uint32_t call_host(Semihosting operation, uint32_t first, uint32_t second, uint32_t third = 0) {
  const uint32_t arguments[] = {first, second, third};
  register uint32_t result asm("r0") = operation;
  register const uint32_t* block asm("r1") = arguments;
  asm volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
  return result;
}

uint32_t input, output;

// Bytes go by way of the stack, since qemu cannot reach a page that starts with a guard.
constexpr size_t kPiece = 512;

// Returns how many bytes have moved. If none have, the host has gone.
size_t transfer(Semihosting operation, uint32_t stream, const char* piece, size_t size) {
  const size_t left = call_host(operation, stream, address_of(piece), size);
  if (left >= size) call_host(kExit, 0x20026, 0);
  return size - left;
}

constexpr uint32_t kInstructionNanoseconds = 128, kTickInstructions = 5, kTickMask = 0xffffff;
uint32_t megahertz;

}  // namespace

extern "C" {

[[gnu::used]] volatile uint32_t tick_count;

// It is kTickInstructions long.
[[gnu::naked, gnu::used]] void on_tick() {
  asm(".syntax unified\n ldr r0, =tick_count\n ldr r1, [r0]\n adds r1, #1\n str r1, [r0]\n bx lr\n .ltorg");
}

}  // extern "C"

namespace {

uint64_t stop_ticks() {
  system_register(kTickControl) = 4;
  const uint32_t value = system_register(kTickValue);
  return uint64_t{tick_count} * (kTickMask + 1) + (-value & kTickMask);
}

// Boards and versions of qemu differ in their clocks, so a loop of a known length finds this one's.
void find_clock() {
  constexpr uint32_t kTrips = 1 << 15, kLoopNanoseconds = 2 * kTrips * kInstructionNanoseconds;
  uint32_t trips = kTrips;
  crosskern_port_start_timer();
  asm volatile(".syntax unified\n 1: subs %0, #1\n bne 1b" : "+l"(trips) : : "cc");
  const uint32_t found = (uint32_t(stop_ticks()) * 1000 + kLoopNanoseconds / 2) / kLoopNanoseconds;
  megahertz = found ? found : 1;
}

uint32_t regions;

// Returns false if the memory protection unit has no region left.
[[maybe_unused]] bool add_region(uint32_t base, uint32_t extent) {
  if (regions == (system_register(kMpuType) >> 8 & 0xff)) return false;
  system_register(kMpuNumber) = regions++;
  system_register(kMpuBase) = base;
  system_register(kMpuExtent) = extent;
  system_register(kMpuControl) = 5;  // what no region covers stays as it is
  asm volatile("dsb\n isb" : : : "memory");
  return true;
}

// The stack lies at the start of the RAM. Below that the Cortex-M0's board has nothing, and so faults by itself.
void guard_stack() {
#if __ARM_ARCH >= 8
  asm volatile("msr psplim, %0" : : "r"(stack_bottom));
  add_region(address_of(stack_bottom) | 3, (address_of(ram_end) - 32) | 1);  // a second region over it faults
#elif __ARM_ARCH == 7
  add_region(address_of(stack_bottom) - (1 << 24), 23 << 1 | 1);
#endif
}

const char* cause_of_fault(uint32_t stack) {
  if (stack < address_of(stack_bottom) || stack > address_of(stack_top)) return "a stack overflow";
#if __ARM_ARCH >= 7
  const uint32_t status = system_register(kFaultStatus);
  if (status & (1 << 4 | 1 << 12 | 1 << 20)) return "a stack overflow";
  if (status & 1 << 1) return "a hard fault: an access past the end of a buffer";
  if (status & 3 << 9) return "a hard fault: an access to an address where there is no memory";
  if (status & (1 | 1 << 8 | 1 << 17)) return "a hard fault: a jump to an address where there is no code";
  if (status & (1 << 16 | 1 << 19)) return "a hard fault: an instruction that this core does not have";
  if (status & 1 << 24) return "a hard fault: an unaligned access";
#endif
  return "a hard fault: a bad or unaligned address, or an instruction that this core does not have";
}

char* append(char* text, const char* more) {
  while (*more) *text++ = *more++;
  return text;
}

// Handlers have a stack of their own, so this one still runs after an overflow.
void on_fault() {
  uint32_t stack;
  asm volatile("mrs %0, psp" : "=r"(stack));
  static char text[128];
  char* end = append(text, cause_of_fault(stack));
  if (stack > address_of(stack_bottom) && stack < address_of(stack_top)) {
    const uint32_t counter = reinterpret_cast<const uint32_t*>(stack)[6];
    end = append(end, ", at pc 0x");
    for (int shift = 28; shift >= 0; shift -= 4) *end++ = "0123456789abcdef"[counter >> shift & 15];
  }
  crosskern_crash(text);
}

[[noreturn, gnu::noinline]] void serve() {
  __builtin_memcpy(data_start, data_image, address_of(data_end) - address_of(data_start));
  __builtin_memset(bss_start, 0, address_of(bss_end) - address_of(bss_start));
  input = call_host(kOpen, address_of(":tt"), 0, 3);
  output = call_host(kOpen, address_of(":tt"), 4, 3);
  guard_stack();
  find_clock();
  crosskern_serve();
}

}  // namespace

extern "C" {

[[gnu::used]] void start() {
#if __ARM_ARCH >= 7
  system_register(kCoprocessorAccess) = 0xf << 20;  // the floating-point unit, and Helium
  asm volatile("dsb\n isb" : : : "memory");
#endif
  serve();
}

[[gnu::naked, gnu::used]] void on_reset() {
  asm(".syntax unified\n ldr r0, =stack_top\n msr psp, r0\n movs r0, #2\n msr control, r0\n isb\n bl start\n .ltorg");
}

[[gnu::used, gnu::section(".vectors")]] extern const struct {
  void* stack;
  void (*handlers[15])();
} vectors = {handler_stack_top,
             {on_reset, on_fault, on_fault, on_fault, on_fault, on_fault, on_fault, on_fault, on_fault, on_fault,
              on_fault, on_fault, on_fault, on_fault, on_tick}};

void crosskern_port_read(void* into, size_t size) {
  char piece[kPiece] = {};
  for (size_t done = 0, moved; done < size; done += moved) {
    moved = transfer(kRead, input, piece, size - done < kPiece ? size - done : kPiece);
    __builtin_memcpy(static_cast<char*>(into) + done, piece, moved);
  }
}

void crosskern_port_write(const void* data, size_t size) {
  char piece[kPiece];
  for (size_t done = 0; done < size;) {
    const size_t length = size - done < kPiece ? size - done : kPiece;
    __builtin_memcpy(piece, static_cast<const char*>(data) + done, length);
    done += transfer(kWrite, output, piece, length);
  }
}

void crosskern_port_start_timer() {
  tick_count = 0;
  system_register(kTickReload) = kTickMask;
  system_register(kTickValue) = 0;
  system_register(kTickControl) = 7;
}

uint64_t crosskern_port_stop_timer() {
  const uint64_t ticks = stop_ticks();
  return ticks * 1000 / megahertz - uint64_t{tick_count} * kTickInstructions * kInstructionNanoseconds;
}

int crosskern_port_guard([[maybe_unused]] void* address) {
#if __ARM_ARCH >= 8
  return add_region(address_of(address) | 3, address_of(address) | 1);
#elif __ARM_ARCH == 7
  return add_region(address_of(address), 4 << 1 | 1);
#else
  return 0;
#endif
}

}  // extern "C"
