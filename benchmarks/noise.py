"""Spoils one layer's scale at a time in quantised models, and counts how often `evaluate --against` ranks it first.

The samples are the inputs of the model's own cases, which also calibrate the ONNX models. For TFLite each is mirrored
and shifted too.
"""

import argparse
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.pages import table
from crosskern.errors import InputError
from crosskern.evaluation.noise.ranking import rank_layers
from crosskern.importers import read_model, select
from tests.support.coarse import OnnxScales, TfliteScales, quantised_by_onnxruntime

# The quantised suite, or the form that ONNX Runtime is to quantise the float one into.
PAIRS = [
    ("tflite_resnet8_int8", "tflite_resnet8_fp32"),
    ("tflite_resnet8_int8", "h5_resnet8"),
    ("tflite_vww_int8", "h5_vww"),
    ("QDQ", "onnx_ultraface_rfb320"),
    ("QOperator", "onnx_ultraface_rfb320"),
    ("QDQ", "onnx_fastestdet"),
]
FAULTS = {
    "Output scale 16 times too coarse": ("output", 16),
    "The same, with stale biases": ("output_alone", 16),
    "16 times too fine, so that it clips": ("output", 1 / 16),
    "Weights 16 times too coarse": ("weights", 16),
}


def samples_of(suite):
    arrays = [np.load(path) for path in sorted(suite.glob("case*/input_0.npy"))]
    return [[x] for array in arrays for x in (array, np.roll(np.flip(array, 2), 5, 2))]


def trials(scales, method, factor, most, path, original, samples):
    """Yields whether each spoilt layer is ranked first."""
    names = scales.weighted if method == "weights" else scales.layers
    for name in (names[n] for n in np.unique(np.linspace(0, len(names) - 1, most).round().astype(int))):
        path.write_bytes(getattr(scales, method)(name, factor))
        try:
            layers = rank_layers(select(read_model(path)), original, len(samples), samples.__getitem__, False).layers
            first = layers[0].name
        except InputError as error:
            first = str(error)
        if first != name:
            print(f"  {method} x {factor:g} in ...{name[-40:]}: ...{first[-90:]}", file=sys.stderr)
        yield first == name


def measure(corpus, quantised, suite, most, scratch):
    model = next((corpus / suite).glob("model.*"))
    original = select(read_model(model))
    if (corpus / quantised).is_dir():
        samples, scales = samples_of(corpus / quantised), TfliteScales(corpus / quantised / "model.tflite")
    else:
        samples = samples_of(corpus / suite)[::2]
        feeds = [dict(zip(original.inputs, sample, strict=True)) for sample in samples]
        scales = OnnxScales(quantised_by_onnxruntime(model, scratch / "q.onnx", feeds, quantised, per_channel=True))
    path = scratch / ("spoilt.onnx" if isinstance(scales, OnnxScales) else "spoilt.tflite")
    most = most or (10 if isinstance(scales, OnnxScales) else 30)
    for method, factor in FAULTS.values():
        yield [*trials(scales, method, factor, most, path, original, samples)] if hasattr(scales, method) else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("-k", default="*", help="a pattern for the float suites")
    parser.add_argument("--layers", type=int, help="the most to try in a model; by default 30, or 10 for ONNX")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    rows, found = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for quantised, suite in (pair for pair in PAIRS if fnmatch(pair[1], arguments.k)):
            print(quantised, "against", suite, file=sys.stderr)
            cells = [*measure(arguments.corpus, quantised, suite, arguments.layers, Path(scratch))]
            rows.append([quantised, suite, *(f"{sum(cell)} of {len(cell)}" if cell else "" for cell in cells)])
            found += [hit for cell in cells for hit in cell]
    print(table(["Quantised model", "Float model", *FAULTS], rows))
    print(f"\n{sum(found)} of {len(found)} spoilt layers were ranked first.")
    return int(sum(found) < 0.9 * len(found))


if __name__ == "__main__":
    sys.exit(main())
