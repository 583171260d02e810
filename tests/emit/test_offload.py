"""What the manifest says of each step, held against the shapes and against the machine code."""

import json
import re
import shlex

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from crosskern.build.host import compiler
from crosskern.compiler import compile_graph
from crosskern.emit import offload
from crosskern.importers import load_graph
from crosskern.ir.dtypes import FLOAT32, INT8, INT32
from crosskern.ir.graph import Source, standing_for
from crosskern.network import build_project
from crosskern.ops import linear, quantised
from crosskern.ops.basic import apply, cast
from crosskern.targets import TARGETS
from tests.support.graphs import Batch
from tests.support.models import ROOT, crosskern, run
from tests.support.slow import slow_on_hexagon

on_hexagon = pytest.mark.parametrize("target", ["hexagon-hvx"], indirect=True)

# Instructions, as a mask and its value. Any of HVX is in one of two classes.
HVX = (0xF800_0000, 0x1800_0000), (0xF800_0000, 0x2800_0000)
ARITHMETIC = {
    "byte_dot": (0xFFE0_20C0, 0x1900_2080),  # Vx.w += vrmpy(Vu.ub, Rt.b), or Rt.ub
    "byte_depthwise": (0xFFE0_00E0, 0x1C00_00E0),  # Vxx.w = vmpy(Vu.h, Vv.h), or +=
    "binary": (0xFFE0_2000, 0x1E20_0000),  # Vd.b = vlut32(Vu.b, Vv.b, #u3)
}


def mixed_graph():
    """An int8 convolution of 6*16 sums of 3*8 products, and a float product of 6*5 sums of 16."""
    b = Batch()
    with standing_for([Source("first", "Conv", "sums")]):
        sums = quantised.conv(b.input((1, 8, 8), INT8), 0, b.constant((3, 8, 16), INT8), linear.window([3]), [(0, 0)])
    with standing_for([Source("second", "MatMul", "y")]):
        b.output(linear.matmul(cast(sums, FLOAT32), b.constant((16, 5))), "y")
    return b.graph


def plan(files, target):
    return json.loads(files["manifest.json"])["targets"][target.name]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_target_counts_the_work_of_each_step(target):
    project = compile_graph(mixed_graph(), [target])
    files = project.files
    steps = plan(files, target)["steps"]
    first, second = (step for step in steps if step["multiply_accumulates"])
    assert (first["multiply_accumulates"], second["multiply_accumulates"]) == (6 * 16 * 24, 6 * 5 * 16)
    assert plan(files, target)["multiply_accumulates"] == 2304 + 480
    assert first["written_bytes"] == 4 * 6 * 16
    assert (second["read_bytes"], second["written_bytes"]) == (4 * (6 * 16 + 16 * 5), 4 * 6 * 5)
    if target.name != "hexagon-hvx":
        assert {step["unit"] for step in steps} == {"cpu"} and offload(*project.plans) is None


def test_the_share_and_the_reasons():
    share = offload(compile_graph(mixed_graph(), [TARGETS["hexagon-hvx"]]).plans[0])
    assert (share.unit, share.offloaded_multiply_accumulates, share.multiply_accumulates) == ("hvx", 2304, 2784)
    assert share.percent == pytest.approx(82.759, abs=1e-3)
    first, second = (step for step in share.steps if step.multiply_accumulates)
    assert (first.name, first.is_offloaded, second.name, second.is_offloaded) == ("first", True, "second", False)
    assert "float32" in second.reason and all(step.is_offloaded != bool(step.reason) for step in share.steps)


def test_nothing_to_multiply_is_nothing_offloaded():
    b = Batch()
    b.output(apply("divide", b.input([64], INT32), b.input([64], INT32)), "y")
    share = offload(compile_graph(b.graph, [TARGETS["hexagon-hvx"]]).plans[0])
    assert share.percent == 0 and [step.reason for step in share.steps] == ["divide of int32 has no vector form"]


