"""Kinds of fault, and how each is planted: in one step's C++, in its packed weights, in a kernel, or in a pass."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np

from crosskern import passes
from crosskern.compiler import pipeline
from crosskern.ir import expr, kinds
from crosskern.ir.evaluate import static_value
from crosskern.ops.basic import constant
from crosskern.passes.rewrite import rewrite

KERNELS = "dot|integer_dot|binary|depthwise"
_TYPES = {"float": "<f4", "int32_t": "<i4", "int16_t": "<i2", "int8_t": "i1", "uint8_t": "u1"}


def _parts(source, step):
    """The match of a step's call, and the text of its function."""
    call = re.search(rf"case {step}:.*?return (\w+)\((.*?)\);", source, re.DOTALL)
    return call, re.search(rf"CROSSKERN_STEP {call[1]}\(.*?\n}}\n", source, re.DOTALL)[0]


@dataclass(frozen=True)
class InStep:
    """The first match in a copy of the step's function, so that steps which share it stay right."""

    kernels: str
    pattern: str
    replacement: str | Callable

    def plant(self, files, target, step):
        path = f"src/{target}/model.cpp"
        source = files[path].decode()
        call, function = _parts(source, step)
        changed = re.sub(self.pattern, self.replacement, function, count=1)
        if changed == function:
            return None
        source = f"{source[: call.start(1)]}mutant{source[call.end(1) :]}"
        source = source.replace(function, f"{function}\n{changed.replace(call[1], 'mutant', 1)}", 1)
        return files | {path: source.encode()}


@dataclass(frozen=True)
class InWeights:
    """`change` gets the packed weights from the start of one of the step's constants, which `position` picks."""

    kernels: str
    ctype: str
    position: int
    change: Callable

    def plant(self, files, target, step):
        call, _ = _parts(files[f"src/{target}/model.cpp"].decode(), step)
        offsets = re.findall(rf"at<const {self.ctype}>\(weights, (\d+)\)", call[2])
        if not -len(offsets) <= self.position < len(offsets):
            return None
        path = f"src/{target}/model_weights.bin"
        weights = bytearray(files[path])
        self.change(np.frombuffer(weights, _TYPES[self.ctype], offset=int(offsets[self.position])))
        return files | {path: bytes(weights)}


@dataclass(frozen=True)
class InKernel:
    """In a header, and so in every step that uses it."""

    kernels: str
    header: str
    old: str
    new: str

    def plant(self, files, target, step):
        path = f"src/kernels/{self.header}"
        if path not in files:
            return None
        assert self.old.encode() in files[path], f"{self.header} no longer has {self.old!r}"
        return files | {path: files[path].replace(self.old.encode(), self.new.encode(), 1)}


@dataclass(frozen=True)
class InPass:
    """A rewrite that changes one layer, so that the code is true to a graph that is wrong."""

    kernels: str
    rule: Callable


def _steps(files, target):
    return json.loads(files["manifest.json"])["targets"][target]["steps"]


def product_layer(step):
    """The name of the convolution or matrix product among a step's layers, if it has one."""
    names = (s["layer"] for s in step["sources"] if re.search("conv|gemm|matmul|fully", s["op"], re.IGNORECASE))
    return next(names, None)


def sites(fault, files, target):
    """The steps of a project in which the fault can be planted."""
    steps = {n: step for n, step in enumerate(_steps(files, target)) if re.fullmatch(fault.kernels, step["kernel"])}
    if isinstance(fault, InPass):
        return [n for n, step in steps.items() if product_layer(step)]
    found = [n for n in steps if fault.plant(files, target, n)]
    return found[:1] if isinstance(fault, InKernel) else found


def planted(fault, files, target, step):
    """A context in which the project of these files is generated with the fault."""
    if isinstance(fault, InPass):
        layer, sound = product_layer(_steps(files, target)[step]), passes.merge_duplicates

        def rule(node, _):
            return fault.rule(node) if node.sources and node.sources[0].layer == layer else None

        return patch.object(passes, "merge_duplicates", lambda graph: sound(rewrite(graph, rule)))
    emit_project, faulty = pipeline.emit_project, fault.plant(files, target, step)

    def generated(*arguments):
        project = emit_project(*arguments)
        return replace(project, files=faulty) if project.files == files else project

    return patch.object(pipeline, "emit_project", generated)


