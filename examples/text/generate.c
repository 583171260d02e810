// Continues a prompt with a language model, always taking the likeliest token. It uses no heap.
//
// usage: generate VOCABULARY COUNT ID...
// The vocabulary holds the text of each token, ended by a zero byte. tokens.py writes it, and gives a prompt's ids.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lm.h"

enum { MOST_TOKENS = 1 << 16, MOST_WORDS = 1 << 18, MOST_TEXT = 1 << 22 };

static _Alignas(LM_ALIGNMENT) unsigned char arena[LM_ARENA_SIZE], state[LM_STATE_SIZE];
static const crosskern_context context = {sizeof context, arena, state, NULL, NULL};
static int64_t ids[MOST_TOKENS], mask[MOST_TOKENS], positions[MOST_TOKENS];
static float logits[LM_OUTPUT_0_SIZE / sizeof(float)];
static char text[MOST_TEXT + 1];
static const char* words[MOST_WORDS];

static void fail(const char* reason, const char* subject) {
  fprintf(stderr, "error: %s%s\n", reason, subject);
  exit(2);
}

static void read_vocabulary(const char* path) {
  FILE* file = fopen(path, "rb");
  if (!file) fail("cannot read ", path);
  const size_t size = fread(text, 1, MOST_TEXT, file);
  fclose(file);
  for (size_t at = 0, id = 0; at < size && id < MOST_WORDS; at += strlen(text + at) + 1) words[id++] = text + at;
}

static void print(int64_t id) {
  if (id < 0 || id >= MOST_WORDS || !words[id]) fail("the vocabulary lacks a token", "");
  fputs(words[id], stdout);
  fflush(stdout);
}

// Adds the tokens from `first` to `end` - 1 to the model's cache, and returns the likeliest next one.
static int64_t advance(int64_t first, int64_t end) {
  const crosskern_info* info = lm_info();
  const void* inputs[LM_INPUT_COUNT];
  void* outputs[] = {logits};
  int64_t dims[LM_DIM_COUNT];
  for (int i = 0; i < LM_INPUT_COUNT; ++i) {
    const char* name = info->inputs[i].name;
    inputs[i] = !strcmp(name, "input_ids")        ? ids + first
                : !strcmp(name, "position_ids")   ? positions + first
                : !strcmp(name, "attention_mask") ? mask
                                                  : NULL;
    if (!inputs[i] || info->inputs[i].rank != 2) fail("this program cannot give the input ", name);
    const int dim = lm_dims()->of_axis[2 * i + 1];
    if (dim < 0) fail("leave the length open with --dim for ", name);
    dims[dim] = inputs[i] == mask ? end : end - first;
  }
  const int status = lm_run_dims(inputs, outputs, dims, &context);
  if (status) fail(lm_error(status), "");

  const int64_t count = info->outputs[0].shape[2], rows = info->outputs[0].shape[1] > 1 ? end - first : 1;
  const float* last = logits + (rows - 1) * count;
  int64_t best = 0;
  for (int64_t id = 1; id < count; ++id) best = last[id] > last[best] ? id : best;
  return best;
}

int main(int count, char** arguments) {
  _Static_assert(LM_OUTPUT_COUNT == 1, "tie the cache with --state, so that the logits are the only output");
  if (count < 4) fail("usage: generate VOCABULARY COUNT ID...", "");
  const int64_t prompt = count - 3, wanted = atoi(arguments[2]);
  if (wanted < 0 || prompt + wanted > MOST_TOKENS) fail("cannot make so many tokens: ", arguments[2]);
  read_vocabulary(arguments[1]);
  for (int n = 0; n < MOST_TOKENS; ++n) mask[n] = 1, positions[n] = n;
  for (int n = 0; n < prompt; ++n) print(ids[n] = atoi(arguments[n + 3]));

  lm_reset(&context);
  for (int64_t cached = 0, known = prompt; known < prompt + wanted;) {
    const int64_t end = known - cached < LM_DIM_0_MAX ? known : cached + LM_DIM_0_MAX, next = advance(cached, end);
    cached = end;
    if (cached == known) print(ids[known++] = next);
  }
  putchar('\n');
  return 0;
}
