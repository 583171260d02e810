// The stand-in's runtime and descriptors. A breach of the calling protocol is logged, and the call fails.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "stand_in.h"

struct aclOpExecutor {
  std::string name;
  uint64_t size;
  Kernel kernel;
  char* workspace = nullptr;
  bool is_repeatable = false;
};

namespace {

bool is_initialised, is_poisoned;
int device = -1;
unsigned open_devices;
std::string error_text, returned_text;
std::map<const void*, std::string> live;  // with its kind. Nothing is really freed, so no address is used twice.
std::map<const char*, std::vector<char>> memory;
std::vector<aclOpExecutor*> queued;

void Log(const std::string& text) {
  const int file = open(getenv("STAND_IN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(file, "%s\n", text.c_str());
  close(file);
}

int Breach(const std::string& text) {
  Log("breach: " + text);
  return Fail(100000, text.c_str());
}

bool Is(const void* handle, const char* kind) { return live.count(handle) && live[handle] == kind; }

template <class T>
T* Make(const char* kind, T value) {
  T* made = new T(value);
  live[made] = kind;
  return made;
}

int Destroy(const void* handle, const char* kind) {
  if (!Is(handle, kind)) return Breach(std::string("no such ") + kind + " to destroy");
  if (!queued.empty()) return Breach(std::string(kind) + " destroyed while a kernel is queued");
  live.erase(handle);
  return 0;
}

size_t Width(aclDataType type) {
  if (type == ACL_INT8 || type == ACL_UINT8 || type == ACL_BOOL) return 1;
  if (type == ACL_FLOAT16 || type == ACL_BF16 || type == ACL_INT16) return 2;
  return type == ACL_INT64 || type == ACL_DOUBLE ? 8 : 4;
}

template <class T>
T As(const void* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

// A float of 16 bits with this many bits of fraction, or its bits. The sign is apart, and there is no NaN.
double FromShort(unsigned bits, int fraction) {
  const int bias = (1 << (14 - fraction)) - 1, exponent = (bits & 0x7fff) >> fraction;
  const double digits = (bits & ((1 << fraction) - 1)) + (exponent ? 1 << fraction : 0);
  return std::ldexp(bits >> 15 ? -digits : digits, (exponent ? exponent : 1) - bias - fraction);
}

uint16_t ToShort(double value, int fraction) {
  const int least = 2 - (1 << (14 - fraction)), exponent = value ? std::max(std::ilogb(value), least) : least;
  const int digits = std::nearbyint(std::ldexp(std::abs(value), fraction - exponent));
  return (std::signbit(value) << 15) + ((exponent - least) << fraction) + digits;
}

double Load(const void* bytes, aclDataType type) {
  if (type == ACL_FLOAT) return As<float>(bytes);
  if (type == ACL_DOUBLE) return As<double>(bytes);
  if (type == ACL_FLOAT16 || type == ACL_BF16) return FromShort(As<uint16_t>(bytes), type == ACL_BF16 ? 7 : 10);
  if (type == ACL_INT64) return As<int64_t>(bytes);
  if (type == ACL_INT32) return As<int32_t>(bytes);
  if (type == ACL_INT16) return As<int16_t>(bytes);
  return type == ACL_INT8 ? As<int8_t>(bytes) : As<uint8_t>(bytes);
}

char* Element(const aclTensor& x, const Sizes& index) {
  int64_t at = x.offset;
  for (size_t axis = 0; axis < x.shape.size(); ++axis) {
    if (x.shape[axis] > 1) at += index.at(index.size() - x.shape.size() + axis) * x.strides[axis];
  }
  return OnDevice(x.address + at * Width(x.type), Width(x.type));
}

int64_t Product(const Sizes& sizes) {
  int64_t product = 1;
  for (int64_t size : sizes) product *= size;
  return product;
}

template <class List, class T>
List* MakeList(const char* kind, const char* item, const T* values, uint64_t size) {
  for (uint64_t n = 0; n < size; ++n) {
    if (!Is(values[n], item)) return Breach("a list of something else"), nullptr;
  }
  return Make(kind, List{{{values, values + size}}});
}

template <class List>
int DestroyList(const List* list, const char* kind, const char* item) {
  if (int status = Destroy(list, kind)) return status;
  for (auto* each : list->items) Destroy(each, item);
  return 0;
}

}  // namespace

int64_t aclTensor::Size() const { return Product(shape); }

double aclTensor::Get(const Sizes& index) const { return Load(Element(*this, index), type); }

void aclTensor::Set(const Sizes& index, double value) const {
  const float narrow = value;
  int64_t whole = type == ACL_BOOL ? value != 0 : int64_t(value);
  if (type == ACL_FLOAT16 || type == ACL_BF16) whole = ToShort(value, type == ACL_BF16 ? 7 : 10);
  const void* bytes = type == ACL_FLOAT ? (const void*)&narrow : type == ACL_DOUBLE ? (const void*)&value : &whole;
  memcpy(Element(*this, index), bytes, Width(type));
}

int Fail(int status, const char* text) {
  error_text += std::string(text) + "\n        TraceBack (most recent call last):\n        in the stand-in\n";
  return status;
}

char* OnDevice(const char* address, size_t size) {
  auto block = memory.upper_bound(address);
  if (block == memory.begin()) return nullptr;
  const size_t start = address - (--block)->first;
  return start + size <= block->second.size() ? block->second.data() + start : nullptr;
}

void ForEach(const Sizes& shape, const std::function<void(const Sizes&)>& visit) {
  Sizes index(shape.size());
  for (int64_t count = Product(shape); count--;) {
    visit(index);
    for (size_t axis = shape.size(); axis-- && ++index[axis] == shape[axis];) index[axis] = 0;
  }
}

int Plan(const char* name, std::vector<const void*> needed, uint64_t workspace, Kernel kernel, uint64_t* size,
         aclOpExecutor** executor) {
  for (const void* handle : needed) {
    if (!handle) return Fail(kNullArgument, "EZ1001: a required argument is null.");
    if (!live.count(handle)) return Breach("an argument is no descriptor");
  }
  *size = workspace;
  *executor = Make("executor", aclOpExecutor{name, workspace, kernel});
  return 0;
}

int Launch(const char* name, void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream) {
  if (!Is(executor, "executor") || executor->name != name) return Breach("the executor is spent, or another call's");
  live.erase(executor);
  if (!Is(stream, "stream")) return Breach("no such stream");
  executor->workspace = static_cast<char*>(workspace);
  if (size != executor->size) return Breach("the size of the workspace is not the one that was asked for");
  if (size && (!OnDevice(executor->workspace, size) || uintptr_t(workspace) % 64)) return Breach("a bad workspace");
  Log(std::string("launch: ") + name + " on " + std::to_string(device));
  queued.push_back(executor);
  return 0;
}

extern "C" {

int aclInit(const char*) { return std::exchange(is_initialised, true) ? 100002 : (Log("initialised"), 0); }

int aclFinalize() {
  if (!std::exchange(is_initialised, false) || open_devices) return Breach("finalised out of order");
  return Log("finalised"), 0;
}

const char* aclGetRecentErrMsg() {
  returned_text = std::exchange(error_text, "");
  return returned_text.empty() ? nullptr : returned_text.c_str();
}

const char* aclrtGetSocName() { return "StandIn"; }

int aclrtGetDeviceCount(uint32_t* count) {
  const int devices = atoi(getenv("STAND_IN_DEVICES"));
  return devices < 0 ? Fail(507899, "EL0003: the driver does not answer.") : (*count = devices, 0);
}

int aclrtSetDevice(int32_t index) {
  if (!is_initialised || index >= atoi(getenv("STAND_IN_DEVICES"))) return Breach("that device cannot be set");
  open_devices |= 1 << (device = index);
  return 0;
}

int aclrtResetDevice(int32_t index) {
  if (!(open_devices >> index & 1) || !live.empty()) return Breach("a reset of a device that is closed or in use");
  open_devices ^= 1 << index;
  return 0;
}

int aclrtCreateStream(aclrtStream* stream) {
  if (device < 0) return Breach("a stream without a device");
  if (is_poisoned) return Fail(kCoreException, "EE9999: the context has been aborted.");
  *stream = Make("stream", 0);
  return 0;
}

int aclrtSynchronizeStream(aclrtStream stream) {
  if (!Is(stream, "stream")) return Breach("no such stream");
  for (aclOpExecutor* executor : std::exchange(queued, {})) {
    if (int status = executor->kernel(executor->workspace)) return is_poisoned = true, status;
  }
  return 0;
}

// The stream is the last thing that a call gives back, so whatever is left has leaked.
int aclrtDestroyStream(aclrtStream stream) {
  if (int status = Destroy(stream, "stream")) return status;
  for (const auto& [_, kind] : live) Breach("a leak of " + kind);
  return Log("released"), 0;
}

int aclrtMalloc(void** address, size_t size, int policy) {
  if (device < 0 || !size || policy < 0 || policy > 2) return Breach("a bad allocation");
  if (size > 1 << 28) return Fail(207001, "EL0004: there is not that much memory.");
  *address = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memory[static_cast<char*>(*address)].resize(size);
  live[*address] = "memory";
  return 0;
}

int aclrtFree(void* address) {
  const int status = Destroy(address, "memory");
  if (!status) memory.erase(static_cast<char*>(address));
  return status;
}

int aclrtMemset(char* address, size_t room, int32_t value, size_t size) {
  if (size > room || !OnDevice(address, room)) return Breach("a fill outside an allocation");
  return memset(OnDevice(address, size), value, size), 0;
}

int aclrtMemcpy(char* to, size_t room, const char* from, size_t size, int kind) {
  char *to_device = OnDevice(to, room), *from_device = OnDevice(from, size);
  if (!queued.empty()) return Breach("a copy while a kernel is queued");
  if (!size || size > room || kind != (to_device ? 1 : 2) || !to_device == !from_device) return Breach("a bad copy");
  return memcpy(to_device ? to_device : to, from_device ? from_device : from, size), 0;
}

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType type, const int64_t* strides,
                           int64_t offset, aclFormat format, const int64_t* storage, uint64_t axes, char* address) {
  aclTensor x{
      {shape, shape + rank}, {strides, strides + rank}, {storage, storage + axes}, offset, type, format, address};
  int64_t last = offset;
  for (uint64_t axis = 0; axis < rank; ++axis) last += (shape[axis] - 1) * strides[axis];
  if (x.Size() && last >= Product(x.storage)) return Breach("a view beyond its storage"), nullptr;
  if (!OnDevice(address, Product(x.storage) * Width(type)) || uintptr_t(address) % 64) {
    return Breach("a storage that is not aligned memory of the device"), nullptr;
  }
  return Make("tensor", x);
}

aclScalar* aclCreateScalar(char* value, aclDataType type) {
  if (!value || OnDevice(value, 1)) return Breach("a scalar that is not on the host"), nullptr;
  return Make("scalar", aclScalar{Load(value, type)});
}

aclIntArray* aclCreateIntArray(const int64_t* x, uint64_t n) { return Make("ints", aclIntArray{{{x, x + n}}}); }
aclFloatArray* aclCreateFloatArray(const float* x, uint64_t n) { return Make("floats", aclFloatArray{{{x, x + n}}}); }
aclBoolArray* aclCreateBoolArray(const bool* x, uint64_t n) {
  return Make("bools", aclBoolArray{{std::vector<bool>(x, x + n)}});
}
aclTensorList* aclCreateTensorList(const aclTensor* const* x, uint64_t n) {
  return MakeList<aclTensorList>("tensors", "tensor", x, n);
}
aclScalarList* aclCreateScalarList(const aclScalar* const* x, uint64_t n) {
  return MakeList<aclScalarList>("scalars", "scalar", x, n);
}

int aclDestroyTensor(const aclTensor* x) { return Destroy(x, "tensor"); }
int aclDestroyScalar(const aclScalar* x) { return Destroy(x, "scalar"); }
int aclDestroyIntArray(const aclIntArray* x) { return Destroy(x, "ints"); }
int aclDestroyFloatArray(const aclFloatArray* x) { return Destroy(x, "floats"); }
int aclDestroyBoolArray(const aclBoolArray* x) { return Destroy(x, "bools"); }
int aclDestroyTensorList(const aclTensorList* x) { return DestroyList(x, "tensors", "tensor"); }
int aclDestroyScalarList(const aclScalarList* x) { return DestroyList(x, "scalars", "scalar"); }

int aclGetViewShape(const aclTensor* x, int64_t** shape, uint64_t* rank) {
  if (!Is(x, "tensor")) return Breach("the shape of no tensor");
  *shape = new int64_t[*rank = x->shape.size()];
  std::copy(x->shape.begin(), x->shape.end(), *shape);
  return 0;
}

int aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  return Is(executor, "executor") ? (executor->is_repeatable = true, 0) : Breach("no such executor");
}

int aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  if (Is(executor, "executor") && !executor->is_repeatable) return Breach("only a repeatable executor is destroyed");
  return Destroy(executor, "executor");
}
}