def _put(where, value):
    def change(values):
        values[where] = value(values[where].copy())

    return change


def _plus(amount, group=2):
    """For a pattern whose groups are the whole match, and of which one is a number."""
    return lambda match: "".join(str(int(g) + amount) if n == group else g for n, g in enumerate(match.groups(), 1))


def _weights(change):
    def rule(node):
        if isinstance(node.kind, kinds.Conv | kinds.MatMul):
            return node.with_operands([node.operands[0], constant(change(static_value(node.operands[1])))])
        return None

    return rule


def _other_fill(node):
    if isinstance(node.kind, kinds.Pad):
        return replace(
            node, kind=kinds.Pad(node.kind.starts, expr.const(expr.const_value(node.kind.fill) + 1, node.dtype))
        )
    return None


_LANES = r"(tiles<)(\d+)(, \d+>\(\[&\]\(Index \w+, auto \w+\) \{\n\s*%s)"
_BORDER = r"(fill\(|store\(\w+, &y\[[^\]]*\], splat\()[^;]*\);"
FAULTS = {
    # Loops and addresses.
    "a dropped tail of channels": InStep(KERNELS, _LANES % "auto tile", _plus(-1)),
    "a dropped tail of a loop": InStep("elementwise|copy", _LANES % "(?:const auto v|store)", _plus(-1)),
    "a dropped last row": InStep(KERNELS, r"(; i\d < )(\d+)(;)", _plus(-1)),
    "a skipped first row": InStep("pool", r"(Index i0 = )(0)(;)", _plus(1)),
    "a dropped last tap": InStep("dot|integer_dot|binary", r"(Tap<)(\d+)(, \d+, \d+>>)", _plus(-1)),
    "a dropped row of the window": InStep("depthwise|binary", r"(Tap<)(3)(, \d+, \d+>, )", _plus(-1)),
    "a wrong row pitch": InStep(KERNELS, r"(Tap<3, )(\d+)(, \d+>, )", _plus(-1)),
    "a wrong pitch of the weights": InStep(KERNELS, r"(Tap<3, \d+, )(\d+)(>, )", _plus(-8)),
    "a wrong stride": InStep("pool", r"(pool<\w+, )(\d+)(,)", lambda m: f"{m[1]}{int(m[2]) // 2},"),
    "data that starts one element late": InStep(KERNELS, r"(&x0\[[^\]]*)\]", r"\1 + 1]"),
    "a result one element late": InStep(KERNELS, r"(&y\[[^\]]*)\]", r"\1 + 1]"),
    "a transposition left out": InKernel("copy", "transposed.h", "  transpose(vectors);", ""),
    "the next channel's bias": InStep(KERNELS, r"(&w2\[i\d)(\]\);\n\s*tile)", r"\1 + 1\2"),
    "the first sample's statistic": InStep("elementwise", r"splat\((x\d)\[i0\]\)", r"splat(\1[0])"),
    # Padding.
    "shifted padding": InStep("pad", r"(&y\[[^\]]* \+ )(11)(\])", _plus(-1)),
    "a stale halo": InStep("pad", _BORDER, ""),
    "a stale side of the halo": InStep("pad", r"y\[[^\]]*\] = [^x;]*;", ""),
    "zero for the zero point in the halo": InStep("pad", r"(int\d+_t)\{(-128|INT8_MIN)\}", r"\1{0}"),
    "ones in the halo": InStep("pad", r"splat\(0.0f\)\);", "splat(1.0f));"),
    "a halo that covers data": InStep("pad", r"(tiles<)(1\d\d)(, \d+>)", _plus(40)),
    # Arithmetic.
    "a dropped bias": InStep("dot|integer_dot|depthwise", r", &w2\[i\d\]\);\n(\s*(tile|store_codes))", r");\n\1"),
    "a dropped ReLU": InStep("dot|depthwise|binary", r"at_least\((result|add\(v2, .*\)), splat\(0.0f\)\)", r"\1"),
    "a low ceiling": InStep("dot", r"at_most\(result, splat\(2.0f\)\)", "at_most(result, splat(1.0f))"),
    "truncation for rounding": InStep("dot|integer_dot|depthwise", r"rint\(", "floor("),
    "a shift that does not round": InStep(
        "integer_dot|depthwise", r"shift_right\((v\d), (load\([^()]*\))\)", r"shift_right(\1 - (1 << \2) / 2, \2)"
    ),
    "a rounding that is slightly biased": InStep("integer_dot", r"int32_t\{1048576\}", "int32_t{1248576}"),
    "a wrong zero point": InStep("integer_dot|depthwise", r"(add\(rint\(v\d\), splat\()0.0f", r"\g<1>1.0f"),
    "a narrow saturation": InStep("integer_dot|depthwise", r"(store_codes<\d+, )(-128|0)(,)", _plus(1)),
    "a scale that is 0.1% off": InStep(
        "dot|depthwise", r"at_least\(result,", "at_least(multiply(result, splat(1.001f)),"
    ),
    "a sum for a maximum": InStep("pool", r"pool<Max", "pool<Add"),
    "a minimum for a maximum": InStep("reduce", r"fold_lanes<Max", "fold_lanes<Min"),
    "a sum that misses its last term": InStep("reduce", r"(fold_lanes<Add, )(\d+)(>)", _plus(-1)),
    "a sum that starts from one": InStep("reduce", r"(fold_lanes<Add, \d+>\()0.0f", r"\g<1>1.0f"),
    "a crude exponential": InStep("elementwise", r"exp\((v1)\)", r"exp(multiply(\1, splat(1.002f)))"),
    "a NaN in a result": InStep("dot", r"(store\(n\d, &y\[[^\]]*\]), result\)", r"\1, sqrt(result))"),
    "a threshold that includes its limit": InStep("binary", r"less\(load", "less_equal(load"),
    "codes packed into the wrong bits": InStep("copy", r"(shift_left\(.*int32_t\{)(6)(\})", _plus(-2)),
    "a write over the step's input": InStep(
        "depthwise", r"\n}\n$", "\n  __builtin_memset(const_cast<void*>(static_cast<const void*>(x0)), 7, 900);\n}\n"
    ),
    "a crash": InStep(KERNELS, r"\n}\n$", "\n  __builtin_trap();\n}\n"),
    "a hang": InStep("pool", r"\n}\n$", "\n  for (volatile bool go = true; go;) {}\n}\n"),
    # Weights.
    "a weight with the wrong sign": InWeights("dot", "float", 0, _put(2, lambda w: -w)),
    "two channels' weights swapped": InWeights("depthwise", "float", 0, _put(slice(2), lambda w: w[::-1])),
    "weights rounded to float16": InWeights("dot", "float", 0, _put(slice(128), lambda w: w.astype("f2"))),
    "an infinite weight": InWeights("dot", "float", 0, _put(1, lambda w: np.inf)),
    "a bias that is 0.01 off": InWeights("dot", "float", 1, _put(slice(8), lambda b: b + 0.01)),
    "an integer weight with a flipped bit": InWeights("integer_dot", "int16_t", 0, _put(slice(8), lambda w: w ^ 16)),
    "a lost zero-point correction": InWeights("integer_dot", "int32_t", 0, _put(slice(4), lambda b: 0)),
    "a wrong multiplier": InWeights("integer_dot", "int32_t", 1, _put(slice(8), lambda m: m - m // 50)),
    "flipped sign bits": InWeights("binary", "uint8_t", 0, _put(slice(32), lambda w: w ^ 1)),
    "thresholds one too high": InWeights("binary", "int32_t", 0, _put(slice(16), lambda t: t + 1)),
    # Kernels.
    "a kernel that skips a tap": InKernel("dot", "dot.h", "i = 0; i < Length - k", "i = 1; i < Length - k"),
    "a kernel without its remainder": InKernel("integer_dot", "integer_dot.h", "(kRest > 0)", "(kRest > 99)"),
    "a wrong row of a lookup table": InKernel("binary", "binary_lookup.h", "? 3 : 0);", "? 3 : 0) ^ (entry == 21);"),
    "a maximum that starts from 1": InKernel("pool", "window.h", "splat(lowest<X>())", "splat(X{1})"),
    # Passes.
    "a pass that mirrors a window": InPass("depthwise|binary", _weights(lambda w: w[::-1])),
    "a pass that rotates the channels": InPass("dot|integer_dot", _weights(lambda w: np.roll(w, 1, -1))),
    "a pass that pads with the wrong value": InPass("depthwise", _other_fill),
}
