"""The importer and the evaluator against TensorFlow."""

import inspect

import numpy as np
import pytest

from crosskern.importers import load_graph
from crosskern.importers.tensorflow import CONVERTERS, detection, indexing, random
from crosskern.ir.evaluate import evaluate
from crosskern.passes import optimise
from tests.support.graphs import Batch, assert_matches


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def check(tf, folder, layers):
    """Each layer is a function and its inputs. Returns the operators that the graph has."""
    feeds, outputs = {}, []
    with tf.Graph().as_default() as source:
        for function, *arrays in layers:
            tensors = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in arrays]
            feeds |= {tensor.name: x for tensor, x in zip(tensors, arrays, strict=True)}
            outputs += tf.nest.flatten(function(*tensors))
        with tf.compat.v1.Session() as session:
            expected = session.run(outputs, feeds)
    (folder / "m.pb").write_bytes(source.as_graph_def().SerializeToString())
    graph = load_graph(folder / "m.pb", dict.fromkeys(feeds), [y.name for y in outputs])
    for version in (graph, optimise(graph)):
        for y, actual, wanted in zip(outputs, evaluate(version, list(feeds.values())), expected, strict=True):
            assert_matches(actual, np.asarray(wanted), str(y.op.node_def))
    return {op.type for op in source.get_operations()}


def window_layers(tf, b):
    size, (depth, outputs), stride, rate = b.between(1, 4, 2), b.between(1, 4, 2), b.between(1, 3), b.between(1, 3)
    strides, padding = [1, *b.between(1, 3, 2), 1], b.pick("SAME", "VALID")
    explicit = b.pick(padding, [[0, 0], b.between(0, 2, 2), b.between(0, 2, 2), [0, 0]])
    x, w = b.values((2, *b.between(10, 14, 2), depth)), b.values((*size, depth, outputs))
    yield lambda x: tf.nn.conv2d(x, w, strides, explicit), x
    yield lambda x: tf.nn.conv2d(x, w, 1, padding, dilations=rate), x
    yield lambda x: tf.nn.atrous_conv2d(x, w, rate, padding), x
    yield lambda x: tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], explicit), x
    yield lambda x: tf.nn.max_pool2d(x, size, strides, padding), x
    yield lambda x: tf.nn.avg_pool2d(x, size, strides, padding), x
    yield lambda x: tf.nn.conv2d_transpose(tf.nn.conv2d(x, w, strides, padding), w, x.shape, strides, padding), x
    for resize in (tf.raw_ops.ResizeBilinear, tf.raw_ops.ResizeNearestNeighbor):
        mode, new = b.pick({}, {"align_corners": True}, {"half_pixel_centers": True}), b.between(1, 30, 2)
        yield lambda x, resize=resize, mode=mode, new=new: resize(images=x, size=new, **mode), x


def test_random_windows(tf, tmp_path):
    b = Batch()
    check(tf, tmp_path, [layer for _ in range(40) for layer in window_layers(tf, b)])


