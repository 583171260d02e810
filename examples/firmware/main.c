// Classifies one picture, and says the result on the UART.
#include "board.h"
#include "digits.h"

// clang-format off
static const char picture[8][9] = {
    "  ##### ",
    "  +++## ",
    "     #+ ",
    "  +#### ",
    "  +##++ ",
    "   +#   ",
    "   ##   ",
    "   #+   ",
};
// clang-format on

static _Alignas(DIGITS_ALIGNMENT) char arena[DIGITS_ARENA_SIZE];

static void say(const char* text) {
  while (*text) uart_put(*text++);
}

int main(void) {
  int8_t image[8][8], scores[10];
  for (int i = 0; i < 64; i++) {
    const char shade = picture[i / 8][i % 8];
    image[i / 8][i % 8] = shade == '#' ? 127 : shade == '+' ? 0 : -128;  // the input's codes for 1, a half and 0
  }

  const void* inputs[] = {image};
  void* outputs[] = {scores};
  const crosskern_context context = {.size = sizeof context, .arena = arena};
  const int status = digits_run(inputs, outputs, &context);
  if (status != CROSSKERN_OK) {
    say(digits_error(status));
    return 1;
  }

  int best = 0;
  for (int digit = 1; digit < 10; digit++) best = scores[digit] > scores[best] ? digit : best;
  say("It is a ");
  uart_put('0' + best);
  say("\n");
  return 0;
}

void on_fault(void) {
  say("A hard fault\n");
  for (;;) {
  }
}
