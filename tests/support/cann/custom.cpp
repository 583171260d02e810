// A custom package. Its aclnnAbs replaces the built-in one, and the length of its vector of floats plants a fault.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstring>

#include "custom/aclnn_custom.h"

namespace {

enum Fault {
  kNone = 16,
  kWrongValue,
  kLastUnwritten,
  kStridesIgnored,
  kInputChanged,
  kWriteBesideView,
  kWriteBeforeStorage,
  kCopyPastStorage,
  kWriteInPadding,  // which is allowed
  kWritePastWorkspace,
  kUnsetWorkspaceRead,
  kWrongShape,
  kShapeTooLarge,
  kRefused,
  kNoKernel,
  kNotInstalled,
  kNoExecutor,
  kHugeWorkspace,
  kLaunchFails,
  kException,
  kCrash,
  kHang,
};
constexpr size_t kWorkspace = 256;

int Abs(const aclTensor* x, aclTensor* out, char* workspace) {
  const int64_t fault = x->Size();
  if (fault == kException) return Fail(kCoreException, "EZ9999: the address of a read is out of range.");
  if (fault == kCrash) raise(SIGSEGV);
  while (fault == kHang) pause();
  aclTensor dense = *x;
  dense.strides = {1};
  for (int64_t n = 0; n < x->Size() - (fault == kLastUnwritten); ++n) {
    out->Set({n}, std::abs((fault == kStridesIgnored ? &dense : x)->Get({n})) + (fault == kWrongValue && n == 3));
  }
  const size_t size = x->Size() * sizeof(float);
  if (fault == kInputChanged) x->Set({0}, 9);
  if (fault == kWriteBesideView) *OnDevice(out->address + sizeof(float), 1) ^= 1;
  if (fault == kWriteBeforeStorage) *OnDevice(out->address - 1, 1) ^= 1;
  if (fault == kCopyPastStorage) memcpy(OnDevice(out->address + size, 128), OnDevice(x->address + size, 128), 128);
  if (fault == kWriteInPadding) memset(OnDevice(out->address + size, 32), 0, 32);
  if (fault == kWritePastWorkspace) memset(OnDevice(workspace, kWorkspace + 64), 0, kWorkspace + 64);
  if (fault == kUnsetWorkspaceRead) out->Set({0}, out->Get({0}) + *reinterpret_cast<float*>(OnDevice(workspace, 4)));
  if (fault == kWrongShape) --out->shape[0];
  if (fault == kShapeTooLarge) ++out->shape[0];
  return 0;
}

bool launch_fails;

}  // namespace

aclnnStatus aclnnAbsGetWorkspaceSize(const aclTensor* x, aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  const int64_t fault = x->Size();
  if (fault == kRefused) return Fail(kInvalidArgument, "EZ1001: 不支持 this length.");
  if (fault == kNoKernel) return Fail(561003, "EZ9903: no binary has this key.");
  if (fault == kNotInstalled) return Fail(561112, "EZ9903: binary_info_config.json is missing.");
  if (fault == kNoExecutor) return 0;
  if (fault == kNone) Fail(0, "EZ0000: a text that no error comes with.");
  launch_fails = fault == kLaunchFails;
  const auto kernel = [=](char* workspace) { return Abs(x, out, workspace); };
  return Plan("aclnnAbs", {x, out}, fault == kHugeWorkspace ? ~uint64_t{0} : kWorkspace, kernel, size, executor);
}

extern "C" aclnnStatus aclnnAbs(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream) {
  const int status = Launch("aclnnAbs", workspace, size, executor, stream);
  return launch_fails ? Fail(361001, "EE1001: the second of its kernels was not launched.") : status;
}

aclnnStatus aclnnPolynomialGetWorkspaceSize(const aclTensor* x, const aclFloatArray* coefficients, float shift,
                                            char* sign, const aclTensor* out, uint64_t* size,
                                            aclOpExecutor** executor) {
  const double factor = sign && !strcmp(sign, "负") ? -1 : 1;
  const auto kernel = [=](char*) {
    ForEach(x->shape, [&](const Sizes& i) {
      double sum = 0;
      for (float coefficient : coefficients->items) sum = sum * (x->Get(i) + shift) + coefficient;
      out->Set(i, factor * sum);
    });
    return 0;
  };
  return Plan("aclnnPolynomial", {x, coefficients, out}, 0, kernel, size, executor);
}
SECOND_PHASE(aclnnPolynomial)

aclnnStatus aclnnOpaqueGetWorkspaceSize(const aclTensor*, void*, const aclTensor*, uint64_t*, aclOpExecutor**) {
  return kInvalidArgument;
}
SECOND_PHASE(aclnnOpaque)
