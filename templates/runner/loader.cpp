// Serves a prebuilt shared library, in the protocol of serve.h:
//
//   loader LIBRARY crosskern PREFIX     for PREFIX_info, PREFIX_run and PREFIX_reset
//   loader LIBRARY blueoil              for network_create and its companions
//
// Two replies come unasked before the first request. One names the C library, before any of the library's code has
// run. The other is a refusal ("dlopen: ...", "init: ..." or "interface: ..."), or the tensors as text fields that each
// end in a zero byte: for the inputs and then the outputs their count, and each one's name, type, rank and extents.
// An open extent is its dimension's number, least value, most value and name, with a space after each of the numbers.
#include "interface.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdarg.h>

#include "processor.h"

#include "own_streams.h"
#include "posix.h"
#include "serve.h"

namespace {

constexpr int kMaxRank = 64;

void* library;

void send(uint64_t status, const char* text, size_t size) {
  runner::begin_reply(status, size);
  port::send(text, size);
  port::end_reply();
}

[[noreturn, gnu::format(printf, 1, 2)]] void refuse(const char* format, ...) {
  char text[4096];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  send(1, text, strlen(text));
  _exit(2);
}

template <typename Function>
Function* find(const char* prefix, const char* function, bool is_required = true) {
  char* name;
  if (asprintf(&name, "%s_%s", prefix, function) < 0) exit(3);
  void* address = dlsym(library, name);
  if (!address && is_required) refuse("interface: it does not export %s", name);
  free(name);
  return reinterpret_cast<Function*>(address);
}

// To the server, a library is a single step.
int run_no_steps(const void* const*, void* const*, int64_t*, const crosskern_context*, int, int) {
  return CROSSKERN_OK;
}

runner::Model open_crosskern(const char* prefix) {
  const crosskern_info* info = find<const crosskern_info*()>(prefix, "info")();
  if (!info) refuse("interface: %s_info returns null", prefix);
  if (info->abi_version < 1 || info->abi_version > CROSSKERN_ABI_VERSION) {
    refuse("interface: its ABI version is %d, not %d; upgrade crosskern", info->abi_version, CROSSKERN_ABI_VERSION);
  }
  const auto dims = find<const crosskern_dims*()>(prefix, "dims", false);
  return {info,
          find<int(const void* const*, void* const*, const crosskern_context*)>(prefix, "run"),
          find<int(const crosskern_context*)>(prefix, "reset"),
          find<const char*(int)>(prefix, "error", false),
          run_no_steps,
          1,
          dims ? dims() : nullptr,
          find<int(const void* const*, void* const*, int64_t*, const crosskern_context*)>(prefix, "run_dims", dims)};
}

namespace blueoil {

void* network;
void (*network_run)(void*, const void*, void*);

crosskern_tensor describe(const char* name, const char* get_rank, const char* get_shape, int64_t* shape) {
  const int rank = find<int(void*)>("network", get_rank)(network);
  if (rank < 0 || rank > kMaxRank) refuse("interface: the rank of its %s is %d", name, rank);
  int32_t extents[kMaxRank] = {};
  find<void(void*, int32_t*)>("network", get_shape)(network, extents);
  size_t size = sizeof(float);
  for (int axis = 0; axis < rank; ++axis) {
    shape[axis] = extents[axis];
    if (extents[axis] < 0 || __builtin_mul_overflow(size, size_t(extents[axis]), &size)) {
      refuse("interface: axis %d of its %s has the extent %d", axis, name, extents[axis]);
    }
  }
  return {name, CROSSKERN_FLOAT32, rank, shape, size, 0, 0};
}

int run(const void* const* inputs, void* const* outputs, const crosskern_context*) {
  network_run(network, inputs[0], outputs[0]);
  return CROSSKERN_OK;
}

// One network serves every case, as in an application, so that what one run leaves for the next shows.
int reset(const crosskern_context*) { return CROSSKERN_OK; }

runner::Model open() {
  network_run = find<void(void*, const void*, void*)>("network", "run");
  network = find<void*()>("network", "create")();
  if (!network) refuse("init: network_create returned null");
  if (!find<bool(void*)>("network", "init")(network)) refuse("init: network_init returned false");
  static int64_t shapes[2][kMaxRank];
  static const crosskern_tensor input = describe("input", "get_input_rank", "get_input_shape", shapes[0]);
  static const crosskern_tensor output = describe("output", "get_output_rank", "get_output_shape", shapes[1]);
  static const crosskern_info info = {CROSSKERN_ABI_VERSION, "network", "", 1, 1, &input, &output, 0, 0, 1};
  return {&info, run, reset, nullptr, run_no_steps, 1, nullptr, nullptr};
}

}  // namespace blueoil

void list_tensors(FILE* list, const crosskern_tensor* tensors, int count, const crosskern_dims* dims, int& axes) {
  fprintf(list, "%d%c", count, 0);
  for (int i = 0; i < count; ++i) {
    const crosskern_tensor& tensor = tensors[i];
    fprintf(list, "%s%c%d%c%d%c", tensor.name, 0, tensor.dtype, 0, tensor.rank, 0);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (const int n = dims ? dims->of_axis[axes++] : -1; n >= 0) {
        fprintf(list, "%d %" PRId64 " %" PRId64 " %s%c", n, dims->dims[n].min, dims->dims[n].max, dims->dims[n].name,
                0);
      } else {
        fprintf(list, "%" PRId64 "%c", tensor.shape[axis], 0);
      }
    }
  }
}

void send_tensors(const crosskern_info& info, const crosskern_dims* dims) {
  char* text;
  size_t size;
  FILE* list = open_memstream(&text, &size);
  if (!list) exit(3);
  int axes = 0;
  list_tensors(list, info.inputs, info.input_count, dims, axes);
  list_tensors(list, info.outputs, info.output_count, dims, axes);
  fclose(list);
  send(0, text, size);
  free(text);
}

void send_libc_version() {
  char version[64] = "another C library";
#ifdef _CS_GNU_LIBC_VERSION
  confstr(_CS_GNU_LIBC_VERSION, version, sizeof version);
#endif
  send(0, version, strlen(version));
}

}  // namespace

int main(int count, char** arguments) {
  if (port::probe(count, arguments)) return 0;
  const bool is_blueoils = count == 3 && strcmp(arguments[2], "blueoil") == 0;
  if (!is_blueoils && (count != 4 || strcmp(arguments[2], "crosskern") != 0)) {
    fputs("usage: loader LIBRARY crosskern PREFIX, or loader LIBRARY blueoil\n", stderr);
    return 2;
  }
  port::take_streams();
  send_libc_version();
  library = dlopen(arguments[1], RTLD_NOW);
  if (!library) refuse("dlopen: %s", dlerror());
  const runner::Model model = is_blueoils ? blueoil::open() : open_crosskern(arguments[3]);
  send_tensors(*model.info, model.dims);
  return runner::serve(model);
}