def other_layers(tf, b):
    raw, x, y = tf.raw_ops, b.values((2, 4, 6, 8)), b.values((6, 8))
    c, unit, positive = b.values(8), np.tanh(x), abs(x) + 0.1
    flags, whole = b.values((6, 8), "bool"), np.int32(b.between(-9, 9, (6, 8)))
    unary = """Abs Atan Ceil Cos Elu Erf Erfc Exp Expm1 Floor IsNan LeakyRelu LogSoftmax Neg OnesLike Rank Relu Relu6
        Rint Round Selu Shape Sigmoid Sign Sin Size Snapshot Softmax Softplus Softsign Square StopGradient Tanh
        ZerosLike"""
    binary = """Add AddV2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum Mul
        NotEqual RealDiv SquaredDifference Sub"""
    groups = {
        unary: [x * 3],
        "Acos Asin Asinh Atanh Cosh IsFinite IsInf Sinh Tan": [unit],
        "Acosh": [positive + 1],
        "Atan2 TruncateMod": [x, y],
        "Log Log1p Reciprocal Rsqrt Sqrt": [positive],
        binary: [x, y],
        "Pow": [positive, y],
        "Where": [flags],
        "BitwiseAnd BitwiseOr BitwiseXor Div FloorDiv FloorMod": [whole, whole[::-1] | 1],
        "LogicalAnd LogicalOr": [flags, flags[::-1]],
        "LogicalNot": [flags],
        "SelectV2": [flags, x, y],
        "Select": [flags[:, 0], y, -y],
        "BatchMatMulV2": [x, y.T],
        "BatchMatMul": [x, x.swapaxes(2, 3)],
    }
    for names, arrays in groups.items():
        for name in names.split():
            yield positional(getattr(raw, name)), *arrays
    for name in ("Max", "Mean", "Min", "Prod", "Sum"):
        yield lambda x, name=name: getattr(raw, name)(input=x, axis=[1, -1], keep_dims=name < "Min"), unit
    yield lambda y: [tf.math.log(tf.math.erfc(y + 4)), raw.ClipByValue(t=y, clip_value_min=1.0, clip_value_max=-1.0)], y
    yield lambda n: [raw.Pow(x=n, y=4), raw.Round(x=n), tf.range(0, 0.6, 0.2), tf.range(1, 1.6, 0.1)], whole
    yield lambda y: [tf.cumsum(y, 1, True), tf.math.cumprod(y, reverse=True), tf.einsum("ab,cb->ca", y, y)], y
    yield lambda y: [tf.math.top_k(y, 3), tf.roll(y, [1, -2], [0, 1]), tf.linalg.band_part(y, -1, 1)], y
    yield (
        lambda y, n: [tf.one_hot(n, 4, axis=1), tf.gather(y, n % 8, batch_dims=1), tf.gather_nd(y, n[:, :2] % 6)],
        y,
        whole,
    )
    yield lambda f: [tf.reduce_all(f, 0), tf.reduce_any(f, 1)], flags
    yield lambda x: [tf.argmax(x, 2), tf.argmin(x, -1, tf.int32), tf.cast(x * 9, tf.int32), tf.add_n([x, x, -x])], x
    yield (
        lambda x: [
            x[1, ::-1, None, 2:5],
            x[..., -1],
            x[:, 3:0:-2, ..., None],
            tf.slice(x, [0, 1, 2, 3], [-1, 2, 2, -1]),
        ],
        x,
    )
    yield lambda x: [tf.split(x, 2, 3), tf.split(x, [1, -1, 2], 2), tf.unstack(x, axis=1), tf.stack([x, -x], 2)], x
    yield lambda x: [tf.concat([x, x], -2), raw.Concat(concat_dim=1, values=[x, x]), tf.identity_n([x, -x])], x
    yield (
        lambda x: [tf.pad(x, [[0, 0], [1, 2], [3, 0], [0, 1]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")],
        x,
    )
    yield lambda y: [tf.pad(y, [[1, 0], [2, 1]], constant_values=3), tf.tile(y, [2, 3]), tf.reverse(y, [1])], y
    yield lambda y: [tf.gather(y, [[5, 0], [1, 1]], axis=1), raw.Gather(params=y, indices=[2, 0]), tf.transpose(y)], y
    yield lambda y: [tf.squeeze(tf.expand_dims(y, 1)), tf.broadcast_to(y, [2, 6, 8]), tf.identity(y) ** 2], y
    yield lambda y: tf.reshape(y, [raw.Shape(input=y)[1], -1]) + raw.Fill(dims=[6], value=2.0) + tf.range(6.0), y
    yield (
        lambda y: [raw.ClipByValue(t=y, clip_value_min=-0.5, clip_value_max=0.2), tf.matmul(y, y, transpose_a=True)],
        y,
    )
    yield (
        lambda y: [raw.CheckNumerics(tensor=y, message=""), raw.PreventGradient(input=y), tf.ensure_shape(y, [6, 8])],
        y,
    )
    yield lambda y: y + tf.compat.v1.placeholder_with_default(np.full(8, 2, np.float32), [8]), y
    yield lambda x: [tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(x, 2), tf.nn.lrn(x, 2, 1.5, 0.3, 0.7)], x
    yield lambda x: [tf.nn.bias_add(x, c), tf.nn.bias_add(x, c[:4], "NCHW")], x
    yield lambda x: tf.nn.conv2d(x, b.values((3, 3, 4, 6)), 1, "SAME"), x
    yield lambda x: tf.nn.conv3d(x, b.values((2, 2, 3, 8, 3)), [1] * 5, "SAME"), x[None]
    yield lambda x: [tf.nn.max_pool3d(x, 2, 2, "SAME"), tf.nn.avg_pool3d(x, 3, 2, "SAME")], x[None]
    yield lambda x: raw.SpaceToBatchND(input=x, block_shape=[2, 3], paddings=[[1, 1], [0, 3]]), x
    yield lambda x: raw.BatchToSpaceND(input=x, block_shape=[2], crops=[[1, 0]]), x
    statistics = {"scale": c, "offset": c[::-1], "mean": c / 2, "variance": abs(c)}
    for norm in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3):
        yield lambda x, norm=norm: [norm(x=x, **statistics, is_training=mode)[0] for mode in (False, True)], x


def positional(op):
    """TensorFlow's raw operators take only keywords."""
    return lambda *tensors: op(**dict(zip(inspect.signature(op).parameters, tensors, strict=False)))


def test_every_operator(tf, tmp_path):
    b = Batch()
    tested = check(tf, tmp_path, [*other_layers(tf, b), *window_layers(tf, b)])
    # Assert has no result, and test_checks.py has it. The three families have tests of their own.
    assert set(CONVERTERS) - tested == {"Assert", *detection.CONVERTERS, *indexing.CONVERTERS, *random.CONVERTERS}


def test_an_old_graph_has_no_scalar_placeholders(tf, tmp_path):
    with tf.Graph().as_default() as source:
        tf.nn.relu(tf.compat.v1.placeholder("float32", [], "x"))
    old = source.as_graph_def()
    old.versions.producer = 21
    (tmp_path / "m.pb").write_bytes(old.SerializeToString())
    assert load_graph(tmp_path / "m.pb", {"x": (1, 4)}).outputs[0].node.shape == (1, 4)


def test_own_inputs_and_outputs_are_in_file_order(tf, tmp_path):
    with tf.Graph().as_default() as source:
        z, a = (tf.compat.v1.placeholder("float32", [2], name) for name in "za")
        tf.constant(1.0, name="unused")
        tf.no_op(name="init")
        tf.subtract(z, a, name="second")
        tf.split(a, 2, name="first")
    (tmp_path / "m.pb").write_bytes(source.as_graph_def().SerializeToString())
    graph = load_graph(tmp_path / "m.pb", {})
    assert [port.name for port in (*graph.inputs, *graph.outputs)] == ["z:0", "a:0", "second:0", "first:0"]
    assert [port.name for port in load_graph(tmp_path / "m.pb", {}, ["first:1"]).inputs] == ["a:0"]
