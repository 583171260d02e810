"""Seeded PyTorch models, and their exports."""

import torch
from torch import nn


class Function(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *xs):
        return self.function(*self.parts, *xs)


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.main = nn.Sequential(*_conv(before, after, 3, stride), nn.ReLU(True), *_conv(after, after, 3, 1))
        self.side = nn.Sequential(*_conv(before, after, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.main(x)
        y += self.side(x)
        return y.relu_()


def _conv(before, after, size, stride):
    conv, norm = nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)
    nn.init.kaiming_normal_(conv.weight)
    for values, low, high in [
        (norm.weight, 0.5, 1.2),
        (norm.bias, -0.3, 0.3),
        (norm.running_mean, -0.3, 0.3),
        (norm.running_var, 0.7, 2),
    ]:
        nn.init.uniform_(values, low, high)
    return conv, norm


def resnet(widths=(64, 64, 128, 128, 256, 256, 512, 512), classes=1000):
    """ResNet-18 by default."""
    torch.manual_seed(0)
    blocks = [Block(a, b, 1 if a == b else 2) for a, b in zip((widths[0], *widths), widths, strict=False)]
    stem = *_conv(3, widths[0], 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)).eval()


def encoder(width, heads, layers):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True), layers)
    for values in model.parameters():  # the layers start as copies of one
        values.data += 0.03 * torch.randn_like(values)
    return model.eval()


def export(model, inputs, path, decomposed=False, **options):
    program = torch.export.export(model, tuple(inputs), **options)
    torch.export.save(program.run_decompositions() if decomposed else program, path)
    return path


def eager(model, inputs):
    with torch.no_grad():
        return [y.numpy().copy() for y in torch.utils._pytree.tree_leaves(model(*(x.clone() for x in inputs)))]
