"""One training step of a small CNN and of a small transformer. It needs only PyTorch."""

import torch
from torch import nn


def cnn():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 6, 3), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(24, 5))
    return model, torch.randn(8, 2, 8, 8), lambda values: torch.optim.SGD(values, 0.1, momentum=0.9)


def transformer():
    layers = nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, 5))
    return model, torch.randint(20, (8, 6)), lambda values: torch.optim.AdamW(values, foreach=True)


def training_step(make, device, dtype=torch.float32):
    """A function that takes the step, and returns the parameters and buffers."""
    torch.manual_seed(0)
    model, x, optimiser_for = make()
    model, labels = model.to(device, dtype), torch.randint(5, (8,)).to(device)
    x, optimiser = x.to(device, dtype if x.is_floating_point() else None), optimiser_for(model.parameters())

    def step():
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return model.state_dict()

    return step
