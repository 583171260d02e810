"""Generated code checks the processor that it runs on, and a library with several levels picks one. qemu plays each."""

import ctypes
import json
import shlex
import shutil
import struct
import subprocess

import numpy as np
import pytest

import crosskern
from crosskern.boards.choice import choose_board
from crosskern.build import host
from crosskern.compiler import compile_graph
from crosskern.emit import project, write_project
from crosskern.ir.dtypes import INT32
from crosskern.ir.graph import Graph, Port, State
from crosskern.lowering import threads
from crosskern.network import build
from crosskern.ops.basic import apply, constant, placeholder
from crosskern.ops.linear import matmul
from crosskern.options.switches import Options
from crosskern.runners.process import Command
from crosskern.targets import ANY_LEVEL, NAMED, TARGETS
from tests.support import bochs
from tests.support.models import ROOT, doubling_suite, missing, normal, run
from tests.support.recording import command
from tests.support.sensitive_models import tied_layers

X, W = (np.random.default_rng(0).integers(-127, 128, shape, np.int8) for shape in ((8, 32), (32, 16)))
SUMS = X.astype(np.int32) @ W


def accumulator():
    """Each run adds an int8 product to its state, which starts at 7."""
    x, total = placeholder(X.shape, X.dtype), placeholder(SUMS.shape, INT32)
    y = apply("add", total, matmul(x, constant(W), INT32))
    return Graph((Port("x", x),), (Port("y", y),), (State(total, y, np.full(SUMS.shape, 7, np.int32)),))


def installed(name):
    target = NAMED[name]
    if not (host.compiler(target).is_found and shutil.which(target.architecture.emulator.split()[0])):
        missing(f"the compiler or the emulator of {name} is missing; run `make setup`")
    return target


@pytest.fixture
def core(monkeypatch):
    """Makes qemu run every program, as this core."""

    def choose(name):
        def emulator(target):
            return target.architecture and host.Tool((*target.architecture.emulator.format(name).split(),), True, "")

        monkeypatch.setattr(host, "emulator", emulator)

    return choose


@pytest.mark.parametrize(
    ("name", "cpus"),
    [
        (
            "x86-avx2",
            ["qemu64", "Nehalem", "max,-fma", "max,-xsave"],
        ),  # the last cannot save AVX registers
        ("x86-avxvnni", ["max"]),
        ("x86-avx512", ["qemu64", "max"]),
        ("armv7-neon", ["cortex-a9,neon=off"]),
        ("aarch64-dotprod", ["cortex-a53"]),
        ("aarch64-i8mm", ["cortex-a53", "cortex-a76"]),
    ],
)
def test_a_processor_that_lacks_the_level_gets_an_error(core, name, cpus):
    built = build(accumulator(), installed(name))
    requests = (Command.TARGET,), (Command.RUN, 0, 0), (Command.RESET,)
    frames = b"".join(struct.pack(f"<{len(words) + 1}Q", 8 * len(words), *words) for words in requests)
    for cpu in cpus:
        core(cpu)
        with pytest.raises(crosskern.EnvironmentFailure, match=f"lacks instructions that code for {name} needs"):
            built.start()
        program = *host.launcher(built.target), built.products.runner
        replies = subprocess.run(program, input=frames, capture_output=True, check=True).stdout
        assert replies[16:].startswith(name.encode()) and replies.count(b"this processor lacks") == 2


def test_the_loader_in_this_process_blames_the_machine():
    native = (TARGETS[name] for name in ("x86-avxvnni", "x86-avx512", "aarch64-i8mm"))
    own = host.resolve_targets(["native"])[0].architecture
    if not (lacking := [t for t in native if t.architecture == own and not host.runs_natively(t)]):
        pytest.skip("this processor has every level")
    built = build(accumulator(), lacking[0])
    with pytest.raises(crosskern.EnvironmentFailure, match="this processor lacks"):
        built.load()
    assert ctypes.CDLL(str(built.products.shared_library)).model_run(None, None, None) == 5


@pytest.mark.parametrize("headers", [("old/net.h", "include/fresh.h"), ("include/fresh.h", "old/net.h")])
def test_an_older_header_may_come_first_or_last(tmp_path, headers):
    write_project(compile_graph(accumulator(), [TARGETS["generic"]], name="fresh"), tmp_path)
    shutil.copytree(ROOT / "tests/stored/c-abi-1", tmp_path / "old")
    source = "".join(f'#include "{header}"\n' for header in headers) + "int status = CROSSKERN_ERROR_PROCESSOR;\n"
    run("cc", "-std=c99", "-pedantic", "-Werror", "-fsyntax-only", "-xc", "-", input=source, cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "picks"),
    [
        ("x86-any", {"qemu64": "generic", "max,-xsave": "generic", "max": "x86-avx2"}),
        ("aarch64-any", {"cortex-a53": "aarch64-neon", "cortex-a76": "aarch64-dotprod", "max": "aarch64-i8mm"}),
    ],
)
def test_each_core_picks_its_level_and_keeps_state(core, monkeypatch, name, picks):
    monkeypatch.setattr(threads, "MIN_CYCLES", 1)
    monkeypatch.setattr(project, "_POOL_CYCLES", 0)
    built = build(accumulator(), installed(name), Options(threads=2))
    for cpu, level in picks.items():
        core(cpu)
        with built.start() as runner:
            assert runner.level() == level
            first, second = runner.run(X), runner.run(X)
            runner.reset()
            np.testing.assert_array_equal([*first, *second, *runner.run(X)], [7 + SUMS, 7 + 2 * SUMS, 7 + SUMS])


