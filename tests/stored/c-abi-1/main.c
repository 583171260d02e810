// A user's program for the net.h beside it. It prints all that the two must agree on.
#include <net.h>
#include <stdio.h>
#include <stdlib.h>

#define SHOW(value) printf("%s %ld\n", #value, (long)(value))

static void show_tensors(const crosskern_tensor *tensors, int count) {
  for (const crosskern_tensor *t = tensors; t < tensors + count; ++t) {
    printf("%s: type %d, %zu bytes, scale %g, zero %d, shape", t->name, t->dtype, t->size, t->scale, t->zero_point);
    for (int axis = 0; axis < t->rank; ++axis) printf(" %ld", (long)t->shape[axis]);
    puts("");
  }
}

static void in_turn(void *pool, size_t count, void (*task)(void *, size_t), void *argument) {
  (void)pool;
  for (size_t i = 0; i < count; ++i) task(argument, i);
}

int main(void) {
  const crosskern_info *info = net_info();
  printf("%s for %s\n", info->name, info->target);
  show_tensors(info->inputs, info->input_count);
  show_tensors(info->outputs, info->output_count);

  const float x[NET_INPUT_0_SIZE / sizeof(float)] = {0, 1, 2, 3, 4, 5};
  const int32_t n[NET_INPUT_1_SIZE / sizeof(int32_t)] = {1, 2, -3};
  float y[NET_OUTPUT_0_SIZE / sizeof(float)];
  int32_t squares[NET_OUTPUT_1_SIZE / sizeof(int32_t)];
  const void *inputs[NET_INPUT_COUNT] = {x, n};
  void *outputs[NET_OUTPUT_COUNT] = {y, squares};
  // The sizes in the header are those of its own build, so these come from the library.
  void *arena = aligned_alloc(info->alignment, info->arena_size);
  void *state = info->state_size ? aligned_alloc(info->alignment, info->state_size) : NULL;
  crosskern_context context = {.size = sizeof context, .arena = arena, .state = state, .parallel_for = in_turn};
  if (net_reset(&context) != CROSSKERN_OK || net_run(inputs, outputs, &context) != CROSSKERN_OK) return 1;
  printf("%g %g %g %g %g %g, %d %d %d\n", y[0], y[1], y[2], y[3], y[4], y[5], squares[0], squares[1], squares[2]);
  if (net_run(inputs, outputs, NULL) != CROSSKERN_ERROR_CONTEXT) return 2;
  if (net_run(NULL, outputs, &context) != CROSSKERN_ERROR_TENSOR) return 3;
  context.arena = NULL;
  if (net_run(inputs, outputs, &context) != CROSSKERN_ERROR_MEMORY) return 4;
  if (info->abi_version < 1 || NET_ARENA_SIZE % NET_ALIGNMENT || NET_STATE_SIZE % NET_ALIGNMENT) return 5;

  SHOW(sizeof(crosskern_tensor));  // they come in arrays
  SHOW(offsetof(crosskern_tensor, name));
  SHOW(offsetof(crosskern_tensor, dtype));
  SHOW(offsetof(crosskern_tensor, rank));
  SHOW(offsetof(crosskern_tensor, shape));
  SHOW(offsetof(crosskern_tensor, size));
  SHOW(offsetof(crosskern_tensor, scale));
  SHOW(offsetof(crosskern_tensor, zero_point));
  SHOW(offsetof(crosskern_info, abi_version));
  SHOW(offsetof(crosskern_info, name));
  SHOW(offsetof(crosskern_info, target));
  SHOW(offsetof(crosskern_info, input_count));
  SHOW(offsetof(crosskern_info, output_count));
  SHOW(offsetof(crosskern_info, inputs));
  SHOW(offsetof(crosskern_info, outputs));
  SHOW(offsetof(crosskern_info, arena_size));
  SHOW(offsetof(crosskern_info, state_size));
  SHOW(offsetof(crosskern_info, alignment));
  SHOW(offsetof(crosskern_context, size));
  SHOW(offsetof(crosskern_context, arena));
  SHOW(offsetof(crosskern_context, state));
  SHOW(offsetof(crosskern_context, parallel_for));
  SHOW(offsetof(crosskern_context, pool));
  const int numbers[] = {
      CROSSKERN_OK, CROSSKERN_ERROR_CONTEXT, CROSSKERN_ERROR_MEMORY, CROSSKERN_ERROR_TENSOR, CROSSKERN_ERROR_BOUND,
      CROSSKERN_FLOAT32, CROSSKERN_UINT8, CROSSKERN_INT8, CROSSKERN_UINT16, CROSSKERN_INT16, CROSSKERN_INT32,
      CROSSKERN_INT64, CROSSKERN_BOOL, CROSSKERN_FLOAT16, CROSSKERN_FLOAT64, CROSSKERN_UINT32, CROSSKERN_UINT64,
      CROSSKERN_BFLOAT16, CROSSKERN_FLOAT8_E4M3FN, CROSSKERN_FLOAT8_E4M3FNUZ, CROSSKERN_FLOAT8_E5M2,
      CROSSKERN_FLOAT8_E5M2FNUZ, CROSSKERN_UINT4, CROSSKERN_INT4, CROSSKERN_FLOAT4_E2M1FN, CROSSKERN_FLOAT8_E8M0FNU,
      CROSSKERN_UINT2, CROSSKERN_INT2, CROSSKERN_FLOAT6_E2M3FN, CROSSKERN_FLOAT6_E3M2FN,
  };
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; ++i) SHOW(numbers[i]);
  return 0;
}
