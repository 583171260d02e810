// Finds the instructions that the processor has and that the operating system lets a program use.
#pragma once

#if (defined(__aarch64__) || defined(__arm__) || defined(__riscv)) && defined(__linux__) && __has_include(<sys/auxv.h>)
#include <sys/auxv.h>
#define CROSSKERN_HAS_AUXV
#endif

// Marks a function that runs before the processor has been checked. It is compiled without the target's instructions,
// so no function that has them can be inlined into it.
#if defined(__x86_64__)
#define CROSSKERN_BASELINE __attribute__((target("no-sse3")))  // and so nothing that came after
#elif defined(__arm__) && defined(__ARM_NEON) && defined(__clang__)
#define CROSSKERN_BASELINE __attribute__((target("no-neon")))
#elif defined(__arm__) && defined(__ARM_NEON)
#define CROSSKERN_BASELINE __attribute__((target("fpu=vfpv3-d16")))
#else
// What AArch64's levels add are vector products and atomic updates, and these functions have neither.
#define CROSSKERN_BASELINE
#endif

namespace {
namespace processor {

enum Feature : unsigned {
  avx2 = 1 << 0,
  fma = 1 << 1,
  avx_vnni = 1 << 2,
  avx512f = 1 << 3,
  avx512bw = 1 << 4,
  avx512dq = 1 << 5,
  avx512vl = 1 << 6,
  avx512_vnni = 1 << 7,
  neon = 1 << 8,
  asimddp = 1 << 9,
  i8mm = 1 << 10,
  v = 1 << 11,
};
// As /proc/cpuinfo names them, in the same order.
constexpr const char* kNames[] = {"avx2",     "fma",         "avx_vnni", "avx512f", "avx512bw", "avx512dq",
                                  "avx512vl", "avx512_vnni", "neon",     "asimddp", "i8mm",     "v"};

CROSSKERN_BASELINE inline unsigned if_set(unsigned long word, int bit, Feature feature) {
  return word >> bit & 1 ? feature : 0u;
}

#if defined(__x86_64__)
struct Leaf {
  unsigned a, b, c, d;
};

CROSSKERN_BASELINE inline Leaf cpuid(unsigned leaf, unsigned subleaf = 0) {
  Leaf r;
  __asm__ volatile("cpuid" : "=a"(r.a), "=b"(r.b), "=c"(r.c), "=d"(r.d) : "a"(leaf), "c"(subleaf));
  return r;
}

CROSSKERN_BASELINE inline unsigned ask() {
  constexpr unsigned kXgetbvAndAvx = 3 << 27, kYmm = 0x06, kZmm = 0xe6;
  const Leaf basic = cpuid(1);
  if (cpuid(0).a < 7 || (basic.c & kXgetbvAndAvx) != kXgetbvAndAvx) return 0;
  unsigned saved;  // the registers that the operating system keeps for each thread
  __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  if ((saved & kYmm) != kYmm) return 0;
  const Leaf extended = cpuid(7);
  unsigned found = if_set(basic.c, 12, fma) | if_set(extended.b, 5, avx2);
  if (extended.a >= 1) found |= if_set(cpuid(7, 1).a, 4, avx_vnni);
  if ((saved & kZmm) != kZmm) return found;
  return found | if_set(extended.b, 16, avx512f) | if_set(extended.b, 17, avx512dq) | if_set(extended.b, 30, avx512bw) |
         if_set(extended.b, 31, avx512vl) | if_set(extended.c, 11, avx512_vnni);
}
#elif defined(CROSSKERN_HAS_AUXV) && defined(__aarch64__)
inline unsigned ask() { return if_set(getauxval(AT_HWCAP), 20, asimddp) | if_set(getauxval(AT_HWCAP2), 13, i8mm); }
#elif defined(CROSSKERN_HAS_AUXV) && defined(__riscv)
inline unsigned ask() { return if_set(getauxval(AT_HWCAP), 'v' - 'a', v); }
#elif defined(CROSSKERN_HAS_AUXV)
CROSSKERN_BASELINE inline unsigned ask() { return if_set(getauxval(AT_HWCAP), 12, neon); }
#else
// With no way to ask, the processor is taken to have what this file is being compiled for.
CROSSKERN_BASELINE inline unsigned ask() {
  unsigned found = 0;
#ifdef __ARM_NEON
  found |= neon;
#endif
#ifdef __ARM_FEATURE_DOTPROD
  found |= asimddp;
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
  found |= i8mm;
#endif
#ifdef __riscv_vector
  found |= v;
#endif
  return found;
}
#endif

CROSSKERN_BASELINE inline bool has(unsigned features) {
  if (!features) return true;
#if defined(__x86_64__)
  // Asks only once, since cpuid traps in a virtual machine. Threads that race to be first store the same answer.
  constexpr unsigned kAsked = 1u << 31;
  static unsigned answer;
  unsigned found = __atomic_load_n(&answer, __ATOMIC_RELAXED);
  if (!found) __atomic_store_n(&answer, found = ask() | kAsked, __ATOMIC_RELAXED);
#else
  const unsigned found = ask();
#endif
  return (found & features) == features;
}

}  // namespace processor
}  // namespace
