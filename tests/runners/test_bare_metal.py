"""The Cortex-M targets under qemu: faults, memory, counts of instructions, and both compilers."""

import csv
import json
import re
import shlex

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from crosskern import verify
from crosskern.build import host
from crosskern.debugging.session import Request, debug
from crosskern.importers import load_graph
from crosskern.network import build
from crosskern.targets import TARGETS
from crosskern.verification.plan import model_job
from crosskern.verification.run_options import run_options
from tests.kernels.cases import FAMILIES
from tests.kernels.test_properties import random_batch
from tests.support.firmware import plant_in_steps
from tests.support.models import ROOT, crosskern, doubling_suite, node, run, run_module, save_case, save_onnx
from tests.support.slow import slow_when_emulated

DIGITS = ROOT / "examples/digits_int8"


def on(*names):
    return pytest.mark.parametrize("target", [f"cortex-{name}" for name in names], indirect=True)


@on("m0", "m4", "m55")
def test_a_fault_is_a_failure_with_its_cause(target, tmp_path, monkeypatch):
    """Case n has the input n, by which the planted code tells the cases apart."""
    has_mpu = target.name != "cortex-m0"
    nowhere = 0xF0001000 if has_mpu else 0x30000000
    hidden = 'volatile float* p = y; asm("" : "+r"(p));'
    faults = {
        "__builtin_trap();": "an instruction that this core does not have",
        'for (;;) asm volatile("push {r0-r7}");': "a stack overflow",
        'asm volatile("add sp, %0; push {r0}" : : "l"(-40000));': "a stack overflow",
        f"{hidden} p[6] = 1;": "past the end of a buffer",
        f"{hidden} p[-1] = 1;": "a write before the start of a buffer",
        f"{hidden} y[1] = p[7];": "an access past the end of a buffer" if has_mpu else "",
        f"*reinterpret_cast<volatile int*>({nowhere}) = 1;": "where there is no memory" if has_mpu else "a bad or unal",
    }
    plant_in_steps(monkeypatch, " ".join(f"if (y[0] == {2 * n}) {{ {text} }}" for n, text in enumerate(faults)))
    doubling_suite(tmp_path)
    for n in range(len(faults) + 1):
        save_case(tmp_path / f"case{n}", [np.full((2, 3), n, np.float32)], [np.full((2, 3), 2 * n, np.float32)])
    *failed, sound = verify(tmp_path, target.name)
    for result, cause in zip(failed, faults.values(), strict=True):
        assert result.exit_status == 1 and cause in result.message, result.message
    assert sound.passed


@on("m0", "m4", "m55")
def test_instructions_are_counted_exactly(target, tmp_path, monkeypatch):
    """The longest loop outlasts several turns of the timer."""
    trips = 1, 1001, 10_000_001
    choice = f"static const unsigned trips[] = {{{', '.join(map(str, trips))}}}; unsigned n = trips[x0[0]];"
    plant_in_steps(
        monkeypatch, choice + r'asm volatile(".syntax unified\n 1: subs %0, #1\n bne 1b" : "+l"(n) : : "cc");'
    )
    save_onnx(tmp_path / "model.onnx", [node("Add", ["x", "x"], ["y"])], {"x": np.int32([0])}, ["y"])
    for n in range(len(trips)):
        save_case(tmp_path / f"case{n}", [np.int32([n])], [np.int32([2 * n])])
    results = verify(tmp_path, target.name, max_instructions=1_000_000)
    counts = [result.budget[0].value for result in results]
    assert [count - counts[0] for count in counts] == [2 * (n - 1) for n in trips] and 10 < counts[0] < 300
    assert [result.exit_status for result in results] == [0, 0, 1]


def test_a_budget_of_instructions_is_not_judged_elsewhere(tmp_path):
    (result,) = verify(doubling_suite(tmp_path, "[budget]\nmax_instructions = 1"))
    assert result.passed and result.budget[0].value is None and "Cortex-M" in result.budget[0].reason


