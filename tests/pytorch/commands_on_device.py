"""The commands and the profiler on the device that CROSSKERN_DEVICE names (default: npu). They fail without it.

pytest collects this file only by name.
"""

import os

import torch

from tests.support.models import ROOT, crosskern
from tests.support.profiling import check_a_training_loop
from tests.support.torch_models import export, resnet

DEVICE = os.environ.get("CROSSKERN_DEVICE", "npu")


def test_operator_tables():
    for table in "examples/operators/cases.csv", "tests/support/training_step.csv":
        crosskern("ops", ROOT / table, "-t", f"torch:{DEVICE}")


def test_an_exported_program(tmp_path):
    model = export(resnet((8, 16), 10), [torch.ones(1, 3, 32, 32)], tmp_path / "model.pt2")
    crosskern("record", model, "-o", tmp_path / "suite")
    crosskern("verify", tmp_path / "suite", "-t", f"torch:{DEVICE}")


def test_the_profiler(tmp_path):
    check_a_training_loop(DEVICE, tmp_path)