def functions(path):
    """The instruction words of each function. Those with no parse bits hold two short scalar instructions."""
    with path.open("rb") as file:
        elf = ELFFile(file)
        text = elf.get_section_by_name(".text")
        words = np.frombuffer(text.data(), "<u4")
        for symbol in elf.get_section_by_name(".symtab").iter_symbols():
            if symbol["st_info"]["type"] == "STT_FUNC":
                own = words[(symbol["st_value"] - text["sh_addr"]) // 4 :][: symbol["st_size"] // 4]
                yield symbol.name, own[own & 0xC000 != 0]


def holds(words, *patterns):
    return any((words & mask == value).any() for mask, value in patterns)


def check_the_machine_code(graph, target):
    """Each step's function has HVX instructions if and only if the manifest says so, and nothing else has any."""
    project = compile_graph(graph, [target])
    share, seen = offload(*project.plans), set()
    for name, words in functions(build_project(graph, project).products.runner):
        found = re.match(r"_ZN12_GLOBAL__N_12ck\d+([a-z_]+)_(\d+)E", name)
        step = share.steps[int(found[2])] if found else None
        assert holds(words, *HVX) == bool(step and step.is_offloaded), name
        if step:
            seen.add((step.kernel, step.is_offloaded))
        if step and step.kernel in ARITHMETIC:
            assert holds(words, ARITHMETIC[step.kernel]), name
    assert seen == {(step.kernel, step.is_offloaded) for step in share.steps}
    return share


@on_hexagon
def test_the_binary_has_hvx_where_the_manifest_says(target):
    share = check_the_machine_code(mixed_graph(), target)
    assert {step.is_offloaded for step in share.steps} == {True, False}


@on_hexagon
@pytest.mark.parametrize(
    ("name", "percent"),
    [(f"tflite_{name}", 95) for name in ("resnet8_int8", "vww_int8", "kws_int8", "mobilenet_v2_uint8")]
    + [("pb_lmnet_w1a2", 90)],
)
def test_real_networks_run_on_hvx(name, percent, corpus, target):
    if "mobilenet" in name:
        slow_on_hexagon(target)
    (model,) = (corpus / name).glob("model.*")
    assert check_the_machine_code(load_graph(model, {}), target).percent >= percent


@on_hexagon
def test_a_compiler_for_no_operating_system_gives_a_static_library(target, tmp_path, monkeypatch):
    """Zig's plain Clang stands where the Hexagon SDK's would: the same driver, with no C library at all."""
    zig, clang = compiler(target).command[0], tmp_path / "hexagon-clang++"
    headers = "-nostdinc", "-isystem", f"{zig.removesuffix('zig')}lib/include"
    command = shlex.join([zig, "clang", "--target=hexagon", "-Qunused-arguments", *headers])
    clang.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    clang.chmod(0o755)
    project, build = tmp_path / "project", tmp_path / "build"
    crosskern("generate", ROOT / "examples/digits_int8/model.tflite", "-o", project, "-t", target.name)
    run("cmake", "-S", project, "-B", build, f"-DCMAKE_CXX_COMPILER={clang}")
    run("cmake", "--build", build)
    assert [path.name for path in build.glob("libmodel*")] == ["libmodel.a"]
    symbols = [line.split() for line in run("readelf", "-sW", build / "libmodel.a").splitlines()]
    defined, needed = ({s[7] for s in symbols if len(s) == 8 and (s[6] == "UND") == want} for want in (False, True))
    assert "model_run" in defined and any("byte_dot" in name for name in defined)
    assert all(name.startswith(("mem", "__hexagon_", "_GLOBAL_OFFSET_TABLE_")) for name in needed - defined)

    monkeypatch.setenv("CROSSKERN_CXX_HEXAGON_HVX", str(clang))
    assert "but no program to run" in crosskern("doctor", "-t", target.name, status=3)