@on("m4")
def test_the_profile_counts_each_layer_of_a_chain(target, tmp_path):
    shown = crosskern("profile", DIGITS, "-t", target.name, "--csv", tmp_path / "p.csv", "--html", tmp_path / "p.html")
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text("utf-8-sig").splitlines()))
    whole = int(re.search(r"Whole run: ([\d,]+) instructions", shown)[1].replace(",", ""))
    assert f"{whole:,} instructions" in (tmp_path / "p.html").read_text()
    assert sum(int(row["instructions"]) for row in rows) == pytest.approx(whole, rel=0.02)
    for row in rows:  # no instruction does more than two products
        assert int(row["instructions"]) > int(row["multiply_accumulates"]) / 2
    assert [verify(DIGITS, target.name, max_instructions=n).exit_status for n in (whole + 200, whole - 200)] == [0, 1]


@on("m0")
def test_an_integer_network_has_no_floats_and_keeps_its_weights_as_bytes(target):
    built = build(load_graph(DIGITS / "model.tflite", {}), target)
    assert not re.search(r"__aeabi_[fd]|__aeabi_u?[il]2[fd]", run("arm-none-eabi-nm", built.products.runner))
    assert built.sizes.weights < (DIGITS / "model.tflite").stat().st_size


@on("m4")
def test_a_model_that_does_not_fit_is_refused_with_both_sizes(target, tmp_path):
    def message(count):
        x = np.zeros(count, np.float32)
        save_onnx(tmp_path / "model.onnx", [node("Neg", ["x"], ["y"])], {"x": x}, ["y"])
        save_case(tmp_path / "case", [x], [x])
        (result,) = verify(tmp_path, target.name)
        assert result.exit_status == 2
        return result.message

    assert "at least 4,800,000 bytes of RAM, but cortex-m4 has 4,194,304" in message(600_000)
    assert re.search(r"with its runner the model needs 4,2\d\d,\d+ bytes of RAM, .* has 4,194,304", message(524_000))
    shown = crosskern("generate", tmp_path / "model.onnx", "-o", tmp_path / "out", "-t", target.name)
    assert "RAM:   4,192,000 bytes" in shown and "Note: with its runner" in shown


@on("m55")
def test_debug_finds_a_faulty_layer_inside_a_chain(target, monkeypatch):
    plant_in_steps(monkeypatch, "if (row == 4) y[5] ^= 64;", lambda x: x.name == "widening_depthwise" and x.band)
    (found,) = debug(model_job(DIGITS, target, run_options()), Request(cases=["one"]))
    assert (found.culprit.operator, found.culprit.verdict) == ("DEPTHWISE_CONV_2D", "wrong kernel")
    assert [layer.operator for layer in found.layers if layer.verdict == "wrong kernel"] == ["DEPTHWISE_CONV_2D"]
    assert all(layer.rerun_max_error == 0 for layer in found.layers if layer.verdict == "inherited" and layer.is_stored)


@on("m0", "m4", "m55")
def test_clang_builds_them_too(target, monkeypatch):
    if target.name == "cortex-m0":
        slow_when_emulated(target)
    monkeypatch.setenv(host.compiler_variable(target), shlex.join(host.compiler(TARGETS["hexagon-hvx"]).command))
    assert "clang" in host.compiler_title(target)
    random_batch([name for name in FAMILIES if name != "integer_chain"], 1, [1, *target.name.encode()]).check(target)


@on("m4")
def test_nothing_but_the_image_is_loaded_into_flash(target):
    """qemu would fill the rest of a segment with zeros. Past the flash's end, the board has the vectors again."""
    with build(load_graph(DIGITS / "model.tflite", {}), target).products.runner.open("rb") as file:
        in_flash = [x.header for x in ELFFile(file).iter_segments("PT_LOAD") if x["p_paddr"] < target.memory.ram_start]
    assert in_flash and all(segment.p_memsz == segment.p_filesz for segment in in_flash)


@on("m4")
def test_an_export_and_pytest_run_them(target, tmp_path):
    suite = doubling_suite(tmp_path / "suite")
    crosskern("verify", suite, "-t", target.name, "--export", tmp_path / "export")
    crosskern("verify", tmp_path / "export", "--json", tmp_path / "results.json")
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (result["target"], result["outcome"], result["emulated"]) == (target.name, "passed", True)
    assert "1 passed" in run_module("pytest", "--crosskern", suite, "--crosskern-target", target.name, cwd=tmp_path)
