"""Well-known image networks as ONNX models, with seeded weights and their batch norms folded in."""

import numpy as np

from tests.support.models import node, save_onnx


class Network:
    def __init__(self):
        self.nodes, self.constants, self.channels = [], {}, {"image": 3}
        self.random = np.random.default_rng(0)

    def add(self, op, *operands, channels=None, **attributes):
        """An operand is a tensor's name, or an array."""
        name, names = f"{op.lower()}{len(self.nodes)}", []
        for n, x in enumerate(operands):
            names.append(x if isinstance(x, str) else f"{name}.{n}")
            self.constants |= {} if isinstance(x, str) else {names[-1]: np.float32(x)}
        self.nodes.append(node(op, names, [name], **attributes))
        self.channels[name] = channels or self.channels[operands[0]]
        return name

    def weights(self, shape, gain):
        return self.random.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape), self.random.normal(0, 0.1, shape[0])

    def conv(self, x, channels, size=1, stride=1, groups=1, gain=1.4):
        weights = self.weights((channels, self.channels[x] // groups, size, size), gain)
        return self.add(
            "Conv", x, *weights, channels=channels, strides=[stride] * 2, pads=[size // 2] * 4, group=groups
        )

    def save(self, path, features):
        pooled = self.add("Flatten", self.add("GlobalAveragePool", features))
        logits = self.add("Gemm", pooled, *self.weights((1000, self.channels[features]), 1), transB=1)
        return save_onnx(path, self.nodes, {"image": [1, 3, 224, 224]}, [logits], self.constants)


def resnet(path, depths, is_bottleneck):
    net = Network()
    x = net.add("Relu", net.conv("image", 64, 7, 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        out = 4 * width if is_bottleneck else width
        for stride in (2 if stage else 1, *[1] * (depth - 1)):
            y = net.add("Relu", net.conv(x, width)) if is_bottleneck else x
            y = net.add("Relu", net.conv(y, width, 3, stride))
            y = net.conv(y, out, 1 if is_bottleneck else 3, gain=0.4)
            side = x if stride == 1 and net.channels[x] == out else net.conv(x, out, 1, stride, gain=1)
            x = net.add("Relu", net.add("Add", y, side))
    return net.save(path, x)


def mobilenet_v2(path):
    net = Network()
    x = net.add("Clip", net.conv("image", 32, 3, 2), 0, 6)
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for out, depth, first_stride in stages:
        for stride in (first_stride, *[1] * (depth - 1)):
            y = x if out == 16 else net.add("Clip", net.conv(x, 6 * net.channels[x]), 0, 6)
            y = net.add("Clip", net.conv(y, net.channels[y], 3, stride, net.channels[y]), 0, 6)
            y = net.conv(y, out, gain=0.8)
            x = net.add("Add", x, y) if stride == 1 and net.channels[x] == out else y
    return net.save(path, net.add("Clip", net.conv(x, 1280), 0, 6))


NETWORKS = {
    "ResNet-18": lambda path: resnet(path, (2, 2, 2, 2), False),
    "ResNet-50": lambda path: resnet(path, (3, 4, 6, 3), True),
    "MobileNetV2": mobilenet_v2,
}
