#include "board.h"

#include <stdint.h>
#include <string.h>

#define REGISTER(address) (*(volatile uint32_t*)(address))
#define UART_DATA REGISTER(0x40004000)
#define UART_STATE REGISTER(0x40004004)
#define UART_CONTROL REGISTER(0x40004008)
#define UART_DIVISOR REGISTER(0x40004010)
#define RESET_CONTROL REGISTER(0xe000ed0c)
#define COPROCESSOR_ACCESS REGISTER(0xe000ed88)

enum { IS_SENDING = 1, HAS_RECEIVED = 2 };

extern char stack_top[], data_image[], data_start[], data_end[], bss_start[], bss_end[];

unsigned char uart_get(void) {
  while (!(UART_STATE & HAS_RECEIVED)) {
  }
  return UART_DATA;
}

void uart_put(unsigned char byte) {
  UART_DATA = byte;
  while (UART_STATE & IS_SENDING) {
  }
}

void on_reset(void) {
  COPROCESSOR_ACCESS = 0xf << 20;  // the floating-point unit
  __asm__ volatile("dsb\n isb");
  memcpy(data_start, data_image, data_end - data_start);
  memset(bss_start, 0, bss_end - bss_start);
  UART_DIVISOR = 25000000 / 115200;
  UART_CONTROL = 3;  // send and receive
  (void)UART_DATA;   // whatever came before the reset
  main();
  RESET_CONTROL = 0x05fa0004;
  for (;;) {
  }
}

__attribute__((used, section(".vectors"))) static const struct {
  void* stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {on_reset, on_fault, on_fault}};
