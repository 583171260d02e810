"""The operators of PT2E quantisation, of torchao and of quantisation-aware training, against eager PyTorch."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

from crosskern import InputError
from crosskern.compiler.layer_map import LayerMap
from crosskern.importers import load_graph, read_model
from crosskern.importers.selection import select
from crosskern.ir import kinds
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.runners.base import tensor_infos
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.host import load_runtime
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.suites.ties import Ties
from crosskern.targets import TARGETS
from crosskern.verification.pinning import locate
from tests.support.graphs import Batch
from tests.support.recording import command
from tests.support.slow import slow, slow_unless_native

torch = pytest.importorskip("torch")
from crosskern.runtimes import torch_affine  # noqa: E402
from crosskern.runtimes.torch import to_array  # noqa: E402
from tests.support.torch_models import Function, export  # noqa: E402

F, aten, qd = torch.nn.functional, torch.ops.aten, torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8
RANGES = [INT8, (0, 255, torch.uint8), (-8, 7, torch.int8), (0, 65535, torch.uint16), (-32767, 32767, torch.int16)]
SCALES, ZEROS = torch.tensor([0.1, 0.037, 0.3]), torch.tensor([0, 3, 1])


@cache
def torchao():
    """torchao's operators. It is no dependency, so without it the runtime's own functions stand behind its schemas."""
    if find_spec("torchao"):
        return torch.ops.torchao, import_module("torchao")
    library = torch.library.Library("torchao", "FRAGMENT")
    span = "Scalar? quant_min=None, Scalar? quant_max=None"
    blocks = "Tensor input, SymInt[] block_size, Tensor scale, Tensor? zero_point"
    for schema in (
        f"quantize_affine({blocks}, ScalarType output_dtype, {span}) -> Tensor",
        f"dequantize_affine({blocks}, ScalarType input_dtype, {span}, ScalarType output_dtype=6) -> Tensor",
        f"choose_qparams_affine(Tensor? input, str mapping_type, SymInt[] block_size, ScalarType target_dtype, {span}, "
        "float? eps=None, ScalarType? scale_dtype=None, ScalarType? zero_point_dtype=None, bool keepdim=False) "
        "-> (Tensor, Tensor)",
    ):
        library.impl(name := library.define(schema), getattr(torch_affine, name), "CompositeImplicitAutograd")
    return torch.ops.torchao, library


def boundaries():
    """A row for each of `SCALES`, with values on and beside the boundaries between its codes."""
    halves = (torch.arange(-16, 16) + 0.5) * SCALES[:, None]
    beside = [halves.nextafter(torch.tensor(end)) for end in (-9.0, 9.0)]
    return torch.cat([halves, *beside, torch.linspace(-40, 50, 96).reshape(32, 3).T], 1)


def given(x):
    results = []
    for span in RANGES:
        codes = qd.quantize_per_tensor(x, 0.1, 3, *span), qd.quantize_per_channel(x, SCALES, ZEROS, 0, *span)
        results += [*codes, qd.dequantize_per_tensor(codes[0], 0.1, 3, *span)]
        results.append(qd.dequantize_per_channel(codes[1], SCALES, None if span[1] > 255 else ZEROS, 0, *span))
    ends = SCALES[1], ZEROS[1], torch.tensor(-5), torch.tensor(9), torch.int8
    results.append(qd.dequantize_per_tensor.tensor2(qd.quantize_per_tensor.tensor2(x, *ends), *ends))
    codes = qd.quantize_per_channel(x.T, SCALES.double() / 3, ZEROS, -1, *INT8)
    results.append(qd.dequantize_per_channel(codes, SCALES.double() / 3, ZEROS.char() - 99, -1, *INT8))  # it wraps
    results.append(qd.dequantize_per_tensor(codes, 0.1, 3, *INT8, out_dtype=torch.float16))
    wide = -(2**31), 2**31 - 1, torch.int32
    results.append(qd.dequantize_per_tensor(qd.quantize_per_tensor(x, 1e-7, 0, *wide), 1e-7, 0, *wide))
    groups = SCALES[:, None].repeat(1, 4), (torch.arange(12).reshape(3, 4) - 5).float(), -8, 7, torch.int8, 32
    results.append(qd.dequantize_per_channel_group(qd.quantize_per_channel_group(x, *groups), *groups, torch.float32))
    results.append(qd.fake_quant_per_channel(x, SCALES, ZEROS, 0, -8, 7))
    return [*results, qd.convert_element_type.no_fuse(x, torch.float16)]


def chosen(x):
    results = []
    for choose, span in [(qd.choose_qparams, RANGES[0]), (qd.choose_qparams_symmetric, RANGES[1])]:
        for y in (x, x * 0, x.abs().half()):
            found = choose.tensor(y, *span[:2], 2**-12, span[2])
            results += [*found, qd.dequantize_per_tensor(qd.quantize_per_tensor(y, *found, *span), *found, *span)]
    for choose in (qd.choose_qparams_per_token, qd.choose_qparams_per_token_asymmetric):
        found = choose(x, torch.int8)
        results += [*found, qd.dequantize_per_token(qd.quantize_per_token(x, *found, *INT8), *found, *INT8, x.dtype)]
    return results


def affine(x):
    ao, results = torchao()[0], []
    for y, mapping, block, span, keepdim in [
        (x, "ASYMMETRIC", [1, 128], (None, None), False),
        (x, "SYMMETRIC", [3, 128], (-127, 127), True),
        (x, "SYMMETRIC_NO_CLIPPING_ERR", [3, 16], (-8, 7), False),
        (x.bfloat16(), "ASYMMETRIC", [1, 32], (-8, 7), True),
    ]:
        found = ao.choose_qparams_affine(y, mapping, block, torch.int8, *span, keepdim=keepdim)
        codes = ao.quantize_affine(y, block, *found, torch.int8, *span)
        results += [*found, codes, ao.dequantize_affine(codes, block, *found, torch.int8, *span, y.dtype)]
    return results


def observed(x, low, high, span=(-128, 127), is_symmetric=False, is_observing=False):
    low, high = torch.tensor(low), torch.tensor(high)
    stale = torch.ones(low.numel()), torch.zeros(low.numel(), dtype=torch.int32)
    switches = torch.tensor([int(is_observing)]), torch.tensor([1])
    return torch.fused_moving_avg_obs_fake_quant(
        x, *switches, low, high, *stale, 0.01, *span, 0, low.ndim > 0, is_symmetric
    )


def faked(x):
    x = torch.where(x == x.max(), torch.nan, x)
    return [
        *(torch.fake_quantize_per_tensor_affine(x, 0.1, 3, *span[:2]) for span in RANGES),
        torch.fake_quantize_per_tensor_affine(x, SCALES[1], ZEROS[1].int(), 0, 3),
        *aten.fake_quantize_per_channel_affine_cachemask(x, SCALES, ZEROS.int(), 0, -8, 7),
        torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS + 0.5, 0, 0, 15),
        torch._fake_quantize_learnable_per_tensor_affine(x, SCALES[:1], torch.tensor([2.6]), 0, 15),
        torch._fake_quantize_learnable_per_channel_affine(x, SCALES, ZEROS * 7.3, 0, 0, 15),
        observed(x, -1.3, 2.9),
        observed(x, [-1.0, 0, -1e-4], [0.7, 0, 2e-4], (-127, 127), is_symmetric=True),
        observed(x, [-3e-3, 1e-4, -1e-3], [-1e-3, 2e-4, 3e-3], (0, 255)),
    ]


def weights(*shape):
    codes = torch.tensor(np.random.default_rng(shape).integers(-127, 128, shape, np.int8))
    scales = torch.tensor([2.0 ** -(9 + n % 2) for n in range(shape[0])])
    return qd.dequantize_per_channel(codes, scales, torch.zeros(shape[0], dtype=torch.int64), 0, -127, 127, INT8[2])


def static(y, zero):
    return qd.dequantize_per_tensor(qd.quantize_per_tensor(y, 2**-5, zero, *INT8), 2**-5, zero, *INT8)


def dynamic(y):
    found = qd.choose_qparams.tensor(y, -128, 127, 2**-12, torch.int8)
    return qd.dequantize_per_tensor(qd.quantize_per_tensor(y, *found, *INT8), *found, *INT8)


def network(x):
    """Six layers of integers. The first three have scales that are powers of two, so no code may differ."""
    first = static(F.conv2d(static(x, 5), weights(8, 3, 3, 3), padding=1).relu(), -128)
    y = static(F.conv2d(first, weights(8, 8, 1, 1)) + first, 1)
    y = torch.fake_quantize_per_tensor_affine(F.max_pool2d(y, 2), 2**-4, 7, 0, 255)
    tokens = y.flatten(2)
    found = qd.choose_qparams_per_token_asymmetric(tokens, torch.int8)
    tokens = qd.dequantize_per_token(qd.quantize_per_token(tokens, *found, *INT8), *found, *INT8, x.dtype)
    return [
        F.linear(y.flatten(1), weights(10, 72)),
        F.conv2d(dynamic(y), weights(5, 8, 3, 3), padding=1),
        F.linear(dynamic(y).flatten(1), weights(7, 72)),
        F.linear(tokens.transpose(0, 1).flatten(0, 1), weights(6, 9)),
    ]


def reference_form(x):
    """What `convert_pt2e(use_reference_representation=True)` and torchao's int8 layers write."""
    from torch._higher_order_ops.out_dtype import out_dtype

    codes, w = (x * 2).char(), torch.tensor(np.random.default_rng(0).integers(-127, 128, (9, 128), np.int8))
    sums = out_dtype(aten.linear.default, torch.int32, codes.short() - 3, w.short(), None)
    image, window = codes.short().reshape(1, 2, 12, 16), w.short()[:, :18].reshape(9, 2, 3, 3)
    geometry = [2, 1], [1, 1], [1, 1], False, [0, 0], 1
    windows = out_dtype(aten.convolution.default, torch.int32, image, window, None, *geometry)
    return [sums, windows, out_dtype(aten.mul.Tensor, torch.int32, sums, 0.013), torch._int_mm(codes, w.T)]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def make(function):
        x = torch.linspace(-40, 50, 216).sin().reshape(2, 3, 6, 6) * 3 if function is network else boundaries()
        expected = list(map(to_array, function(x)))
        path = export(Function(function), [x], tmp_path_factory.mktemp("pt2e") / "model.pt2")
        return path, load_graph(path, {}), [x.numpy()], expected

    return make


