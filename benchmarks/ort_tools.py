"""Verifies each ONNX model of a corpus after each of ONNX Runtime's optimisers and quantisers.

The expected outputs are recorded from ONNX Runtime, on the inputs of the model's own cases, which also calibrate it.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import crosskern
from benchmarks.pages import table


def session(model, level="DISABLE_ALL", saved=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    options.optimized_model_filepath, options.intra_op_num_threads = str(saved), 1
    return onnxruntime.InferenceSession(model, options)


def optimised(model, _):
    session(model, "ENABLE_EXTENDED", model.with_name("optimised.onnx"))
    model.with_name("optimised.onnx").replace(model)


def with_axes(model, _):
    """A QDQ model with a scale for each channel needs opset 13."""
    proto = onnx.load(model)
    if any(not opset.domain and opset.version < 13 for opset in proto.opset_import):
        onnx.save(onnx.version_converter.convert_version(proto, 13), model)


def dynamic(model, _, **options):
    quantization.quantize_dynamic(onnx.load(model), model, **options)


def static(form, activations, weights, model, feeds, **options):
    class Samples(quantization.CalibrationDataReader):
        get_next = staticmethod(partial(next, iter(feeds), None))

    quantization.quantize_static(
        onnx.load(model), model, Samples(), form, activation_type=activations, weight_type=weights, **options
    )


def nbits(model, _):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (quantiser := MatMulNBitsQuantizer(onnx.load(model), block_size=32)).process()
    onnx.save(quantiser.model.model, model)


def bnb4(model, _):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    (quantiser := MatMulBnb4Quantizer(onnx.load(model), MatMulBnb4Quantizer.NF4, 64)).process()
    onnx.save(quantiser.model.model, model)


U8, S8 = QuantType.QUInt8, QuantType.QInt8
qdq, qoperator = partial(static, QuantFormat.QDQ), partial(static, QuantFormat.QOperator)
CONTRIB = {"UseQDQContribOps": True}
# Each step rewrites the model's file, given the feeds of its cases.
TRANSFORMATIONS = {
    "optimised": [optimised],
    "dynamic-u8": [partial(dynamic, weight_type=U8)],
    "dynamic-s8-channels-optimised": [partial(dynamic, weight_type=S8, per_channel=True), optimised],
    "qdq-s8-channels": [with_axes, partial(qdq, S8, S8, per_channel=True)],
    "qdq-u8-optimised": [partial(qdq, U8, U8), optimised],
    "qdq-u16-contrib": [partial(qdq, QuantType.QUInt16, S8, extra_options=CONTRIB)],
    "qdq-s4-contrib": [partial(qdq, U8, QuantType.QInt4, extra_options=CONTRIB)],
    "qoperator-u8": [partial(qoperator, U8, U8)],
    "qoperator-s8-channels": [partial(qoperator, S8, S8, per_channel=True)],
    "nbits": [nbits],
    "bnb4": [bnb4],
}


def feeds_of(suite):
    names = [x.name for x in session(suite / "model.onnx").get_inputs()]
    cases = sorted(path.parent for path in suite.glob("*/input_0.npy"))
    return [{name: np.load(case / f"input_{n}.npy") for n, name in enumerate(names)} for case in cases]


def operators(model):
    return [node.op_type for node in onnx.load(model).graph.node]


def outcome(suite, name, folder, targets):
    """One cell of the table. What is not a plain pass is also explained on the terminal."""
    folder.mkdir(parents=True, exist_ok=True)
    (model := folder / "model.onnx").write_bytes((suite / "model.onnx").read_bytes())
    feeds = feeds_of(suite)
    try:
        for step in TRANSFORMATIONS[name]:
            step(model, feeds)
        session(model).run(None, feeds[0])
    except ModuleNotFoundError as error:
        return f"not run: needs {error.name}"
    except Exception as error:  # the tools' errors have no base class
        print(f"  {type(error).__name__}: {error}"[:300])
        return "not accepted"
    if operators(model) == operators(suite / "model.onnx"):
        return "unchanged"
    np.savez(folder / "inputs.npz", **{x: np.stack([feed[x] for feed in feeds]) for x in feeds[0]})
    shapes = [f"--input={x}={'x'.join(map(str, array.shape))}" for x, array in feeds[0].items() if array.ndim]
    record = [
        sys.executable,
        "-m",
        "crosskern",
        "record",
        model,
        folder / "inputs.npz",
        *shapes,
        "-o",
        folder / "suite",
    ]
    if (done := subprocess.run(record, capture_output=True, text=True, check=False)).returncode:
        print(done.stdout + done.stderr)
        return "FAILED to record"
    results = crosskern.verify(folder / "suite", targets)
    if not results:
        print(*(f"  {x.target} {x.case}: {x.message or x.debug_command}" for x in results if not x.passed), sep="\n")
        return "FAILED"
    flips = sum(result.flips for result in results)
    return f"passed, {flips} flips" if flips else "passed"


def chosen(names, patterns):
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns or ["*"])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("-m", "--model", action="append", help="a suite's name, or a pattern such as '*vad'")
    parser.add_argument("-x", "--transformation", action="append", help=f"a pattern of {', '.join(TRANSFORMATIONS)}")
    parser.add_argument("-t", "--target", action="append")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the recorded suites in")
    arguments = parser.parse_args()
    models = chosen(sorted(path.parent.name for path in arguments.corpus.glob("*/model.onnx")), arguments.model)
    names = chosen(TRANSFORMATIONS, arguments.transformation)
    if not (models and names):
        parser.error("no model or no transformation is chosen")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(4)
    cells = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model in models:
            for name in names:
                folder = Path(arguments.keep or scratch, f"{model}-{name}")
                cells[name, model] = outcome(arguments.corpus / model, name, folder, arguments.target)
                print(f"{model} {name}: {cells[name, model]}", flush=True)
    print(table(["", *models], [[name, *(cells[name, model] for model in models)] for name in names]))
    sys.exit(any(cell.startswith("FAILED") for cell in cells.values()))


if __name__ == "__main__":
    main()
