"""A generated project in other people's builds: firmware with a Makefile, installed packages, and other systems."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from crosskern.build import host
from crosskern.system.validation import encode_toml
from crosskern.targets import TARGETS
from tests.support.firmware import FIRMWARE
from tests.support.models import ROOT, crosskern, doubling_suite, node, run, save_onnx
from tests.support.slow import slow

PAINTER = r"""
#include "board.h"
#include "digits.h"
extern char stack_bottom[];
static _Alignas(DIGITS_ALIGNMENT) char arena[DIGITS_ARENA_SIZE], x[DIGITS_INPUT_0_SIZE], y[DIGITS_OUTPUT_0_SIZE];
void on_fault(void) {}
int main(void) {
  const void *inputs[] = {x};
  void *outputs[] = {y};
  const crosskern_context context = {.size = sizeof context, .arena = arena};
  volatile char *top, *p;
  for (unsigned i = 0; i < sizeof x; i++) x[i] = 0x4b + i % 3;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (p = stack_bottom; p < top; p++) *p = 0x5a;
  digits_run(inputs, outputs, &context);
  for (p = stack_bottom; *p == 0x5a;) p++;
  for (int unit = 1000; unit; unit /= 10) uart_put('0' + (top - p) / unit % 10);
  return 0;
}
"""


def make(folder, *arguments):
    settings = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": ""}
    return run("make", "--no-print-directory", "run", *arguments, cwd=folder, env=os.environ | settings, timeout=300)


@pytest.fixture
def firmware(tmp_path):
    shutil.copytree(ROOT / "examples/digits_int8", tmp_path / "digits_int8")
    return shutil.copytree(FIRMWARE, tmp_path / "firmware", ignore=shutil.ignore_patterns("build"))


def check_stack(folder, printed, *arguments):
    """A program that paints its stack finds what a run really takes."""
    (folder / "main.c").write_text(PAINTER)
    shown = make(folder, *arguments)
    bound = int(re.search(r"stack: at most ([\d,]+) bytes", printed + shown)[1].replace(",", ""))
    assert bound / 2 < int(shown[-4:]) <= bound


@pytest.mark.parametrize("target", ["cortex-m4"], indirect=True)
def test_the_example_firmware_classifies_a_digit(target, firmware):
    shown = make(firmware)
    assert shown.endswith("It is a 7\n")
    flash = int(re.search(r"flash: ([\d,]+) bytes", shown)[1].replace(",", ""))
    linked = int(run("arm-none-eabi-size", firmware / "build/firmware.elf").split()[6])
    assert flash - 500 < linked < flash + 1500  # it drops a few unused functions, and adds its own
    check_stack(firmware, shown)


@pytest.mark.parametrize("target", ["cortex-m0"], indirect=True)
def test_the_bound_on_the_stack_covers_the_c_library(target, firmware):
    nodes = [node("Tan", ["x"], ["t"]), node("Pow", ["x", "t"], ["y"])]
    model = save_onnx(firmware / "model.onnx", nodes, {"x": [6]}, ["y"])
    check_stack(firmware, "", f"MODEL={model}", f"TARGET={target.name}", "CORE=-mthumb -mcpu=cortex-m0")


def test_the_makefile_fragment_has_each_targets_own_flags_and_objects(tmp_path):
    flags = {name: [f'-DTEXT="{name} $x #\'"', "-include", str(tmp_path / f"{name}.h")] for name in "ab"}
    (tmp_path / "t.toml").write_bytes(encode_toml({name: {"base": "generic", "flags": flags[name]} for name in "ab"}))
    model = save_onnx(tmp_path / "net.onnx", [node("Neg", ["x"], ["y"])], {"x": [3]}, ["y"])
    for name in "ab":
        (tmp_path / f"{name}.h").write_text("char mark[] = TEXT;")
    crosskern("generate", model, "-o", tmp_path / "net", "--target-file", tmp_path / "t.toml")
    (tmp_path / "Makefile").write_text("include net/src/$(T)/sources.mk\nrun: $(net_OBJECTS)\n\tcat $^ > all")
    for name in "ab":
        make(tmp_path, f"T={name}")
        assert f"{name} $x #'".encode() in (tmp_path / "all").read_bytes()


CALLER = r"""
#include <stdio.h>
#include "net.h"
static _Alignas(NET_ALIGNMENT) char arena[NET_ARENA_SIZE];
int main(void) {
  float x[3] = {1, 2, 3}, y[3];
  const void *inputs[] = {x};
  void *outputs[] = {y};
  crosskern_context context = {.size = sizeof context, .arena = arena};
  return net_run(inputs, outputs, &context) || printf("%g %g %g\n", y[0], y[1], y[2]) < 0;
}
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("net"), {"w": np.float32([2.5, -1, 7])}
    model = save_onnx(folder / "net.onnx", [node("Mul", ["x", "w"], ["y"])], {"x": [3]}, ["y"], weights)
    crosskern("generate", model, "-o", folder / "net", "-t", "generic", "-t", "wasm-simd128")
    (folder / "main.c").write_text(CALLER)
    return folder


