"""ATen's operators against eager PyTorch, in the evaluator and compiled."""

import math

import pytest

from crosskern.build.host import resolve_targets
from crosskern.importers import load_graph
from tests.support.graphs import Batch
from tests.support.slow import slow

torch = pytest.importorskip("torch")
from tests.support.torch_models import Function, eager, export  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def arithmetic():
    def results(x, y, i, u, mask):
        promoted = [i + 1.5, i / 2, u + i, u - 3, i * y[0, 0].double(), x * y[0, 0].double(), mask + mask, mask * 2]
        divided = [i // -3, i % -3, x % 0.7, x // 0.3, i.div(2, rounding_mode="trunc"), i**5, 2**x, x.abs() ** y]
        chosen = [
            torch.where(mask, i, 0.5),
            x.masked_fill(mask, -math.inf),
            i.clamp(-1.5, 2),
            i >= 0.5,
            ~mask & (x > 0),
        ]
        curves = [F.gelu(x), F.silu(x), F.softplus(x, 2, 1), F.elu(x, 0.3), F.hardswish(x), x.atan2(y), i.sigmoid()]
        totals = [u.sum(), mask.cumsum(1), x.var(1), *x.max(1), mask.any(0), x.logsumexp(0), F.normalize(x), *x.sort()]
        halves = [f(x * 9, 1, dtype=torch.float16).float() for f in (torch.sum, torch.cumsum, torch.mean)]
        return promoted, divided, chosen, curves, totals, halves, 1 - x, x.add(y, alpha=2), x.bool(), (x * 9).long()

    numbers = torch.randint(-9, 9, (3, 5), dtype=torch.int32), torch.randint(256, (3, 5), dtype=torch.uint8)
    return Function(results), [torch.randn(3, 5), torch.randn(3, 5), *numbers, torch.rand(3, 5) < 0.5]


def movement():
    def results(x, i):
        picked = [x[i], x[:, i, i], x[i, :, i], x[..., None, -1], x.gather(2, i.expand(2, 4, 2)), F.embedding(i, x[0])]
        placed = [x.index_put((i,), x[:2]), x.index_add(1, i, x[:, :2]), x.scatter(2, i.expand(1, 2, 2), 7.0)]
        padded = [F.pad(x, (2, -1, 1, 0), mode) for mode in ("constant", "reflect", "replicate")]
        parts = [*x.chunk(2, 2), x.roll(2, 1), x.flip(0), x.unfold(2, 2, 2), x.diagonal(1, 1, 2), x.tril(-1)]
        picked.append(F.embedding_bag(i[None], x[:, 0], padding_idx=-1))
        products = [torch.einsum("abc,adc->bd", x, x), torch.addbmm(x[0, :, :4], x, x.flip(0).mT, beta=0.5, alpha=-2)]
        return picked, placed, padded, parts, torch.cat([x[0, 0], i]), products

    return Function(results), [torch.randn(3, 4, 5), torch.tensor([2, 0])]


def images():
    layers = [
        nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2), groups=2),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        nn.MaxPool2d(2, 2, 1, ceil_mode=True, return_indices=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AdaptiveAvgPool2d((3, 4)),
        nn.AdaptiveMaxPool2d(2, return_indices=True),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4),
        nn.PixelShuffle(2),
        nn.Sequential(nn.Unfold(3, padding=1, stride=2), nn.Fold((7, 6), 3, padding=1, stride=2)),
        *(nn.Upsample(scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
    ]
    return Function(lambda *parts: [layer(parts[-1]) for layer in parts[:-1]], *layers), [torch.randn(1, 4, 7, 6)]


def sequences():
    def results(lstm, gru, norm, x, mask):
        attend = F.scaled_dot_product_attention
        return lstm(x), gru(x), norm(x), attend(x, x, x, mask), attend(x[:, :2], x, x, is_causal=True)

    layers = nn.LSTM(4, 5, batch_first=True, bidirectional=True, proj_size=3), nn.GRU(4, 3, 2), nn.RMSNorm(4)
    return Function(results, *layers), [torch.randn(2, 3, 4), torch.ones(3, 3, dtype=torch.bool).tril(-1)]


def cells():
    def results(*parts):
        *layers, lstm, gru, rnn, x, h = parts
        return [layer(x) for layer in layers], lstm(x[0], (h, h * 2)), gru(x[0], h), rnn(x[0], h)

    layers = [
        nn.RNN(4, 3, 2, nonlinearity="relu", bidirectional=True),
        nn.RNN(4, 3, batch_first=True),
        nn.GRU(4, 3, bias=False, batch_first=True, bidirectional=True),
        nn.LSTM(4, 5, 2, bias=False, proj_size=2),
    ]
    steps = nn.LSTMCell(4, 3), nn.GRUCell(4, 3), nn.RNNCell(4, 3, bias=False)
    return Function(results, *layers, *steps), [torch.randn(3, 2, 4), torch.randn(2, 3)]


def attention():
    def results(query, key, bias):
        attend = F.scaled_dot_product_attention
        grouped = attend(query, key, -key, bias, scale=0.7, enable_gqa=True)
        return grouped, attend(query, key[:, :1], key[:, 1:], is_causal=True, enable_gqa=True)

    bias = torch.randn(3, 5).index_fill(0, torch.tensor(1), -math.inf)
    return Function(results), [torch.randn(2, 4, 3, 6), torch.randn(2, 2, 5, 6), bias]


def writes():
    def results(x):
        y = x * 2
        early, row = y + 0, y[1]
        y[:, 0] = 5
        y.view(-1)[::5].add_(1)
        y.t()[1:3].mul_(x.t()[:2])
        y.diagonal().zero_()
        F.dropout(y, training=False).to(torch.float32).sub_(1)
        y.t().contiguous().add_(100)
        y.double().add_(100)
        y[x > 1] = -1
        y[torch.tensor([0, 2]), 1] += 3
        with torch.no_grad():
            y.chunk(2, 1)[1].clamp_(max=0.5)
        z = x.clone().unsqueeze_(0)
        z += x.double()
        x.neg_()
        return early, row, y, z, x + 1, torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))

    return Function(results), [torch.randn(3, 4)]


def check(cases, decomposed, folder):
    batch = Batch()
    for case in cases:
        torch.manual_seed(0)
        model, inputs = case()
        expected = eager(model.eval(), inputs)
        path = export(model, [x.clone() for x in inputs], folder / "model.pt2", decomposed)
        if decomposed:  # PyTorch's own decomposition of dropout copies, where the eager one shares memory
            expected = eager(torch.export.load(path).module(), inputs)
        batch.include(load_graph(path, {}), [x.numpy() for x in inputs], expected, case.__name__)
    batch.check(None)
    batch.check(*resolve_targets(["native"]))


CASES = [arithmetic, movement, images, sequences, cells, attention, writes]


def test_as_exported(tmp_path):
    check(CASES, False, tmp_path)


@slow
def test_decomposed(tmp_path):
    check(CASES, True, tmp_path)
