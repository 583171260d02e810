// Gives the user's adapter the C interface of a generated network, so that the usual runner serves it.
//
// The network is a single step. The two runs of no steps are requests of their own:
//
//   run 0 0     writes a `Report` to the arena
//   run 1 1     ends a process, so that the host gets to read what it has printed
#include "../include/crosskern_adapted.h"
#include "../include/crosskern_adapter.h"

#pragma weak crosskern_setup
#pragma weak crosskern_reset

#ifdef CROSSKERN_BARE_METAL
extern "C" [[gnu::weak]] void (*__init_array_start[])(), (*__init_array_end[])();
#else
#include <stdlib.h>
#endif

#ifdef CROSSKERN_NEWLIB
#include "system_calls.h"
#endif

namespace {

struct Report {
  uint64_t has_reset;
  uint64_t is_measured, heap, stack;  // the most bytes that have been in use
};

#ifdef CROSSKERN_EMULATED_BOARD
extern "C" uint32_t stack_bottom[], stack_top[];

constexpr uint32_t kPaint = 0xc5c5c5c5, kRunnerStack = 4096;
volatile uint32_t* painted;  // the stack below this

// The adapter always starts at one place, further down the stack than the runner goes. The marks there are its own.
template <class Function>
[[gnu::noinline]] int call(Function function) {
  uintptr_t here;
  asm volatile("mov %0, sp" : "=r"(here));
  void* gap = __builtin_alloca(here - (reinterpret_cast<uintptr_t>(stack_top) - kRunnerStack));
  asm volatile("" : : "r"(gap) : "memory");
  const int status = function();
  asm volatile("" : : "r"(gap) : "memory");
  return status;
}

void paint_stack() {
  call([] {
    asm volatile("mov %0, sp" : "=r"(painted));
    for (volatile uint32_t* word = stack_bottom; word < painted; ++word) *word = kPaint;
    return 0;
  });
}

void measure(Report& report) {
  volatile uint32_t* word = stack_bottom;
  while (word < painted && *word == kPaint) ++word;
  report = {report.has_reset, true, newlib::heap_size, sizeof *word * (painted - word)};
}
#else
template <class Function>
int call(Function function) {
  return function();
}

void paint_stack() {}
void measure(Report&) {}
#endif

#ifdef CROSSKERN_BARE_METAL
volatile bool is_constructed;
[[gnu::constructor]] void mark_constructed() { is_constructed = true; }

// The board's start-up code may have done it.
int construct() {
  if (is_constructed) return 0;
  for (auto constructor = __init_array_start; constructor != __init_array_end; ++constructor) (*constructor)();
  return 0;
}
#else
int construct() { return 0; }
#endif

char failure[64 + 256];

char* append(char* text, const char* more) {
  while (*more) *text++ = *more++;
  return text;
}

char* append(char* text, unsigned number) {
  if (number >= 10) text = append(text, number / 10);
  *text = char('0' + number % 10);
  return text + 1;
}

[[gnu::noinline]] int fail(const char* function, int status) {
  char* end = append(append(failure, function), status < 0 ? " returned -" : " returned ");
  end = append(end, status < 0 ? -unsigned(status) : unsigned(status));
#ifdef CROSSKERN_NEWLIB
  static_assert(sizeof failure >= 64 + sizeof newlib::printed);
  end = append(append(end, "\n"), newlib::printed);
#endif
  *end = 0;
  return CROSSKERN_ERROR_CHECK;
}

int set_up() {
  paint_stack();
  call(construct);
  const int status = crosskern_setup ? call(crosskern_setup) : 0;
  return status ? fail("crosskern_setup", status) : CROSSKERN_OK;
}

}  // namespace

extern "C" {

const crosskern_info* crosskern_adapted_info() {
  constexpr int kInputs = CROSSKERN_INPUT_COUNT, kOutputs = CROSSKERN_OUTPUT_COUNT;
  static crosskern_tensor tensors[kInputs + kOutputs];
  static const crosskern_info info = {CROSSKERN_ABI_VERSION, "", "", kInputs, kOutputs, tensors, tensors + kInputs,
                                      sizeof(Report),        0,  1};
  for (int i = 0; i < kInputs; ++i) tensors[i].size = crosskern_input_sizes[i];
  for (int i = 0; i < kOutputs; ++i) tensors[kInputs + i].size = crosskern_output_sizes[i];
  return &info;
}

int crosskern_adapted_run(const void* const* inputs, void* const* outputs, const crosskern_context*) {
  const int status = call([=] { return crosskern_run(inputs, outputs); });
  return status ? fail("crosskern_run", status) : CROSSKERN_OK;
}

int crosskern_adapted_reset(const crosskern_context*) {
  static int setup_status = -1;
  if (setup_status < 0) setup_status = set_up();
  if (setup_status || !crosskern_reset) return setup_status;
  const int status = call(crosskern_reset);
  return status ? fail("crosskern_reset", status) : CROSSKERN_OK;
}

const char* crosskern_adapted_error(int) { return failure; }

int crosskern_adapted_step_count() { return 1; }

int crosskern_adapted_run_steps(const void* const*, void* const*, int64_t*, const crosskern_context* context,
                                [[maybe_unused]] int first, int) {
#ifndef CROSSKERN_BARE_METAL
  if (first == 1) _Exit(0);
#endif
  Report report = {crosskern_reset != nullptr, false, 0, 0};
  measure(report);
  __builtin_memcpy(context->arena, &report, sizeof report);
  return CROSSKERN_OK;
}

}  // extern "C"
