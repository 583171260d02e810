// Loaded into a process, this measures the core's peak and the way between two cores. It also hides AVX-512, VNNI and
// AMX so that libraries pick their AVX2 kernels.
//
// Linux can make the CPUID instruction fault for one thread and those that it starts, until they exec. The handler
// then answers in the processor's place.
#include <asm/prctl.h>
#include <cpuid.h>
#include <immintrin.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <thread>

namespace {

bool allow_cpuid(bool is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, long{is_allowed}) == 0; }

template <class... Bits>
constexpr unsigned without(Bits... bits) {
  return ~((1u << bits) | ...);
}

void answer(int, siginfo_t* info, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* instruction = reinterpret_cast<const unsigned char*>(registers[REG_RIP]);
  if (info->si_code != SI_KERNEL || instruction[0] != 0x0f || instruction[1] != 0xa2) {
    signal(SIGSEGV, SIG_DFL);  // a real fault: let it happen again
    return;
  }
  const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(true);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(false);
  if (leaf == 7 && subleaf == 0) {
    b &= without(16, 17, 21, 26, 27, 28, 30, 31);
    c &= without(1, 6, 11, 12, 14);
    d &= without(2, 3, 8, 22, 23, 24, 25);
  } else if (leaf == 7 && subleaf == 1) {
    a &= without(4, 5, 21);
    d &= without(4, 10, 19);
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

}  // namespace

// False where the processor or the kernel cannot do it.
extern "C" bool hide_wider_vectors() {
  struct sigaction action = {};
  action.sa_sigaction = answer;
  action.sa_flags = SA_SIGINFO;
  return sigaction(SIGSEGV, &action, nullptr) == 0 && allow_cpuid(false);
}

// Gives how many multiply-accumulates it did.
extern "C" long saturate(long rounds) {
  constexpr int kSums = 12;
  __m256 sums[kSums] = {}, factor = {};
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (__m256& sum : sums) asm volatile("vfmadd231ps %1, %1, %0" : "+x"(sum) : "x"(factor));
  }
  return rounds * kSums * 8;
}

// Sends a cache line to another thread and back, so many times.
extern "C" void bounce(int trips) {
  alignas(64) std::atomic<int> turn{0};
  const auto play = [&](int first) {
    for (int own = first; own < 2 * trips; own += 2) {
      while (turn != own) continue;
      turn = own + 1;
    }
  };
  std::thread other(play, 1);
  play(0);
  other.join();
}
