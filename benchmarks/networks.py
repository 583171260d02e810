"""Well-known image networks with seeded weights and their batch norms folded in, as float and as int8 models.

`python -m benchmarks.networks FOLDER` writes each one to FOLDER/NAME/model.onnx or model.tflite.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.network_files import Network, normalised, save_float, save_qdq, save_tflite


def classifier(net, features):
    pooled = net.add("Flatten", net.add("GlobalAveragePool", features))
    return net.finish(net.add("Gemm", pooled, *net.weights((1000, net.channels[features]), 1), transB=1))


def resnet(depths, is_bottleneck):
    net = Network(224)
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
    return classifier(net, x)


def inverted_residual(net, x, size, width, out, stride, activation, is_squeezed=False):
    y = x if width == net.channels[x] else activation(net.conv(x, width))
    y = activation(net.conv(y, width, size, stride, groups=width))
    if is_squeezed:
        squeezed = net.add("Relu", net.conv(net.add("GlobalAveragePool", y), (width + 24) // 32 * 8))
        y = net.add("Mul", y, net.add("HardSigmoid", net.conv(squeezed, width), alpha=1 / 6))
    y = net.conv(y, out, gain=0.8)
    return net.add("Add", x, y) if stride == 1 and net.channels[x] == out else y


def relu6_network(stages):
    """MobileNetV2 and EfficientNet-Lite, which differ only in their stages: (kernel size, channels, depth, stride)."""
    net = Network(224)

    def relu6(x):
        return net.add("Clip", x, 0, 6)

    x = relu6(net.conv("image", 32, 3, 2))
    for size, out, depth, first_stride in stages:
        for stride in (first_stride, *[1] * (depth - 1)):
            expansion = 1 if out == 16 else 6
            x = inverted_residual(net, x, size, expansion * net.channels[x], out, stride, relu6)
    return classifier(net, relu6(net.conv(x, 1280)))


def mobilenet_v2():
    return relu6_network(
        [(3, 16, 1, 1), (3, 24, 2, 2), (3, 32, 3, 2), (3, 64, 4, 2), (3, 96, 3, 1), (3, 160, 3, 2), (3, 320, 1, 1)]
    )


def efficientnet_lite0():
    stages = (3, 16, 1, 1), (3, 24, 2, 2), (5, 40, 2, 2), (3, 80, 3, 2), (5, 112, 3, 1), (5, 192, 4, 2), (3, 320, 1, 1)
    return normalised(relu6_network(stages))


def mobilenet_v3_large():
    net = Network(224)
    relu, swish = partial(net.add, "Relu"), partial(net.add, "HardSwish")
    x = swish(net.conv("image", 16, 3, 2))
    for block in (
        (3, 16, 16, 1, relu, False),
        (3, 64, 24, 2, relu, False),
        (3, 72, 24, 1, relu, False),
        (5, 72, 40, 2, relu, True),
        (5, 120, 40, 1, relu, True),
        (5, 120, 40, 1, relu, True),
        (3, 240, 80, 2, swish, False),
        (3, 200, 80, 1, swish, False),
        (3, 184, 80, 1, swish, False),
        (3, 184, 80, 1, swish, False),
        (3, 480, 112, 1, swish, True),
        (3, 672, 112, 1, swish, True),
        (5, 672, 160, 2, swish, True),
        (5, 960, 160, 1, swish, True),
        (5, 960, 160, 1, swish, True),
    ):
        x = inverted_residual(net, x, *block)
    pooled = net.add("GlobalAveragePool", swish(net.conv(x, 960)))
    logits = net.conv(swish(net.conv(pooled, 1280)), 1000)
    return normalised(net.finish(net.add("Flatten", logits)))


def detector():
    """A detector in the style of YOLOv8n. Each of its three outputs has the box bins and class scores of one scale."""
    net = Network(320)

    def conv(x, channels, size=1, stride=1):
        y = net.conv(x, channels, size, stride)
        return net.add("Mul", y, net.add("Sigmoid", y))

    def cross_stage(x, channels, depth=1, is_residual=False):
        parts = net.halves(conv(x, channels))
        for _ in range(depth):
            y = conv(conv(parts[-1], channels // 2, 3), channels // 2, 3)
            parts.append(net.add("Add", parts[-1], y) if is_residual else y)
        return conv(net.concat(*parts), channels)

    def pyramid_pool(x):
        parts = [conv(x, net.channels[x] // 2)]
        for _ in range(3):
            parts.append(net.add("MaxPool", parts[-1], kernel_shape=[5, 5], strides=[1, 1], pads=[2] * 4))
        return conv(net.concat(*parts), net.channels[x])

    def upsampled(x):
        return net.add("Resize", x, "", [1, 1, 2, 2], coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def head(x):
        boxes, classes = (net.conv(conv(conv(x, n, 3), n, 3), n) for n in (64, 80))
        return net.concat(boxes, net.add("Sigmoid", classes))

    stages = [conv("image", 16, 3, 2)]
    for channels, depth in (32, 1), (64, 2), (128, 2), (256, 1):
        stages.append(cross_stage(conv(stages[-1], channels, 3, 2), channels, depth, is_residual=True))
    coarse = pyramid_pool(stages[4])
    middle = cross_stage(net.concat(upsampled(coarse), stages[3]), 128)
    fine = cross_stage(net.concat(upsampled(middle), stages[2]), 64)
    middle = cross_stage(net.concat(conv(fine, 64, 3, 2), middle), 128)
    coarse = cross_stage(net.concat(conv(middle, 128, 3, 2), coarse), 256)
    return normalised(net.finish(*map(head, (fine, middle, coarse))))


def vision_transformer(width=192, heads=3, depth=12, tokens=197):
    """ViT-Tiny with patches of 16 pixels, in the operators that PyTorch exports for opset 17."""
    net = Network(224)

    def linear(x, inputs, outputs, gain=1):
        weights, bias = net.weights((outputs, inputs), gain)
        return net.add("Add", net.add("MatMul", x, weights.T), bias)

    def norm(x):
        return net.add("LayerNormalization", x, net.random.normal(1, 0.1, width), net.random.normal(0, 0.1, width))

    def reshaped(x, *shape):
        return net.add("Reshape", x, np.int64(shape))

    def attention(x):
        query, key, value = (
            net.add("Transpose", reshaped(linear(x, width, width), 1, tokens, heads, -1), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = net.add("Mul", net.add("MatMul", query, key), (width // heads) ** -0.5)
        mixed = net.add("Transpose", net.add("MatMul", net.add("Softmax", scores), value), perm=[0, 2, 1, 3])
        return linear(reshaped(mixed, 1, tokens, width), width, width, 0.5)

    def perceptron(x):
        y = linear(x, width, 4 * width)
        gate = net.add("Add", net.add("Erf", net.add("Div", y, np.sqrt(2))), 1)
        return linear(net.add("Mul", net.add("Mul", y, gate), 0.5), 4 * width, width, 0.5)

    patches = net.add("Conv", "image", *net.weights((width, 3, 16, 16), 1), strides=[16, 16])
    x = net.add("Transpose", reshaped(patches, 1, width, -1), perm=[0, 2, 1])
    x = net.add("Concat", net.random.normal(0, 0.5, (1, 1, width)), x, channels=width, axis=1)
    x = net.add("Add", x, net.random.normal(0, 0.5, (1, tokens, width)))
    for _ in range(depth):
        x = net.add("Add", x, attention(norm(x)))
        x = net.add("Add", x, perceptron(norm(x)))
    first = net.add("Gather", norm(x), np.int64(0), axis=1)
    return net.finish(net.add("Gemm", first, *net.weights((1000, width), 1), transB=1))


# By name: what builds the network, and what saves it.
CLASSIC = {
    "ResNet-18": (partial(resnet, (2, 2, 2, 2), False), save_float),
    "ResNet-50": (partial(resnet, (3, 4, 6, 3), True), save_float),
    "MobileNetV2": (mobilenet_v2, save_float),
}
MODERN = {
    "MobileNetV3": (mobilenet_v3_large, save_float),
    "MobileNetV3-int8": (mobilenet_v3_large, save_tflite),
    "EfficientNet-Lite0": (efficientnet_lite0, save_float),
    "EfficientNet-Lite0-int8": (efficientnet_lite0, save_tflite),
    "YOLO": (detector, save_float),
    "YOLO-int8": (detector, save_tflite),
    "YOLO-qdq": (detector, save_qdq),
    "ViT": (vision_transformer, save_float),
    "ViT-qdq": (vision_transformer, save_qdq),
}
NETWORKS = CLASSIC | MODERN


def model_file(name, folder):
    """Returns the network's model under `folder`, and writes it first unless it is there."""
    own = folder / name
    if found := sorted(own.glob("model.*")):
        return found[0]
    own.mkdir(parents=True, exist_ok=True)
    build, save = NETWORKS[name]
    return save(build(), own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NETWORKS, help=f"by default all: {', '.join(NETWORKS)}")
    arguments = parser.parse_args()
    for name in arguments.names:
        print(model_file(name, arguments.folder), flush=True)


if __name__ == "__main__":
    main()
