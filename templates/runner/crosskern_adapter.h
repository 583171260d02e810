// What an adapter defines, so that `crosskern verify --adapter` can call code from another generator.
//
// An adapter is one file of C or C++, and this header comes before its first line. Each function returns 0 if it
// succeeds. Any other status fails the case.
#ifndef CROSSKERN_ADAPTER_H
#define CROSSKERN_ADAPTER_H

#include <stddef.h>
#include <stdint.h>

// The suite's tensors. For the inputs, and likewise for the outputs, it defines:
//
//   CROSSKERN_INPUT_COUNT       how many there are
//   crosskern_input_sizes       an array with the bytes of each
//   CROSSKERN_INPUT_0_SIZE      the bytes of the first
//   CROSSKERN_INPUT_0_DIM_1     the extent of its axis 1
//   crosskern_input_0_type      the type of its elements
#include "crosskern_tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

// Required. Runs the network once. The tensors are dense, in the suite's order, and aligned only to their elements.
// It must write every element of the outputs, and leave the inputs as they are.
int crosskern_run(const void* const* inputs, void* const* outputs);

// Optional. It is called once, before anything else.
int crosskern_setup(void);

// Optional. Puts the network's state back to its start, before each case.
int crosskern_reset(void);

#ifdef __cplusplus
}
#endif

#endif