@pytest.mark.skipif(not bochs.host_is_x86(), reason="Bochs is used only on x86 hosts")
def test_a_core_with_avx512_picks_that_level(monkeypatch):
    if not shutil.which("bochs-bin"):
        missing("Bochs is missing; run `make toolchains`")
    monkeypatch.setattr(host, "emulator", lambda target: host.Tool(bochs.launcher(), True, ""))
    with build(accumulator(), NAMED["x86-any"]).start() as runner:
        assert runner.level() == "x86-avx512"
        np.testing.assert_array_equal([*runner.run(X), *runner.run(X)], [7 + SUMS, 7 + 2 * SUMS])


def entry(graph, name):
    return json.loads(compile_graph(graph, [NAMED[name]]).files["manifest.json"])["targets"][name]


def test_levels_share_what_is_equal():
    x, bias = placeholder([64, 64], np.dtype("float32")), normal(64, 64)
    floats = Graph((Port("x", x),), (Port("y", apply("add", x, constant(bias))),))
    x86, arm = entry(floats, "x86-any"), entry(floats, "aarch64-any")
    assert [*x86["levels"]] == ["generic", "x86-avx2", "x86-avx512"] and [*arm["levels"]] == ["aarch64-neon"]
    assert x86["weight_bytes"] == arm["weight_bytes"] == bias.nbytes
    for name, target in ANY_LEVEL.items():
        joined, alone = entry(accumulator(), name), [entry(accumulator(), level.name) for level in target.levels]
        assert [level["steps"] for level in joined["levels"].values()] == [one["steps"] for one in alone]
        assert joined["arena_bytes"] == max(one["arena_bytes"] for one in alone)


def test_only_its_name_chooses_one():
    assert not any(target.levels for target in host.resolve_targets(["native", "all"], to_run=False))


def test_results_name_the_level_that_ran(core, tmp_path):
    """The suite's ties are put back where that level stores them, in a build and in an export."""
    name, suite = installed("aarch64-any").name, tmp_path / "suite"
    command("record", tied_layers(tmp_path / "tied.onnx"), "-o", suite, "--range=-1:1", "--cases=1")
    command("verify", suite, "-t", name, "--export", tmp_path / "export")
    for cpu, level in ("cortex-a53", "aarch64-neon"), ("max", "aarch64-i8mm"):
        core(cpu)
        for (result,) in crosskern.verify(suite, name, strict=True), crosskern.verify(tmp_path / "export", strict=True):
            assert (result.outcome, result.target, result.level) == ("passed", name, level) and result.flips


def test_a_failure_is_debugged_on_its_level(core, tmp_path):
    name, suite = installed("x86-any").name, doubling_suite(tmp_path / "suite", error=1)
    core("max")
    (result,) = crosskern.verify(suite, name)
    assert result.outcome == "failed" and shlex.split(result.debug_command)[3:5] == ["-t", "x86-avx2"]
    for refusing in ("debug", "profile"):
        with pytest.raises(crosskern.InputError, match="choose one with -t: generic, x86-avx2"):
            command(refusing, suite, "-t", name)


def test_a_library_says_that_it_has_levels(core, tmp_path):
    name, suite = installed("x86-any").name, doubling_suite(tmp_path / "suite")
    command("generate", suite / "model.onnx", "-o", tmp_path / "net", "-t", "x86-avx2", "-t", name, "--name", "net")
    run("cmake", "-S", tmp_path / "net", "-B", tmp_path / "build", "-GNinja", "--toolchain=toolchains/x86-any.cmake")
    run("cmake", "--build", tmp_path / "build", "--target", "net_shared")
    core("Nehalem")
    for targets, target in (None, name), ("x86-avx2", "x86-avx2"):
        (result,) = crosskern.verify(suite, targets, library=tmp_path / "build/libnet.so")
        assert (result.outcome, result.target, result.level) == ("passed", target, "generic")


def test_a_board_takes_the_levels_of_its_architecture(tmp_path):
    (path := tmp_path / "boards.toml").write_text('[pi]\nhost = "pi.example"\ntargets = ["aarch64-neon"]')
    choice = choose_board("pi", path)
    assert choice.targets(["aarch64-any", "all"]) == [NAMED["aarch64-any"], NAMED["aarch64-neon"]]
    with pytest.raises(crosskern.InputError, match="does not list x86-any"):
        choice.targets(["x86-any"])
