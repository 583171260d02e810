"""Counts the instructions of LiteRT and ONNX Runtime, in one emulated Python for all models."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx.helper import make_node

from benchmarks.instructions.counter import Core, Count, Counter
from benchmarks.instructions.sysroot import make_prefix
from crosskern.importers import read_model
from crosskern.ir.dtypes import Array
from crosskern.runtimes.onnx_cut import cut_model
from crosskern.timing.bench import Subject
from tests.support.models import save_onnx
from tests.support.tflite_models import Op, Tensor, fixed, given, serialise

PEERS = {".onnx": ("ONNX Runtime",), ".tflite": ("XNNPACK", "built-in kernels")}
_SETTLING = 10  # calls, after which Python has specialised the bytecode around an inference
_Job = tuple[Path, Sequence[str | int], Sequence[Array]]  # a model, its inputs' names or positions, and their values


class Peers:
    """Drives guest.py. A count leaves out what the same call takes for a model that copies one value."""

    def __init__(self, core: Core, root: Path, folder: Path) -> None:
        self._counter, self._folder = Counter(core, folder), folder
        self._overheads: dict[str, Count] = {}
        make_prefix(root, core, prefix := folder / "prefix")
        python = root / "usr/bin/python3", "-s", Path(__file__).with_name("guest.py")
        environment = {
            "PYTHONPATH": root / "wheels",
            "PYTHONHASHSEED": 0,
            "OPENBLAS_NUM_THREADS": 1,
            "ORT_DISABLE_TELEMETRY": 1,
        }
        settings = [word for key, value in environment.items() for word in ("-E", f"{key}={value}")]
        command = [*self._counter.launcher, "-L", prefix, *settings, *python]
        self._guest = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def close(self) -> None:
        self._guest.kill()
        self._guest.communicate()

    def count(self, subject: Subject) -> dict[str, Count]:
        """Returns the count of each peer that reads the model's format and accepts the model."""
        model, names = subject.request.model, [x.name for x in subject.request.inputs]
        if (suffix := model.suffix.lower()) == ".onnx":
            (cut := self._folder / "cut.onnx").write_bytes(cut_model(subject.request).SerializeToString())
            job: _Job = cut, names, subject.arrays
        elif suffix == ".tflite":
            positions = read_model(model).positions
            job = model.absolute(), [positions[name] for name in names], subject.arrays
        else:
            return {}
        counts = {}
        for peer in PEERS[suffix]:
            if peer not in self._overheads:
                self._calibrate(peer, suffix)
            if count := self._run(peer, job):
                counts[peer] = count - self._overheads[peer]
        return counts

    def _calibrate(self, peer: str, suffix: str) -> None:
        """Measures the cost of a call, and ends the program unless the peer has found the core's best multiplier."""
        copying, multiplying = _PROBES[suffix](self._folder)
        *_, copy, product = (self._run(peer, job) for job in (*[copying] * _SETTLING, multiplying))
        if not (copy and product):
            sys.exit(f"{peer} does not run under qemu")
        core = self._counter.core
        print(f"{peer}: a call takes {copy.instructions:,}; an int8 product uses {product.multiplier or 'plain NEON'}")
        best = core.multiplier
        if (peer, best) == ("built-in kernels", "i8mm"):  # they have no code for it
            best = "dotprod"
        if product.multiplier != best:
            sys.exit(f"{peer} does not use the {core.title}'s instructions, so a comparison would be unfair")
        self._overheads[peer] = copy

    def _run(self, peer: str, job: _Job) -> Count | None:
        model, keys, arrays = job
        np.savez(inputs := self._folder / "inputs.npz", *arrays)
        assert self._guest.stdin and self._guest.stdout
        print(json.dumps([peer, str(model), keys, str(inputs)]), file=self._guest.stdin, flush=True)
        if not (answer := self._guest.stdout.readline()):
            sys.exit(f"the emulated Python ended while {peer} ran {model}")
        if (refusal := json.loads(answer)) is not None:
            print(f"{peer} refuses {model}: {refusal}", file=sys.stderr)
            return None
        return self._counter.last_interval(time.CLOCK_BOOTTIME)


_VALUE, _MATRIX = np.ones(1, np.float32), np.ones((32, 32), np.int8)


def _onnx_probes(folder: Path) -> list[_Job]:
    """Writes a model that copies one value, and one with a product of int8 matrices."""
    copy, product = folder / "copy.onnx", folder / "product.onnx"
    save_onnx(copy, [make_node("Identity", ["x"], ["y"])], {"x": _VALUE}, ["y"])
    node = make_node("MatMulInteger", ["x", "w"], ["y"])
    save_onnx(product, [node], {"x": _MATRIX}, ["y"], {"w": _MATRIX})
    return [(copy, ["x"], [_VALUE]), (product, ["x"], [_MATRIX])]


def _tflite_probes(folder: Path) -> list[_Job]:
    """Writes the same two models as `_onnx_probes`."""
    copy, product = folder / "copy.tflite", folder / "product.tflite"
    copy.write_bytes(serialise([Op("SQUEEZE", [given(_VALUE)], [Tensor("float32")], ("Squeeze", {}))]))
    factors = [given(_MATRIX, scale=1.0), fixed(_MATRIX, "int8", scale=1.0), None]
    result = Tensor("int8", _MATRIX.shape, scale=2.0)
    product.write_bytes(serialise([Op("FULLY_CONNECTED", factors, [result], ("FullyConnected", {}))]))
    return [(copy, [0], [_VALUE]), (product, [0], [_MATRIX])]


_PROBES = {".onnx": _onnx_probes, ".tflite": _tflite_probes}
