"""The innermost loop of each hot kernel, from the compiler's assembly for a typical layer."""

import re
import subprocess
from dataclasses import replace

import numpy as np

from crosskern.build.host import compiler
from crosskern.compiler import compile_graph
from crosskern.emit import write_project
from crosskern.ir.dtypes import INT8, INT32
from crosskern.ops import linear
from crosskern.ops.basic import constant
from tests.support.graphs import Batch

# The data's extent and channels, the window and its stride, the outputs, the groups, and the type.
LAYERS = {
    "float, 1x1": (14, 96, 1, 1, 192, 1, "float32"),
    "float, 3x3, stride 2": (49, 32, 3, 2, 64, 1, "float32"),
    "float, 3x3, Winograd": (26, 64, 3, 1, 64, 1, "float32"),
    "float, depthwise": (50, 32, 3, 1, 32, 32, "float32"),
    "float, one output": (52, 16, 5, 1, 1, 1, "float32"),
    "float, one row": (1, 256, 1, 1, 256, 1, "float32"),
    "int8, 1x1": (14, 96, 1, 1, 192, 1, "int8"),
    "int8, 3x3": (26, 64, 3, 1, 64, 1, "int8"),
    "int8, depthwise": (50, 32, 3, 1, 32, 32, "int8"),
    "1-bit, 3x3": (18, 128, 3, 1, 128, 1, "uint8"),
}
WORK = re.compile(r"\s(fmla|smlal2?|sdot|smmla|tbl|vmlal?\S*|vcnt\S*)\s")
_STORE = re.compile(r"\tv?st(?!.*\[(sp|x29))")
_SPILL = re.compile(r"\s(v?(ld|st)\S*)\s+\{?[dqv]\d.*\[(sp|x29)\b")


def _layer(b, extent, channels, size, stride, outputs, groups, dtype):
    shape, window = (size, size, channels // groups, outputs), linear.window([size] * 2, [stride] * 2)
    w = constant(np.ones(shape), INT8) if dtype == "uint8" else b.constant(shape, dtype)
    x = b.input((1, extent, extent, channels), dtype)
    y = linear.conv(x, w, window, [(0, 0)] * 2, groups, None if dtype == "float32" else INT32)
    return replace(y, kind=replace(y.kind, span=(0, 3))) if dtype == "uint8" else y


def inner_loops(target, folder):
    """For each layer, the instructions of the innermost loop that has most of its arithmetic."""
    b = Batch()
    for name, sizes in LAYERS.items():
        b.output(_layer(b, *sizes), name)
    write_project(compile_graph(b.graph, [target]), folder)
    flags = (
        "-O2",
        "-std=c++17",
        "-fPIC",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-fno-schedule-insns",
        *target.flags,
    )
    command = *compiler(target).required(target), *flags, "-S", "-o", "-", folder / f"src/{target.name}/model.cpp"
    assembly = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    kernels = r"(?:dot|integer_dot|matrix_dot|winograd|depthwise|integer_depthwise|inner|binary)"
    bodies = re.findall(rf"^\w+\d{kernels}_(\d+)E[\w.]*:\n(.*?)\t\.size", assembly, re.MULTILINE | re.DOTALL)
    bodies.sort(key=lambda found: int(found[0]))
    hottest = (max(_loops(body), key=lambda loop: len(work(loop)), default=[]) for _, body in bodies)
    return dict(zip(LAYERS, hottest, strict=True))


def _loops(body):
    """Those that hold no other loop: the ones that only sum, or else the ones that store results too."""
    loops = []
    for label, text in re.findall(r"^(\.L\d+):\n((?:(?!\.L\d+:).*\n)*)", body, re.MULTILINE):
        if loop := re.match(rf"(?s).*?\t(b\S*|cbn?z)\s[^\n]*{label}\n", text):
            loops.append([line for line in loop[0].splitlines() if re.match(r"\t[a-z]", line)])
    return [loop for loop in loops if work(loop) and not any(map(_STORE.match, loop))] or loops


def work(loop):
    return [line for line in loop if WORK.search(line)]


def spills(loop):
    """Vectors that go to or come from the stack."""
    return [line for line in loop if _SPILL.search(line)]
