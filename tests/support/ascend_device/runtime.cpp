// Stands in for CANN's runtime, and refuses any call that is out of order or out of bounds.
//
// Its device memory is apart from the host's and starts as NaNs. A launch runs only when the stream is synchronised,
// with the kernel of that name in the library STAND_IN_KERNELS, which was built for the CPU. The function that
// STAND_IN_FAULT names fails.
#include <acl/acl.h>
#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

namespace {

struct Binary {
  std::string name, core;
  size_t operands;
};

struct Launch {
  const Binary* binary;
  uint32_t blocks;
  std::vector<char*> operands;
};

constexpr uint64_t kFfts = 0xFF75;
bool is_initialised;
int the_context, the_stream;
thread_local void* current;
std::string message;
std::vector<char> memory;
std::map<const void*, const Binary*> functions;
std::set<std::string> stub_names;
std::vector<Launch> queue;

bool is_on_device(const void* start, size_t size) {
  const char* first = static_cast<const char*>(start);
  return memory.data() <= first && first + size <= memory.data() + memory.size();
}

bool is_planted(const char* function) {
  const char* fault = getenv("STAND_IN_FAULT");
  return fault && !strcmp(fault, function);
}

void run(const Launch& launch) {
  void* library = dlopen(getenv("STAND_IN_KERNELS"), RTLD_NOW);
  void* entry = library ? dlsym(library, ("_mlir_ciface_" + launch.binary->name).c_str()) : nullptr;
  if (!entry || launch.operands.size() > 64) abort();
  struct {
    char *allocated, *aligned;
    int64_t offset, size, stride;
  } memrefs[66] = {};
  std::array<intptr_t, 72> w = {};  // on Linux, a function ignores the words after its own
  size_t count = 2;
  for (char* operand : launch.operands) memrefs[count++] = {operand, operand, 0, 0, 1};
  for (size_t i = 0; i < count; ++i) w[i] = reinterpret_cast<intptr_t>(&memrefs[i]);
  w[count] = launch.blocks, w[count + 1] = w[count + 2] = 1;
  for (uint32_t block = launch.blocks; block--;) {  // cores keep no order
    w[count + 3] = block;
    std::apply(reinterpret_cast<void (*)(...)>(entry), w);
  }
}

}  // namespace

#define REQUIRE(condition) \
  if (!(condition)) return message = "the stand-in needs " #condition, 107000
#define ENTER(condition)                                                \
  if (is_planted(__func__)) return message = "a planted fault", 507015; \
  REQUIRE(condition)

extern "C" {

aclError aclInit(const char*) {
  ENTER(true);
  if (is_initialised) return ACL_ERROR_REPEAT_INITIALIZE;
  is_initialised = true;
  puts("as CANN does with ASCEND_SLOG_PRINT_TO_STDOUT, this prints a log"), fflush(stdout);
  return 0;
}

const char* aclGetRecentErrMsg() { return message.empty() ? nullptr : message.c_str(); }

aclError aclrtCreateContext(aclrtContext* context, int32_t device) {
  ENTER(is_initialised && device == 0);
  current = *context = &the_context;
  return 0;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  ENTER(context == &the_context);
  current = context;
  return 0;
}

aclError aclrtGetCurrentContext(aclrtContext* context) { return (*context = current) ? 0 : 107002; }

aclError aclrtCreateStream(aclrtStream* stream) {
  ENTER(current);
  *stream = &the_stream;
  return 0;
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  ENTER(current && stream == &the_stream);
  for (const Launch& launch : queue) run(launch);
  queue.clear();
  return 0;
}

aclError aclrtMalloc(void** start, size_t size, aclrtMemMallocPolicy) {
  ENTER(current && size > 0 && memory.empty());
  memory.assign(size, char(0xFF));
  *start = memory.data();
  return 0;
}

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind kind) {
  ENTER(current && queue.empty() && size <= room);
  REQUIRE(is_on_device(to, size) == (kind == ACL_MEMCPY_HOST_TO_DEVICE));
  REQUIRE(is_on_device(from, size) == (kind == ACL_MEMCPY_DEVICE_TO_HOST));
  memcpy(to, from, size);
  return 0;
}

int32_t rtGetC2cCtrlAddr(uint64_t* address, uint32_t* length) {
  ENTER(current);
  *address = kFfts, *length = 8;
  return 0;
}

struct rtDevBinary_t {
  uint32_t magic, version;
  const void* data;
  uint64_t length;
};

int32_t rtDevBinaryRegister(const rtDevBinary_t* given, void** handle) {
  ENTER(current && given->version == 0);
  Binary* binary = new Binary;
  std::istringstream text(std::string(static_cast<const char*>(given->data), given->length));
  REQUIRE(text >> binary->name >> binary->core >> binary->operands && text.eof());
  REQUIRE(given->magic == (binary->core == "AIV" ? 0x41415246u : 0x43554245u));
  *handle = binary;
  return 0;
}

int32_t rtFunctionRegister(void* handle, const void* stub, const char* stub_name, const void* name, uint32_t mode) {
  const Binary* binary = static_cast<const Binary*>(handle);
  ENTER(current && mode == 0 && binary->name == static_cast<const char*>(name));
  REQUIRE(functions.emplace(stub, binary).second && stub_names.insert(stub_name).second);
  return 0;
}

int32_t rtKernelLaunch(const void* stub, uint32_t blocks, void* arguments, uint32_t size, void* shared, void* stream) {
  ENTER(current && stream == &the_stream && !shared && functions.count(stub));
  const Binary* binary = functions[stub];
  REQUIRE(0 < blocks && blocks <= (binary->core == "AIV" ? 40u : 20u) && size == 8 * (3 + binary->operands) + 16);
  char** pointers = static_cast<char**>(arguments);
  const Launch launch = {binary, blocks, {pointers + 3, pointers + 3 + binary->operands}};
  uint32_t grid[3];
  memcpy(grid, pointers + 3 + binary->operands, sizeof grid);
  REQUIRE(reinterpret_cast<uint64_t>(pointers[0]) == kFfts && grid[0] == blocks && grid[1] == 1 && grid[2] == 1);
  for (char* operand : launch.operands) REQUIRE(is_on_device(operand, 1));
  queue.push_back(launch);
  return 0;
}
}