OPERATORS = [given, chosen, affine, faked, reference_form]


@pytest.mark.parametrize("function", OPERATORS)
def test_operators_give_pytorchs_bits(function, exported):
    path, graph, inputs, expected = exported(function)
    batch = Batch()
    batch.include(optimise(graph), inputs, expected, function.__name__)
    batch.check(None, 0, 0)
    outputs = tuple(port.name for port in graph.outputs)
    request = RuntimeRequest(model=path, inputs=tensor_infos(graph.inputs), outputs=outputs, options={})
    for actual, wanted in zip(load_runtime(RuntimeTarget("torch:cpu"), request).run(*inputs), expected, strict=True):
        assert (actual.dtype, actual.tobytes()) == (wanted.dtype, wanted.tobytes())


@slow
def test_operators_in_generated_code(target, exported):
    batch = Batch()
    for function in OPERATORS:
        batch.include(*exported(function)[1:], function.__name__)
    batch.check(target, 0, 0)


def test_torchaos_operators_by_hand():
    x = torch.tensor([[-1.0, 0.25, 0.75, 6.5], [-8, -4, 1, 3]])
    scale, zero = torch_affine.choose_qparams_affine(x, "ASYMMETRIC", [1, 4], torch.int8, -8, 7)
    assert (scale.tolist(), zero.tolist()) == ([0.5, np.float32(11 / 15)], [-6, 3])
    codes = torch_affine.quantize_affine(x, [1, 4], scale, zero, torch.int8, -8, 7)
    assert codes.tolist() == [[-8, -6, -4, 7], [-8, -2, 4, 7]]
    values = torch_affine.dequantize_affine(codes, [2, 2], torch.tensor([1.0, 2]), torch.tensor([-8, 4]), torch.int8)
    assert values.tolist() == [[0, 2, -16, 6], [0, 6, 0, 6]]


