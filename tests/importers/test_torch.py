"""PyTorch exports: whole models, shapes, state, refusals, and PyTorch as a runtime."""

import json
import sys
import zipfile

import numpy as np
import pytest

from crosskern import EnvironmentFailure, InputError, compile
from crosskern.importers import load_graph, read_model
from crosskern.importers.torch import CONVERTERS
from crosskern.importers.torch.advice import DECOMPOSABLE
from crosskern.ir.evaluate import evaluate
from crosskern.runners.base import tensor_infos
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.host import load_runtime
from crosskern.runtimes.registry import RuntimeTarget, runtimes
from tests.support.graphs import Batch, assert_matches
from tests.support.models import run
from tests.support.recording import command
from tests.support.slow import slow, slow_when_emulated

torch = pytest.importorskip("torch")
from tests.support.torch_models import Function, eager, encoder, export, resnet  # noqa: E402

nn = torch.nn


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Each model's file, with its input and PyTorch's outputs."""
    folder, found = tmp_path_factory.mktemp("torch"), {}
    for name, model, shape in [("resnet", resnet((4, 8), 5), (1, 3, 20, 20)), ("encoder", encoder(8, 2, 1), (2, 5, 8))]:
        x = torch.randn(shape)
        found[name] = export(model, [x], folder / f"{name}.pt2"), [x.numpy()], eager(model, [x])
    return found


def in_process(path, graph, name="torch:cpu"):
    outputs = tuple(port.name for port in graph.outputs)
    request = RuntimeRequest(model=path, inputs=tensor_infos(graph.inputs), outputs=outputs, options={})
    return load_runtime(RuntimeTarget(name), request)


def edited(source, path, ending, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(ending):
                change(content := json.loads(data))
                data = json.dumps(content)
            new.writestr(name, data)
    return path


def test_small_models(small, target):
    if target.name not in ("x86-avx2", "aarch64-neon"):
        slow_when_emulated(target)
    batch = Batch()
    for name, (path, inputs, expected) in small.items():
        batch.include(load_graph(path, {}), inputs, expected, name)
    batch.check(target)


@slow
@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("name", ["resnet", "encoder"])
def test_full_models_verify(name, decomposed, tmp_path):
    model, shape = (resnet(), (1, 3, 224, 224)) if name == "resnet" else (encoder(256, 8, 4), (2, 64, 256))
    command("record", export(model, [torch.randn(shape)], tmp_path / "m.pt2", decomposed), "-o", tmp_path / "suite")
    command("verify", tmp_path / "suite", "-t", "native")


@slow
def test_the_commands_use_pytorch(small, tmp_path):
    command("record", small["resnet"][0], "-o", tmp_path, "--layers")
    command("verify", tmp_path, "-t", "native", "-t", "torch:cpu")
    assert "PyTorch" in command("debug", tmp_path, "--against", "runtime")
    assert "PyTorch" in command("bench", tmp_path)


def test_reading_needs_no_pytorch(small):
    lines = "import sys, pathlib, crosskern.importers as i, crosskern.importers.torch.saving"
    lines += "; i.load_graph(pathlib.Path(sys.argv[1]), {}); assert 'torch' not in sys.modules"
    run(sys.executable, "-c", lines, small["resnet"][0])


def test_a_cut_has_the_value_from_before_a_later_write(small):
    path, x = small["resnet"][0], np.random.default_rng(0).standard_normal((1, 4, 10, 10), np.float32)
    graph = load_graph(path, {"conv2d": None}, ["batch_norm", "relu_", "linear"])
    ours, theirs = evaluate(graph, [x]), in_process(path, graph).run(x)
    assert ours[0].min() < 0 == ours[1].min()
    for pair in zip(ours, theirs, strict=True):
        assert_matches(*pair)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2, 3))

    def forward(self, x):
        y = self.total * 2
        row = y[0]
        self.total[1] += x
        y += self.total
        return row


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_changed_buffer_is_state(decomposed, tmp_path):
    model, x = Function(lambda inner, x: inner(x) + inner.total[1], Stateful()), torch.arange(3.0)
    path = export(model, [x], tmp_path / "m.pt2", decomposed)
    runtime, model.parts[0] = in_process(path, load_graph(path, {})), Stateful()
    with compile(path) as network:
        for _ in range(3):
            (expected,) = eager(model, [x])
            assert_matches(network.run(x.numpy())[0], expected)
            assert_matches(runtime.run(x.numpy())[0], expected)


class Dynamic(nn.Module):
    def forward(self, x, more):
        y = x if x.shape[1] % 3 else -x
        return y.reshape(x.shape[0] * x.shape[1]) / x.shape[1] ** 0.5, None, more["y"][: x.shape[0]]


def test_dynamic_shapes_keep_their_constraints(tmp_path):
    batch = torch.export.Dim("batch", max=8)
    shapes = {0: batch, 1: torch.export.Dim.AUTO}, {"y": {0: 2 * batch}}
    path = export(Dynamic(), [torch.ones(3, 4), {"y": torch.ones(6)}], tmp_path / "m.pt2", dynamic_shapes=shapes)
    x, y = torch.randn(1, 7), torch.randn(2)
    graph, (first, _, second) = load_graph(path, {"x": x.shape, "more_y": y.shape}), Dynamic()(x, {"y": y})
    for outputs in (evaluate(graph, [x.numpy(), y.numpy()]), in_process(path, graph).run(x.numpy(), y.numpy())):
        for actual, expected in zip(outputs, (first, second), strict=True):
            assert_matches(actual, expected.numpy())
    for pins, message in [
        ({}, "Pin them, for example with --input x=3x4 --input more_y=6\n"),
        ({"x": (9, 4), "more_y": (18,)}, "from 0 to 8"),
        ({"x": (2, 4), "more_y": (6,)}, "pin it to 4"),
        ({"x": (2, 6), "more_y": (4,)}, "% 3"),
    ]:
        with pytest.raises(InputError, match=message):
            load_graph(path, pins)
    marker = tmp_path / "ran"
    code = [f"open({str(marker)!r}, 'w')"]
    edited(path, tmp_path / "code.pt2", "models/model.json", lambda program: program.update(guards_code=code))
    with pytest.raises(InputError, match="cannot be checked"):
        load_graph(tmp_path / "code.pt2", {"x": (2, 4), "more_y": (4,)})
    assert not marker.exists()


def after(write):
    def function(x):
        y = x + 1
        write(y)
        return y * 2

    return Function(function)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.BatchNorm1d(4), "training mode"),
        (nn.Dropout(), "training mode"),
        (Function(torch.poisson), "poisson .that distribution has no generator"),
        (Function(torch.unique), "depends on data"),
        (Function(torch.sinc), "aten.sinc .call run_decompositions"),
        (after(lambda y: y.sinc_()), "aten.sinc_"),
        (after(lambda y: y.hsplit(2)[0].add_(1)), "may be shared"),
        (after(lambda y: y.t().reshape(2, 2, 3).add_(1)), "may be shared"),
    ],
)
def test_refusals(model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_graph(export(model, [torch.ones(3, 4)], tmp_path / "m.pt2"), {})


@pytest.fixture(scope="module")
def custom():
    """Two custom operators, of which the second changes its operand."""

    @torch.library.custom_op("tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    @torch.library.custom_op("tests::clear", mutates_args=("x",))
    def clear(x: torch.Tensor) -> None:
        x.zero_()

    halve.register_fake(torch.empty_like)
    return halve, clear


@pytest.mark.parametrize("decomposed", [False, True])
def test_decomposing_is_not_advised_where_it_would_not_help(decomposed, custom, tmp_path):
    halve, clear = custom

    def function(x):
        clear(y := x + 1)
        return halve(y) + halve(x).lgamma() + torch.linalg.inv(x) + x

    with pytest.raises(InputError) as caught:
        load_graph(export(Function(function), [torch.eye(3)], tmp_path / "m.pt2", decomposed), {})
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert "run_decompositions" not in str(caught.value) and "aten.lgamma: 'lgamma' (1 layer)" in lines
    assert (
        "tests.halve (a custom operator; register it with crosskern.operator): 'halve', 'halve_1' (2 layers)" in lines
    )
    assert any(line.startswith("tests.clear (a custom operator") and line.endswith("(1 layer)") for line in lines)


def test_decomposing_helps_where_it_is_advised(tmp_path):
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            square = x @ x
        x.hsplit(2)[0].t().reshape(-1).add_(1)
        return (
            torch.sinc(x),
            torch.cartesian_prod(x[0], x[1]),
            torch.fft.fftshift(x),
            torch.add(x, x, out=x.clone()),
            square,
        )

    path = export(Function(function), [torch.ones(4, 4)], tmp_path / "m.pt2")
    with pytest.raises(InputError) as caught:
        load_graph(path, {})
    listed = [line for line in str(caught.value).splitlines() if line.endswith(("layer)", "layers)"))]
    assert len(listed) == 6 and all("call run_decompositions()" in line for line in listed)
    assert len(load_graph(export(Function(function), [torch.ones(4, 4)], path, decomposed=True), {}).outputs) == 5


def test_pytorch_decomposes_all_that_is_listed_as_decomposable():
    """The table leaves out the composite operators that may alias, which are always decomposed."""
    composite = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    names = [*composite, *(op.name() for op in torch.export.default_decompositions())]
    decomposed = {name.removeprefix("aten::").partition(".")[0] for name in names}
    assert decomposed - CONVERTERS.keys() >= DECOMPOSABLE


def test_tensor_split_by_count_and_by_indices(tmp_path):
    model, x = Function(lambda x: (*x.tensor_split(3), *x.tensor_split([1, 5]))), torch.arange(7.0)
    results = evaluate(load_graph(export(model, [x], tmp_path / "m.pt2"), {}), [x.numpy()])
    assert [y.tolist() for y in results] == [y.tolist() for y in model(x)]


def test_pickles_and_damage_are_refused(small, tmp_path):
    source, path = small["resnet"][0], tmp_path / "m.pt2"
    edited(source, path, "weights_config.json", lambda listing: listing["config"]["0.weight"].update(use_pickle=True))
    with pytest.raises(InputError, match=r"'0\.weight' is a pickle"):
        load_graph(path, {})
    torch.save(nn.ReLU(), path)
    with pytest.raises(InputError, match=r"a pickle from torch\.save"):
        read_model(path)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data/weights/model.pt", "")
    with pytest.raises(InputError, match="weights in a pickle"):
        read_model(path)
    path.write_bytes(source.read_bytes()[:2000])
    with pytest.raises(InputError, match="truncated"):
        read_model(path)


def test_an_object_is_decomposed_as_far_as_needed():
    model, x = after(lambda y: y.t().reshape(2, 2, 3).sinc_()), torch.randn(3, 4)
    with compile(torch.export.export(model, (x,))) as network:
        assert_matches(*network.run(x.numpy()), *eager(model, [x]))
    with pytest.raises(InputError, match=r"give torch\.export\.export"):
        compile(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats(dtype, tmp_path):
    layers = nn.Conv1d(3, 4, 3), nn.GELU(), nn.Linear(6, 5), nn.LayerNorm(5), nn.Softmax(-1)
    model = Function(lambda inner, x: (x * 3 + 0.1, x > 0.3, x.sum(1), inner(x)), nn.Sequential(*layers).to(dtype))
    path = export(model, [torch.ones(2, 3, 8, dtype=dtype)], tmp_path / "m.pt2")
    command("record", path, "-o", tmp_path / "suite", "--cases", "1")
    command("verify", tmp_path / "suite", "--rtol", 4 * torch.finfo(dtype).eps)


def test_a_missing_device_blames_the_machine(small, tmp_path, monkeypatch):
    path = small["resnet"][0]
    graph = load_graph(path, {})
    assert "torch:cuda:99" in runtimes()
    assert "torch:" not in runtimes()
    for name, message in [("torch:cuda:99", "no device cuda:99"), ("torch:npu", "needs the package torch_npu")]:
        with pytest.raises(EnvironmentFailure, match=message):
            in_process(path, graph, name)
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EnvironmentFailure, match="CANN is missing"):
        in_process(path, graph, "torch:npu")
