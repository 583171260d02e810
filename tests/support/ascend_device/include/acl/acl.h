// The part of CANN's interface that the launcher of ascend-910b uses, for the stand-in in runtime.cpp.
#pragma once

#include <stddef.h>
#include <stdint.h>

extern "C" {

typedef int aclError;
typedef void *aclrtContext, *aclrtStream;

static const int ACL_SUCCESS = 0, ACL_ERROR_REPEAT_INITIALIZE = 100002;
enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST };
enum aclrtMemcpyKind { ACL_MEMCPY_HOST_TO_HOST, ACL_MEMCPY_HOST_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST };

aclError aclInit(const char* settings);
const char* aclGetRecentErrMsg();
aclError aclrtCreateContext(aclrtContext* context, int32_t device);
aclError aclrtSetCurrentContext(aclrtContext context);
aclError aclrtGetCurrentContext(aclrtContext* context);
aclError aclrtCreateStream(aclrtStream* stream);
aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclrtMalloc(void** memory, size_t size, aclrtMemMallocPolicy policy);
aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind kind);
}
