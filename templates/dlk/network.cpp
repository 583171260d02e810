// Blueoil's C interface over crosskern's.
#include "network.h"

#include "state.h"

namespace {

// Does nothing for memory that an earlier call got.
bool allocate(void*& memory, size_t size) {
  if (memory || posix_memalign(&memory, DLK_MODEL_ALIGNMENT, size + (size == 0)) == 0) return true;
  fputs("network_init: out of memory\n", stderr);
  return false;
}

void copy_shape(const crosskern_tensor& tensor, int32_t* shape) {
  for (int axis = 0; axis < tensor.rank; ++axis) shape[axis] = int32_t(tensor.shape[axis]);
}

// network_run has no result, and to return would pass off whatever the output holds as the answer.
[[noreturn]] void refuse_run(const char* reason) {
  fprintf(stderr, "network_run: %s\n", reason);
  abort();
}

}  // namespace

void* network_create() { return calloc(1, sizeof(dlk::State)); }

bool network_init(void* network) {
  if (!network) return false;
  dlk::State& state = *static_cast<dlk::State*>(network);
  state.context.size = sizeof state.context;
  if (!allocate(state.context.arena, DLK_MODEL_ARENA_SIZE)) return false;
  if (!allocate(state.context.state, DLK_MODEL_STATE_SIZE)) return false;
  for (int i = 0; i < dlk::kLayerCount; ++i) {
    if (!allocate(state.outputs[i], dlk_model_info()->outputs[i].size)) return false;
  }
  memset(state.context.arena, 0, DLK_MODEL_ARENA_SIZE);  // so that the first run does not wait for its pages
  const int status = dlk_model_reset(&state.context);
  if (status != CROSSKERN_OK) fprintf(stderr, "network_init: %s\n", dlk_model_error(status));
  state.is_ready = status == CROSSKERN_OK;
  return state.is_ready;
}

void network_delete(void* network) {
  if (!network) return;
  dlk::State& state = *static_cast<dlk::State*>(network);
  for (int i = 0; i < dlk::kLayerCount; ++i) free(state.outputs[i]);
  free(state.context.arena);
  free(state.context.state);
  free(network);
}

int network_get_input_rank(void*) { return dlk::input().rank; }

int network_get_output_rank(void*) { return dlk::output().rank; }

void network_get_input_shape(void*, int32_t* shape) { copy_shape(dlk::input(), shape); }

void network_get_output_shape(void*, int32_t* shape) { copy_shape(dlk::output(), shape); }

void network_run(void* network, const void* input, void* output) {
  dlk::State* state = static_cast<dlk::State*>(network);
  if (!state || !state->is_ready) refuse_run("call network_init first");
  state->outputs[dlk::kLayerCount] = output;
  if (const int status = dlk_model_run(&input, state->outputs, &state->context)) refuse_run(dlk_model_error(status));
  dlk::save_layers(*state, input);
}
