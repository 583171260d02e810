"""PyTorch's medians and k-th values, against eager PyTorch."""

import numpy as np
import pytest

from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate

torch = pytest.importorskip("torch")
from tests.support.torch_models import Function, eager, export  # noqa: E402


def test_medians_and_kth_values(tmp_path):
    def ranks(x, n):
        medians = [*x.median(1), *x.median(0, keepdim=True), x.median(), x[0].median(), n.median(), *x[0, 0].median(0)]
        return [*medians, *x.kthvalue(2), *x.kthvalue(3, 0, keepdim=True), *n.kthvalue(6)]

    x, n = torch.arange(18.0).reshape(3, 6).sin(), torch.tensor([4, -1, 9, 7, 0, 2])
    x[1, 4] = torch.nan
    graph = load_graph(export(Function(ranks), [x, n], tmp_path / "m.pt2"), {})
    for actual, expected in zip(evaluate(graph, [x.numpy(), n.numpy()]), eager(ranks, [x, n]), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