def test_it_installs_a_cmake_package_and_a_pc_file(net, tmp_path):
    run("cmake", "-S", net / "net", "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "build")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nfind_package(net REQUIRED)\n"
        f'add_executable(app "{net}/main.c")\ntarget_link_libraries(app net::net)\n'
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/app") == "2.5 -2 21\n"
    settings = os.environ | {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    run(
        "cc",
        net / "main.c",
        *run("pkg-config", "--cflags", "--libs", "net", env=settings).split(),
        "-o",
        tmp_path / "a",
    )
    assert run(tmp_path / "a", env={"LD_LIBRARY_PATH": prefix / "lib"}) == "2.5 -2 21\n"


def zig(triplet):
    return *host.compiler(TARGETS["wasm-simd128"]).command, "-target", triplet, "-O2", "-g0"


def compiled(net, target, triplet, folder):
    """Compiles the manifest's list of sources, as an IDE would."""
    sources = json.loads((net / "net/manifest.json").read_text())["targets"][target]["source_files"]
    objects = [folder / f"{n}.o" for n in range(len(sources))]
    for source, made in zip(sources, objects, strict=True):
        run(*zig(triplet), *source["flags"], "-Wall", "-Werror", "-c", source["path"], "-o", made, cwd=net / "net")
    return objects


def linked(net, target, triplet, folder):
    run(
        *zig(triplet),
        f"-I{net}/net/include",
        net / "main.c",
        *compiled(net, target, triplet, folder),
        "-o",
        folder / "a.exe",
    )
    return folder / "a.exe"


@slow
@pytest.mark.parametrize(("triplet", "magic"), [("aarch64-macos", b"\xcf\xfa\xed\xfe"), ("x86_64-windows-gnu", b"MZ")])
def test_it_links_for_other_systems(triplet, magic, net, tmp_path):
    """These programs are only linked. Zig first builds its run-time libraries for each system."""
    program = linked(net, "generic", triplet, tmp_path).read_bytes()
    assert program.startswith(magic) and (net / "net/src/generic/net_weights.bin").read_bytes() in program


@pytest.mark.parametrize(
    ("triplet", "magic", "symbol"),
    [
        ("aarch64-macos", b"\xcf\xfa\xed\xfe", b"\0_net_weights\0"),
        ("x86_64-windows-gnu", b"\x64\x86", b"net_weights\0"),
    ],
)
def test_it_compiles_for_other_systems(triplet, magic, symbol, net, tmp_path):
    code, weights = (path.read_bytes() for path in compiled(net, "generic", triplet, tmp_path))
    assert weights.startswith(magic) and symbol in code and symbol in weights


@slow
@pytest.mark.parametrize("target", ["wasm-simd128"], indirect=True)
def test_a_program_of_ones_own_runs_as_webassembly(target, net, tmp_path):
    assert run(*host.launcher(target), linked(net, target.name, "wasm32-wasi", tmp_path)) == "2.5 -2 21\n"


@pytest.mark.parametrize("flag", ["-Ofast", "-ffast-math", "-ffinite-math-only", "-funsafe-math-optimizations"])
def test_fast_math_does_not_compile(flag, net):
    command = "c++", "-std=c++17", flag, "-E", net / "net/src/generic/model.cpp", "-o", os.devnull
    assert "change this network's results" in run(*command, status=1)
    run(*command, "-O2", "-fno-fast-math")


def test_a_toolchain_in_the_environment_is_never_ignored_in_silence(tmp_path, monkeypatch):
    monkeypatch.setenv("CMAKE_TOOLCHAIN_FILE", "/opt/sdk/toolchain.cmake")
    assert "CMAKE_TOOLCHAIN_FILE is ignored" in crosskern("verify", doubling_suite(tmp_path), "-t", "generic")


@pytest.mark.parametrize("target", ["armv7-neon"], indirect=True)
def test_a_cross_compiler_in_cxx_is_not_blamed_on_the_code(target, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", host.compiler(target).command[0])
    shown = crosskern("verify", doubling_suite(tmp_path), status=3)
    assert "builds for arm-linux-gnueabihf; correct or unset CXX" in shown
