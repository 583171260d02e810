// What the parts of the stand-in for CANN share. See __init__.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#define ACLNN_API __attribute__((visibility("default")))

using aclnnStatus = int32_t;
using aclrtStream = void*;
using Sizes = std::vector<int64_t>;

enum aclDataType : int {
  ACL_FLOAT = 0,
  ACL_FLOAT16 = 1,
  ACL_INT8 = 2,
  ACL_INT32 = 3,
  ACL_UINT8 = 4,
  ACL_INT16 = 6,
  ACL_INT64 = 9,
  ACL_DOUBLE = 11,
  ACL_BOOL = 12,
  ACL_BF16 = 27,
};
enum aclFormat : int { ACL_FORMAT_NCHW = 0, ACL_FORMAT_ND = 2 };
enum Status { kNullArgument = 161001, kInvalidArgument = 161002, kCoreException = 507015 };

struct aclTensor {
  Sizes shape, strides, storage;
  int64_t offset;
  aclDataType type;
  aclFormat format;
  char* address;  // on the device, so reading it here would crash

  int64_t Size() const;
  double Get(const Sizes& index) const;  // which is broadcast
  void Set(const Sizes& index, double value) const;
};
struct aclScalar {
  double value;
};
template <class T>
struct Items {
  std::vector<T> items;
};
struct aclIntArray : Items<int64_t> {};
struct aclFloatArray : Items<float> {};
struct aclBoolArray : Items<bool> {};
struct aclTensorList : Items<const aclTensor*> {};
struct aclScalarList : Items<const aclScalar*> {};
struct aclOpExecutor;

// A kernel gets its workspace, and returns a status.
using Kernel = std::function<int(char* workspace)>;

int Fail(int status, const char* text);
char* OnDevice(const char* address, size_t size);  // the bytes behind an address, or null
void ForEach(const Sizes& shape, const std::function<void(const Sizes&)>& visit);
// The first phase. Each of `needed` must be a live descriptor. The kernel runs only when the stream is synchronised.
int Plan(const char* name, std::vector<const void*> needed, uint64_t workspace, Kernel kernel, uint64_t* size,
         aclOpExecutor** executor);
int Launch(const char* name, void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream);

#define SECOND_PHASE(name)                                                                                   \
  extern "C" aclnnStatus name(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream) { \
    return Launch(#name, workspace, size, executor, stream);                                                 \
  }
