// What a board's port of the runner defines, and what it calls. It is C, and may be included from C++.
#ifndef CROSSKERN_PORT_H
#define CROSSKERN_PORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The port defines these two. Each waits until all its bytes have gone over the line, unchanged.
void crosskern_port_read(void* into, size_t size);
void crosskern_port_write(const void* data, size_t size);

// It may define these two, for `profile` and for budgets of time. The second gives the nanoseconds since the first.
void crosskern_port_start_timer(void);
uint64_t crosskern_port_stop_timer(void);

// And this one, which makes any access to 32 aligned bytes fault. It returns 0 from the first time that it cannot.
int crosskern_port_guard(void* address);

// Call this once the clocks, the line and the floating-point unit are ready.
__attribute__((noreturn)) void crosskern_serve(void);

// Call this from the handlers of faults, with a few words on the cause.
__attribute__((noreturn)) void crosskern_crash(const char* cause);

#ifdef __cplusplus
}
#endif

#endif
