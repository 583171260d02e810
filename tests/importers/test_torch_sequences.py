"""PyTorch's loops, lengths that data decides, and dynamic shapes that stay open."""

import pytest
import torch
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan, while_loop

from crosskern import InputError
from crosskern.importers import convert, read_model, select
from crosskern.ir.evaluate import evaluate
from crosskern.options.sizing import Sizing
from crosskern.passes import optimise
from tests.support.graphs import assert_matches
from tests.support.torch_models import Function, export


def loops(x):
    _, grown = while_loop(lambda i, v: v.abs().max() < 50, lambda i, v: (i + 1, v * 2 + i), (torch.tensor(0), x))
    last, rows = scan(lambda h, row: (torch.tanh(h + row), h * 2), torch.zeros(6), x)
    return grown, last, rows, torch_map(lambda row: row.softmax(0), x)


def masks(x):
    causal = torch.ones(x.shape[0], x.shape[0], dtype=torch.bool).tril()
    attended = (x @ x.T).masked_fill(~causal, -torch.inf).softmax(-1) @ x + torch.arange(x.shape[0])[:, None]
    return attended, torch.nonzero(x > 0), x[x[:, 0] > 0], x.masked_select(x[0] < 0)


def resized(x):
    image = x[None, None]
    return [torch.nn.functional.interpolate(image, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]


def opened(function, path, bounds):
    export(Function(function), [torch.ones(5, 6)], path, dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    model = read_model(path)
    pins = {model.inputs[0]: ("N", 6)}
    return optimise(convert(select(model, pins, (), Sizing({"N": bounds})), pins))


@pytest.mark.parametrize("function", [loops, masks, resized])
def test_one_graph_serves_every_length(function, tmp_path):
    graph = opened(function, tmp_path / "m.pt2", (2, 20))
    for rows in (2, 20):
        x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(rows))
        for actual, expected in zip(evaluate(graph, [x.numpy()]), function(x), strict=True):
            assert_matches(actual, expected.numpy())


def test_a_guard_must_hold_for_every_size_within_the_bounds(tmp_path):
    with pytest.raises(InputError, match="whether N is below 7"):
        opened(lambda x: -x if x.shape[0] == 7 else x * 2, tmp_path / "m.pt2", (2, 20))