def test_layers_sum_integers(exported):
    layers = [x for x in optimise(exported(network)[1]).nodes if isinstance(x.kind, kinds.Conv | kinds.MatMul)]
    assert [x.dtype.name for x in layers] == ["int32"] * 6


@pytest.mark.parametrize("name", ["x86-avx2", "x86-avx512"])
def test_a_tie_of_any_quantiser_can_be_corrected(name, exported):
    path, _, inputs, _ = exported(network)
    layers = LayerMap(select(read_model(path)), {}, TARGETS[name], Options())
    codes = [name for name, tensor in layers.tensors.items() if ".quantize_" in tensor.layer.op]
    tie = Ties(np.array([5]), np.int8([[1], [0], [1]]))
    assert [len(locate({name: tie}, layers, inputs)) for name in codes] == [1] * 6


def test_network(target, exported):
    slow_unless_native(target)
    batch = Batch()
    batch.include(*exported(network)[1:], "network")
    batch.check(target, 1e-5, 1e-5)


@slow
@pytest.mark.parametrize("function", [network, affine])
def test_a_new_process_records_and_verifies_it(function, exported, tmp_path):
    command("record", exported(function)[0], "-o", tmp_path / "suite")
    command("verify", tmp_path / "suite", "-t", "native", "-t", "torch:cpu")


def test_an_observer_that_is_on_is_refused(tmp_path):
    model = Function(lambda x: observed(x, -1.0, 1.0, is_observing=True))
    with pytest.raises(InputError, match=r"its observer is on.*disable_observer"):
        load_graph(export(model, [boundaries()], tmp_path / "model.pt2"), {})
