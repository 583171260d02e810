"""Shared libraries that crosskern did not generate."""

from crosskern.build.host import compiler
from crosskern.targets import TARGETS
from tests.support.models import run

# Doubles a 2x3 array, with Blueoil's interface. It prints, as those libraries do.
BLUEOILS = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
extern "C" {
void absent();
void* network_create() { puts("creating"); return malloc(1); }
bool network_init(void*) { return true; }
void network_delete(void* network) { free(network); }
int network_get_input_rank(void*) { return 2; }
int network_get_output_rank(void*) { return 2; }
void network_get_input_shape(void*, int32_t* shape) { shape[0] = 2, shape[1] = 3; }
void network_get_output_shape(void*, int32_t* out) { out[0] = 2, out[1] = 3; }
void network_run(void*, const float* x, float* y) {
  puts("running");
  for (int i = 0; i < 6; ++i) y[i] = 2 * x[i];
}
}
"""
GENERIC = TARGETS["generic"]


def compiled(path, source, *flags, target=GENERIC):
    run(*compiler(target).command, "-shared", "-fPIC", "-o", path, "-xc++", "-", "-xnone", *flags, input=source)
    return path


def blueoils(folder, old="", new="", *flags, target=GENERIC):
    assert old in BLUEOILS
    return compiled(folder / "lib.so", BLUEOILS.replace(old, new), *flags, target=target)
