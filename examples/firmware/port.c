// The port of crosskern's runner to this board. With board.c, it takes the place of main.c.
#include "port.h"

#include "board.h"

void crosskern_port_read(void* into, size_t size) {
  for (unsigned char* byte = into; size > 0; size--) *byte++ = uart_get();
}

void crosskern_port_write(const void* data, size_t size) {
  for (const unsigned char* byte = data; size > 0; size--) uart_put(*byte++);
}

void on_fault(void) { crosskern_crash("a hard fault"); }

int main(void) { crosskern_serve(); }
