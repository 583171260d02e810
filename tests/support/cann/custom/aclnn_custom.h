// A custom package: an aclnnAbs with planted faults, and calls that CANN does not have.
#pragma once

#include "stand_in.h"

#ifdef __cplusplus
extern "C" {
#endif

ACLNN_API aclnnStatus aclnnAbsGetWorkspaceSize(const aclTensor* self, aclTensor* out, uint64_t* workspaceSize,
                                               aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnPolynomialGetWorkspaceSize(const aclTensor* x, const aclFloatArray* coefficients,
                                                      float shift, char* signOptional, const aclTensor* out,
                                                      uint64_t* workspaceSize, aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnOpaqueGetWorkspaceSize(const aclTensor* x, void* handle, const aclTensor* out,
                                                  uint64_t* workspaceSize, aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnUndefinedGetWorkspaceSize(const aclTensor* self, aclTensor* out, uint64_t* workspaceSize,
                                                     aclOpExecutor** executor);

#ifdef __cplusplus
}
#endif
