// The firmware of the emulated PC: as much of Linux as a statically linked runner needs. launch.py is its other half.
//
// The program runs in ring 0 and at its physical addresses. Memory is never reused, so it always starts as zeros.
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>

asm(R"(
  .section .reset, "ax"
  .code16
  ljmp $0xf000, $_start - 0xf0000
  .org 16

  .text
  .globl _start
_start:                             # from real mode straight to long mode
  lgdtl %cs:gdt - 0xf0000
  movl $0x2003, 0x1000              # for now, one page of 1 GiB
  movl $0x83, 0x2000
  mov $0x1000, %eax;   mov %eax, %cr3
  mov $0x40620, %eax;  mov %eax, %cr4                       # OSXSAVE, OSXMMEXCPT, OSFXSR, PAE
  mov $0xc0000080, %ecx;  mov $0x101, %eax;  xor %edx, %edx;  wrmsr  # long mode, SYSCALL
  mov $0x80010033, %eax;  mov %eax, %cr0                    # paging, write protection in ring 0
  ljmpl $8, $1f
  .code64
1:
  mov $16, %eax;  mov %eax, %ss
  mov $24, %eax;  ltr %ax
  xor %ecx, %ecx;  mov $0xe7, %eax;  xsetbv                 # the state of x87, SSE, AVX and AVX-512
  mov $0xc0000082, %ecx;  mov $on_syscall, %eax;  wrmsr
  mov $0xc0000081, %ecx;  xor %eax, %eax;  mov $8, %edx;  wrmsr
  fninit
  mov $0x90000, %esp
  call boot

on_syscall:
  mov %rsp, 0x90000;  mov $0x90000, %esp
  .irp r, rcx, r11, rdi, rsi, rdx, r8, r9, r10;  push %\r;  .endr
  mov %rax, %rcx
  call system_call
  .irp r, r10, r9, r8, rdx, rsi, rdi;  pop %\r;  .endr
  popf;  pop %rcx;  pop %rsp
  jmp *%rcx

gdt:
  .short 39;  .long gdt;  .short 0  # the unused first entry holds the table's own size and address
  .quad 0x00af9b000000ffff, 0x00cf93000000ffff
  .short 103, tss - 0xf0000, 0x890f, 0;  .quad 0
tss:
  .skip 36;  .quad 0x80000;  .skip 60  # faults have a stack of their own
)");

namespace {

constexpr uint64_t kPage = 4096, kSector = 512, kMemory = 512 << 20;
constexpr uint64_t kLoad = 1000;  // a request that is not a system call: reads from the image that launch.py makes
uint64_t* const kPageTable = reinterpret_cast<uint64_t*>(0x100000);

// The start of the disk, through which requests and their answers pass.
struct {
  uint64_t call, argument, size;
  char data[64 * 1024];
  char rest_of_sector[kSector];
} mailbox;

uint64_t last_break, lowest_mapping;
alignas(kPage) uint64_t directory[512];
uint8_t patches[256 * 1024];
uint64_t patches_used;

void out(uint16_t port, uint8_t value) { asm volatile("outb %0, %1" : : "a"(value), "d"(port)); }

uint8_t in(uint16_t port) {
  uint8_t value;
  asm volatile("inb %1, %0" : "=a"(value) : "d"(port));
  return value;
}

void copy(void* to, const void* from, uint64_t size) {
  uint64_t words = size / 8;
  asm volatile("rep movsq; mov %3, %2; rep movsb" : "+D"(to), "+S"(from), "+&c"(words) : "r"(size % 8) : "memory");
}

// Moves the mailbox, with `size` bytes of data, to or from the first ATA disk.
void transfer(bool is_write, uint64_t size) {
  const uint64_t sectors = (24 + size + kSector - 1) / kSector;
  out(0x1f6, 0xe0), out(0x1f2, sectors), out(0x1f3, 0), out(0x1f4, 0), out(0x1f5, 0);
  out(0x1f7, is_write ? 0x30 : 0x20);
  void* at = &mailbox;
  for (uint64_t i = 0; i < sectors; ++i) {
    while ((in(0x1f7) & 0x88) != 0x08) continue;
    uint64_t words = kSector / 4;
    if (is_write) asm volatile("rep outsl" : "+S"(at), "+c"(words) : "d"(0x1f0) : "memory");
    if (!is_write) asm volatile("rep insl" : "+D"(at), "+c"(words) : "d"(0x1f0) : "memory");
  }
}

// Has launch.py make a call, and returns the count of bytes that it moved.
uint64_t request(uint64_t call, uint64_t argument, uint64_t address = 0, uint64_t size = 0) {
  if (size > sizeof mailbox.data) size = sizeof mailbox.data;
  mailbox.call = call, mailbox.argument = argument, mailbox.size = size;
  if (call == SYS_write) copy(mailbox.data, reinterpret_cast<void*>(address), size);
  transfer(true, call == SYS_write ? size : 0);
  asm volatile("xchg %%bx, %%bx" : : : "memory");  // stops in Bochs's debugger, which waits for launch.py
  if (call == SYS_write) return size;
  transfer(false, 0);
  transfer(false, mailbox.size);
  copy(reinterpret_cast<void*>(address), mailbox.data, mailbox.size);
  return mailbox.size;
}

void load(uint64_t address, uint64_t size) {
  for (uint64_t done = 0; done < size;) done += request(kLoad, 0, address + done, size - done);
}

void protect(uint64_t address, uint64_t size, uint64_t access) {
  const uint64_t bits = access & PROT_WRITE ? 3 : access != PROT_NONE;
  for (uint64_t page = address / kPage; page * kPage < address + size; ++page) kPageTable[page] = page * kPage | bits;
  asm volatile("mov %0, %%cr3" : : "r"(0x1000ul) : "memory");
}

// An unmapped page follows each mapping.
int64_t map(uint64_t size, uint64_t access) {
  if (size > kMemory || last_break + size + 2 * kPage > lowest_mapping) return -ENOMEM;
  lowest_mapping = (lowest_mapping - size - kPage) & -kPage;
  protect(lowest_mapping, size, access);
  return lowest_mapping;
}

struct Frame {
  uint8_t* instruction;
};

void jump(uint8_t* from, const uint8_t* to) {
  const int32_t distance = to - (from + 5);
  from[0] = 0xe9;
  copy(from + 1, &distance, 4);
}

// No processor of Bochs 2.7 has AVX-VNNI. Its VPDPBUSD and VPDPWSSD on registers become jumps to their AVX-512 forms.
__attribute__((interrupt)) void on_invalid_opcode(Frame* frame) {
  uint8_t* const vex = frame->instruction;
  const bool is_vnni = vex[0] == 0xc4 && (vex[1] & 0x1f) == 2 && (vex[2] & 0x83) == 1 && (vex[3] & ~2) == 0x50;
  if (!is_vnni || vex[4] < 0xc0 || patches_used + 11 > sizeof patches) request(SYS_kill, SIGILL);
  uint8_t* const evex = patches + patches_used;
  patches_used += 11;
  evex[0] = 0x62, evex[1] = vex[1] | 0x50, evex[2] = vex[2] | 4, evex[3] = (vex[2] & 4) << 3 | 8;
  evex[4] = vex[3], evex[5] = vex[4];
  jump(evex + 6, vex + 5);
  protect(uint64_t(vex), 5, PROT_WRITE);
  jump(vex, evex);
}

void on_division() { request(SYS_kill, SIGFPE); }
void on_other_fault() { request(SYS_kill, SIGSEGV); }

struct {
  uint64_t low, high;
} gates[32];

void handle(int fault, uint64_t handler) {
  gates[fault].low = (handler & 0xffff) | 8 << 16 | 0x8e01ul << 32 | handler >> 16 << 48;
}

}  // namespace

