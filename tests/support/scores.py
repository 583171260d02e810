"""A model that returns the scores that it is given, for the tests of `evaluate`."""

from pathlib import Path

import numpy as np

from crosskern.evaluation.plan import Request, plan_evaluation
from crosskern.verification.run_options import run_options
from tests.support.models import node, save_onnx


def echo_model(path, size, batch="batch", factor=1.0):
    """Its input has a spare value at the end, or its output would look like a reconstruction."""
    nodes = [node("Slice", ["x", "zero", "size", "one"], ["kept"]), node("Mul", ["kept", "factor"], ["y"])]
    constants = {"zero": [0], "size": [size], "one": [1], "factor": np.float32(factor)}
    return save_onnx(Path(path), nodes, {"x": (batch, size + 1)}, ["y"], constants)


def giving(scores):
    """The samples for which that model gives these scores."""
    return np.pad(np.asarray(scores, np.float32), ((0, 0), (0, 1)))


def planned(model, data, labels=None, classes=None, **values):
    """Reads and checks everything, and builds nothing."""
    return plan_evaluation(Request(model, data, None, labels, classes), run_options(), values)
