"""Generated code against the NumPy evaluator. CROSSKERN_SEEDS sets how many batches each family gets."""

import os
import re
from dataclasses import replace

import pytest

from crosskern.build.host import runs_natively
from crosskern.errors import EnvironmentFailure
from crosskern.ir.evaluate import evaluate
from crosskern.lowering import lower
from crosskern.network import build
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.kernels.cases import FAMILIES, HVX_KERNELS, KERNELS
from tests.support.graphs import Batch, assert_matches
from tests.support.slow import SLOW_TESTS, is_native, slow_on_hexagon, slow_when_emulated

SEEDS = range(int(os.environ.get("CROSSKERN_SEEDS", "1")))


def random_batch(families, count, seed):
    batch = Batch(seed)
    for _ in range(count):
        for family in families:
            batch.output(FAMILIES[family](batch), family)
    return batch


def case_count(family, target):
    """The targets share the kernels' loops, and each draws other cases."""
    if SLOW_TESTS or len(SEEDS) > 1:
        return 30
    if family == "integer_chain":  # each has several layers
        return 8 if is_native(target) or target.name == "x86-avx512" else 3
    if is_native(target):
        return 30
    if target.has_hvx:  # its vector unit has kernels of its own
        return 20 if family.startswith(("integer", "binary")) else 8
    if target.name == "aarch64-dotprod" and not family.startswith("integer_"):  # the same C++ as for aarch64-neon
        return 3
    if target.name == "aarch64-i8mm" and family not in ("integer_conv", "integer_matmul"):  # and as for that
        return 2
    return 10


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_evaluator(family, seed, target):
    random_batch([family], case_count(family, target), [seed, *target.name.encode()]).check(target)


@pytest.mark.parametrize("target", ["cortex-m0", "cortex-m4", "cortex-m55", "wasm-simd128"], indirect=True)
def test_every_family_in_one_build(target):
    """`make test` gives these targets few of the tests that take each family apart."""
    random_batch(FAMILIES, 2, list(target.name.encode())).check(target)


@pytest.mark.parametrize("target", ["riscv64-rvv"], indirect=True)
def test_risc_v_is_right_at_every_vector_length(target):
    b = random_batch(FAMILIES, 2, list(target.name.encode()))
    built, expected = build(b.graph, target), evaluate(b.graph, b.arrays)
    for length in 128, 256, 512, 1024:
        longer = replace(target, emulated_cpu=target.emulated_cpu.replace("vlen=128", f"vlen={length}"))
        with replace(built, target=longer).start() as runner:
            for actual, wanted in zip(runner.run(*b.arrays), expected, strict=True):
                assert_matches(actual, wanted)
    with pytest.raises(EnvironmentFailure, match=r"lacks instructions that code for riscv64-rvv needs \(v\)"):
        replace(built, target=replace(target, emulated_cpu="rv64")).start()


@pytest.mark.parametrize("family", KERNELS)
def test_the_cases_reach_their_kernel(family, target):
    plan = lower(optimise(random_batch([family.__name__], 24, 0).graph), target)
    kernel = (HVX_KERNELS if target.has_hvx else KERNELS)[family]
    if target.has_byte_dot and family.__name__ == "integer_depthwise":
        kernel = "integer_depthwise"
    if target.is_microcontroller and family.__name__ == "integer_depthwise":
        kernel = "widening_depthwise"
    assert any(step.name == "byte_sums" for step in plan.steps) == bool(target.byte_kernel and kernel == "integer_dot")
    names = [re.sub("matrix_dot|byte_sums", "integer_dot", step.name) for step in plan.steps]
    assert names.count(kernel) >= 15


@pytest.mark.parametrize(("family", "kernel"), [("few_outputs", "inner"), ("transposes", "transposed")])
@pytest.mark.parametrize("name", ["x86-avx2", "aarch64-neon"])
def test_the_cases_reach_the_kernels_that_hexagon_lacks(family, kernel, name):
    steps = lower(optimise(random_batch([family], 24, 0).graph), TARGETS[name]).steps
    assert sum(bool(nest.kernel and nest.kernel.name == kernel) for step in steps for nest in step.nests) >= 15


def test_optimising_for_size(target):
    slow_on_hexagon(target)
    b = random_batch(["integer_conv", "integer_depthwise", "integer_matmul", "binary"], 4, list(target.name.encode()))
    small, fast = (len(lower(optimise(b.graph), target, Options(optimize=goal)).weights) for goal in ("size", "speed"))
    assert small == fast if target.has_hvx or target.is_microcontroller else small < fast
    b.check(target, options=Options(optimize="size"))


@pytest.mark.parametrize("seed", SEEDS)
def test_is_clean_under_sanitisers(seed, target, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-Werror -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all")
    if not (SLOW_TESTS or target.has_hvx):  # optimising what the sanitisers add takes several times as long
        monkeypatch.setenv("CMAKE_BUILD_TYPE", "Debug")
    if target.has_hvx:  # no run-time library; the traps catch a misaligned load, which qemu lets through
        monkeypatch.setenv("CXXFLAGS", "-Werror -fsanitize=undefined -fsanitize-trap=undefined")
    elif not target.has_shared_library:
        slow_when_emulated(target)
        traps = "-fsanitize-undefined-trap-on-error" if target.is_microcontroller else "-fsanitize-trap=undefined"
        if target.name == "cortex-m55":  # GCC 12 misjudges how far the short branches of these checks must reach
            traps += " -fno-sanitize=null"
        monkeypatch.setenv("CXXFLAGS", f"-Werror -fsanitize=undefined {traps}")
    elif not runs_natively(target):
        if target.name != "aarch64-neon":
            slow_when_emulated(target)
        monkeypatch.setenv("QEMU_LD_PREFIX", f"/usr/{target.architecture.triplet}")
        monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # the leak checker needs ptrace, which qemu lacks
    random_batch(FAMILIES, 2, [seed, 1, *target.name.encode()]).check(target)