extern "C" int64_t system_call(uint64_t a, uint64_t b, uint64_t c, uint64_t call) {
  switch (call) {
    case SYS_read:
    case SYS_write:
    case SYS_exit_group:
      return request(call, a, b, call == SYS_exit_group ? 0 : c);
    case SYS_tgkill:
      return request(SYS_kill, c);
    case SYS_mmap:
      return map(b, c);
    case SYS_mprotect:
    case SYS_munmap:
      protect(a, b, call == SYS_munmap ? PROT_NONE : c);
      return 0;
    case SYS_brk:  // it never shrinks
      if (a > last_break && a < lowest_mapping) protect(last_break, a - last_break, PROT_WRITE), last_break = a;
      return last_break;
    case SYS_arch_prctl:  // sets FS, or is one that the C library can do without
      if (a != 0x1002) return -EINVAL;
      asm volatile("wrmsr" : : "c"(0xc0000100), "a"(b), "d"(0));
      return 0;
    case SYS_clock_gettime: {  // an instruction counts as a nanosecond
      const uint64_t now = __builtin_ia32_rdtsc(), time[] = {now / 1000000000, now % 1000000000};
      copy(reinterpret_cast<void*>(b), time, sizeof time);
      return 0;
    }
    default:
      return -ENOSYS;
  }
}

// launch.py says how its image is laid out.
extern "C" void boot() {
  for (int fault = 0; fault < 32; ++fault) handle(fault, uint64_t(on_other_fault));
  handle(0, uint64_t(on_division));
  handle(6, uint64_t(on_invalid_opcode));
  const struct __attribute__((packed)) {
    uint16_t limit = sizeof gates - 1;
    void* base = gates;
  } table;
  asm volatile("lidt %0" : : "m"(table) : "memory");

  for (uint64_t i = 0; i < 512; ++i) directory[i] = uint64_t(kPageTable + 512 * i) | 3;
  protect(0x10000, 0x2f0000, PROT_WRITE);
  asm volatile("mov %0, 0x2000" : : "r"(uint64_t(directory) | 3) : "memory");

  struct {
    uint64_t entry, stack, last_break, lowest_mapping, segments;
  } process;
  load(uint64_t(&process), sizeof process);
  last_break = process.last_break, lowest_mapping = process.lowest_mapping;
  while (process.segments--) {
    struct {
      uint64_t address, size, stored, access;
    } segment;
    load(uint64_t(&segment), sizeof segment);
    protect(segment.address, segment.size, PROT_WRITE);
    load(segment.address, segment.stored);
    protect(segment.address, segment.size, segment.access);
  }
  asm volatile("mov %0, %%rsp; jmp *%1" : : "r"(process.stack), "r"(process.entry), "d"(0));
}
