"""Runs in the emulated Python. Each line of its input asks for one inference by a peer, which gets one line back.

The answer is JSON: null, or why the peer refused the model. Each inference runs between two
readings of CLOCK_BOOTTIME, which no peer reads itself. Inputs and outputs are bound before, so nothing is copied.
"""

import gc
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

Runs = Iterator[Callable[[], object]]  # each is ready to call; all but the last warm up


def litert(resolver: str, model: str, positions: Sequence[int], arrays: Sequence[Any]) -> Runs:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(model, num_threads=1, experimental_op_resolver_type=OpResolverType[resolver])
    for position, array in zip(positions, arrays, strict=True):
        interpreter.resize_tensor_input(position, array.shape)
    interpreter.allocate_tensors()
    for _ in range(2):  # a run may overwrite its inputs
        for position, array in zip(positions, arrays, strict=True):
            interpreter.set_tensor(position, array)
        yield interpreter.invoke


def onnx_runtime(model: str, names: Sequence[str], arrays: Sequence[Any]) -> Runs:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in zip(names, arrays, strict=True):
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    for _ in range(3):  # the first run records the pattern of its allocations, and the second allocates by it
        yield partial(session.run_with_iobinding, binding)


PEERS = {
    "XNNPACK": partial(litert, "AUTO"),
    "built-in kernels": partial(litert, "BUILTIN_WITHOUT_DEFAULT_DELEGATES"),
    "ONNX Runtime": onnx_runtime,
}


def main() -> None:
    gc.disable()  # or a collection could be counted
    for line in sys.stdin:
        peer, model, keys, inputs = json.loads(line)
        refusal = None
        try:
            for run in PEERS[peer](model, keys, [*np.load(inputs).values()]):
                time.clock_gettime_ns(time.CLOCK_BOOTTIME)
                run()
                time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        except Exception as error:
            refusal = str(error)
        print(json.dumps(refusal), flush=True)


if __name__ == "__main__":
    main()
