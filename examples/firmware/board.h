// The MPS2 board: its start-up and its first UART.
#ifndef BOARD_H
#define BOARD_H

unsigned char uart_get(void);
void uart_put(unsigned char byte);

// The program defines these. The board resets when main returns.
int main(void);
void on_fault(void);

#endif
