"""compare_dispatch on the device that CROSSKERN_DEVICE names (default: npu). Without that device, every test fails.

pytest collects this file only by name. test_dispatch.py runs it on the stand-in, in a process of its own.
Faults are planted by a dispatch mode below the one under test, so they work on hardware too.
"""

import csv
import json
import os
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from crosskern import InputError
from crosskern.pytorch import compare_dispatch
from crosskern.runtimes.torch import open_device, use_full_precision
from tests.support.training import cnn, training_step, transformer

DEVICE = os.environ.get("CROSSKERN_DEVICE", "npu")
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _device_in_full_precision(tmp_path, monkeypatch):
    use_full_precision(open_device(DEVICE))
    assert torch.ones(1).to(DEVICE).device.type != "cpu"
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Fault(TorchDispatchMode):
    """After each of these operators on the device, calls `spoil(result, *args)`, which may return another result."""

    def __init__(self, **spoilers):
        super().__init__()
        self.spoilers = spoilers

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, spoil = op(*args, **kwargs or {}), self.spoilers.get(op.overloadpacket.__name__)
        if spoil and any(isinstance(x, torch.Tensor) and not x.is_cpu for x in tree_leaves(args)):
            return result if (other := spoil(result, *args)) is None else other
        return result


def on(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(DEVICE)


def rows(summary):
    with (summary.folder / "calls.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def observed(work, options=None, **spoilers):
    with Fault(**spoilers), compare_dispatch(**options or {}) as summary:
        work()
    assert not summary.errors
    return summary


@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_training_step_passes(make):
    summary = observed(training_step(make, DEVICE))
    assert summary.passed
    assert {"addmm", "mm", "threshold_backward", "nll_loss_backward"} <= {
        name for name, counts in summary.operators.items() if counts["passed"]
    }


@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_wrong_gradient_is_traced_to_its_forward_call(make):
    summary = observed(training_step(make, DEVICE), threshold_backward=lambda y, *_: y * 1.01)
    assert list(summary.failed) == ["threshold_backward"] and not summary
    stack = summary.first_bad.stack
    middle = stack.index("in ReluBackward0, the backward pass of")
    for frame, code in ((stack[middle - 1], "loss.backward()"), (stack[-1], "model(x)")):
        path, line = frame.removesuffix(" in step").rsplit(":", 1)
        with open(path) as source:  # noqa: PTH123
            assert code in source.readlines()[int(line) - 1]


def test_a_row_has_both_sides_and_the_errors():
    x = on([[1.0, 2.0], [3.0, 4.0]])
    summary = observed(lambda: x @ x, mm=lambda y, *_: y + y.new_tensor([[0, 0], [3, 0]]))
    (row,) = rows(summary)
    wanted = {"call": "1", "name": "mm_1_output", "overload": "aten.mm.default", "verdict": "failed"}
    wanted |= {"device_dtype": "float32", "cpu_shape": "[2, 2]", "max_error_index": "[1, 0]"}
    assert wanted.items() <= row.items() and __file__ in row["stack"] and "18 for 15" in row["message"]
    figures = {"device_mean": 14.25, "cpu_mean": 13.5, "cpu_max": 22, "device_min": 7, "max_error": 3}
    figures |= {"max_relative_error": 0.2, "balance": 0.05, "error_limit": 2**-11, "cosine": 903 / (957 * 858) ** 0.5}
    assert {name: float(row[name]) for name in figures} == pytest.approx(figures)
    stored = json.loads((summary.folder / "summary.json").read_text())
    assert (stored["format_version"], stored["passed"], stored["first_bad"]["name"]) == (1, False, "mm_1")
    assert "The first bad operator is mm" in str(summary)


def test_high_precision_is_stricter():
    x = on([3.0] * 64)
    for precision, failed in (("normal", []), ("high", ["neg"])):
        wobble = {"neg": lambda y, _: y + y.new_tensor([2**-11] + [0] * 63)}
        assert list(observed(x.neg, {"precision": precision}, **wobble).failed) == failed


def test_views_aliases_and_written_arguments_pass_and_are_left_as_the_device_made_them():
    def work(device):
        x, out = torch.arange(24.0).view(4, 6).to(device), torch.empty(0, device=device)
        x[:, 1].add_(x[:, 4])
        x.t()[::2].mul_(2)
        x.add_(x)
        torch.sub(x[1:], 1, out=x[1:])
        torch.mul(x[0].expand(3, 6), x[1:], out=out)
        torch._foreach_add_([x[0], x[2]], 0.5)
        x[x > 50] = 0
        return x.cpu(), out.cpu()

    with compare_dispatch() as summary:
        got = work(DEVICE)
    assert summary.passed and not summary.not_compared
    assert {"add_", "mul_", "sub", "mul", "_foreach_add_", "index_put_"} <= {row["operator"] for row in rows(summary)}
    assert all(map(torch.equal, got, work("cpu")))


def forget(tensor):
    tensor.zero_()


def bump(tensor):
    tensor.add_(1)


@pytest.mark.parametrize(
    ("work", "operator", "spoil", "output"),
    [
        (lambda x: x[:, 1].mul_(2), "mul_", lambda y, *_: bump(y), "output"),
        (lambda x: torch.neg(x, out=torch.empty_like(x)), "neg", lambda y, *_: bump(y), "output"),
        (lambda x: torch._foreach_neg_([x[0], x[1]]), "_foreach_neg_", lambda _, xs: bump(xs[1]), "output.self.1"),
        (lambda x: x.exp(), "exp", lambda _, x: bump(x), "output.self"),
        (
            lambda x: torch.native_batch_norm(x, None, None, x.new_zeros(3), x.new_ones(3), True, 0.1, 1e-5),
            "native_batch_norm",
            lambda _, *args: bump(args[4]),
            "output.running_var",
        ),
        (
            lambda x: torch.native_batch_norm(x, None, None, x.new_zeros(3), x.new_ones(3), True, 0.1, 1e-5),
            "native_batch_norm",
            lambda _, *args: forget(args[3]),
            "output.running_mean",
        ),
        (lambda x: x.half(), "_to_copy", lambda y, _: y + 1 if y.itemsize == 2 and not y.is_cpu else y, "output"),
        (lambda x: x.exp(), "exp", lambda y, _: y.half(), "output"),
        (lambda x: x.exp(), "exp", lambda y, _: y[None], "output"),
        (lambda x: torch.equal(x, x), "equal", lambda *_: False, "output"),
        (lambda x: (x * 1e-9).neg(), "neg", lambda y, _: y * 0, "output"),
        (lambda x: (x * 1e-4).half().neg(), "neg", lambda y, _: y * 1.25, "output"),
        (lambda x: x.sub(9).log(), "log", lambda y, _: y.nan_to_num(), "output"),
        (lambda x: x.div(0).half().nan_to_num(), "nan_to_num", lambda _, x: x.clone(), "output"),
    ],
)
def test_what_a_call_got_wrong_is_named(work, operator, spoil, output):
    assert observed(lambda: work(on(torch.randn(4, 3)))).passed
    summary = observed(lambda: work(on(torch.randn(4, 3))), **{operator: spoil})
    assert list(summary.failed) == [operator] and summary.first_bad.message.startswith(f"{output}: ")


def test_a_sum_that_cancels_may_be_all_noise():
    x = torch.randn(4096, 4) / 4096
    x = on(x - x.mean(0))
    summary = observed(lambda: x.sum(0), sum=lambda _, x, axes: x.flip(0).cumsum(0)[-1] + 1e-9)
    assert summary.passed and float(rows(summary)[0]["max_relative_error"]) > 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_have_their_own_limits(dtype):
    x = on(torch.rand(16, 64), dtype)
    summary = observed(lambda: (x @ x.t()).softmax(1))
    assert summary.passed and float(rows(summary)[0]["error_limit"]) == (2**-7 if dtype == torch.float16 else 2**-6)
    assert list(observed(lambda: x @ x.t(), mm=lambda y, *_: y * 1.03).failed) == ["mm"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}])
def test_attention_is_compared_whichever_kernel_the_device_chooses(options, dtype):
    query, key, value = (on(torch.randn(2, 4, n, 32), dtype).requires_grad_() for n in (24, 40, 40))
    gradient = on(torch.randn(2, 4, 24, 32), dtype)
    assert observed(lambda: functional.scaled_dot_product_attention(query, key, value, **options).backward(gradient))


@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_training_step_passes_in_tf32_or_hf32_and_a_fault_does_not(make):
    if DEVICE.startswith("cuda"):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    else:
        torch.npu.conv.allow_hf32 = torch.npu.matmul.allow_hf32 = True
    try:
        assert observed(training_step(make, DEVICE)).passed
        assert list(observed(training_step(make, DEVICE), mm=lambda y, *_: y * 1.01).failed) == ["mm"]
    finally:
        use_full_precision(torch.device(DEVICE))


def indices(*values):
    def spoil(result, *_):
        return result[0], result[1].new_tensor(values).view(result[1].shape) + 0  # a mere copy would be a fall-back

    return spoil


@pytest.mark.parametrize(
    ("work", "operator", "right", "wrong"),
    [
        (lambda x: x.sort(), "sort", (3, 2, 1, 0), (1, 1, 2, 0)),
        (lambda x: x.topk(2), "topk", (0, 3), (0, 4)),
        (lambda x: x.min(0), "min", (3,), (0,)),
        (lambda x: x.sort(stable=True), "sort", (1, 2, 3, 0), (3, 2, 1, 0)),
    ],
)
def test_ties_may_fall_either_way(work, operator, right, wrong):
    x = on([5.0, 0.0, 0.0, 0.0])
    assert observed(lambda: work(x), **{operator: indices(*right)}).passed
    assert list(observed(lambda: work(x), **{operator: indices(*wrong)}).failed) == [operator]


def test_an_unsorted_top_k_has_any_order():
    x = on([5.0, 1.0, 7.0, 6.0])
    assert observed(lambda: x.topk(3, sorted=False), topk=lambda y, *_: (y[0].flip(0), y[1].flip(0))).passed
    assert observed(lambda: x.topk(3, sorted=False), topk=lambda y, *_: (y[0], y[1].flip(0))).failed


def test_a_pooling_index_stays_in_its_window():
    x = on(torch.zeros(1, 1, 2, 4))
    for chosen, has_passed in (((5, 7), True), ((2, 7), False), ((5, 99), False)):
        summary = observed(
            lambda: functional.max_pool2d(x, 2, return_indices=True), max_pool2d_with_indices=indices(*chosen)
        )
        assert summary.passed == has_passed


def test_what_is_unspecified_is_not_judged():
    x = on(torch.randn(4, 3))
    arguments = x, None, None, x.new_zeros(3), x.new_ones(3), False, 0.1, 1e-5
    summary = observed(lambda: torch.native_batch_norm(*arguments), native_batch_norm=lambda y, *_: (y[0], x[0], x[1]))
    assert summary.passed and [row["verdict"] for row in rows(summary)] == ["passed", "unspecified", "unspecified"]


def test_a_run_that_compares_nothing_does_not_pass():
    def work():
        x = torch.randn(4, 4, device=DEVICE)
        torch.empty_like(x).copy_(x.t()).view(-1)[2:].clone().normal_()[0].item()
        torch.ones(2).exp()
        x.exp()

    summary = observed(work, {"skip": ["aten::exp"]})
    assert not summary.passed and not rows(summary) and "Nothing was compared" in str(summary)
    assert {"randn", "empty_like", "copy_", "view", "clone", "normal_", "exp"} <= summary.operators.keys()


def test_another_namespace_is_never_run_twice():
    seen = []

    @torch.library.custom_op("crosskern_test::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.device.type)
        return x + 1

    summary = observed(lambda: noisy(on([1.0])))
    assert len(seen) == 1 and not summary.passed and list(summary.not_compared) == ["crosskern_test.noisy"]


def test_the_random_state_is_left_alone():
    x, state = on([1e-9, 2e-9]), torch.get_rng_state()
    assert observed(x.neg, neg=lambda y, _: y * 2).failed and torch.equal(state, torch.get_rng_state())


def test_inference_mode_and_autocast():
    layer, x = torch.nn.Linear(8, 8).to(DEVICE), on(torch.randn(4, 8))
    with torch.inference_mode():
        assert observed(lambda: layer(x).relu_()).passed
        assert list(observed(lambda: layer(x).relu_(), relu_=lambda y, _: bump(y)).failed) == ["relu_"]
        assert observed(x.half).passed
        assert list(observed(x.half, to=lambda y, *_: y + 1 if y.itemsize == 2 and not y.is_cpu else y).failed) == [
            "to"
        ]
    with torch.autocast(x.device.type, torch.float16):
        summary = observed(lambda: layer(x))
    assert summary.passed and (rows(summary)[-1]["operator"], rows(summary)[-1]["cpu_dtype"]) == ("addmm", "float16")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_goes_on_and_the_report_is_kept(workers):
    x, threads = on([1.0, 2.0]), threading.active_count()
    with pytest.raises(RuntimeError, match="size"), compare_dispatch(workers=workers) as summary:
        x.exp().add(torch.empty(3, device=DEVICE))
    x.sin()
    assert [(row["operator"], row["verdict"]) for row in rows(summary)] == [("exp", "passed"), ("add", "not compared")]
    assert not summary.passed and "RuntimeError" in summary.unfinished and threading.active_count() == threads


def test_a_call_that_only_the_device_refuses_fails():
    x = on([1.0])
    with Fault(exp=lambda *_: 1 / 0), compare_dispatch() as summary, pytest.raises(ZeroDivisionError):
        x.exp()
    assert "the device raised ZeroDivisionError" in summary.failed["exp"].message


@pytest.mark.parametrize(
    ("dump", "dumped"),
    [("off", []), ("all", ["add__1", "neg_1", "sort_1"]), ("failures", ["neg_1"]), ([aten.sort], ["sort_1"])],
)
def test_dump_modes(dump, dumped):
    observed(lambda: on([1.0]).cos(), {"dump": "all"})  # an earlier run leaves nothing behind
    x = on([2.0, 1.0])
    folder = observed(lambda: x.add_(x).neg().sort(), {"dump": dump}, neg=lambda y, _: y - 1).folder
    files = {
        "add__1": {"input.0": [2, 1], "input.1": [2, 1], "output": [4, 2]},
        "neg_1": {"input.0": [4, 2], "output": [-5, -3]},
        "sort_1": {"input.0": [-5, -3], "output.0": [-5, -3], "output.1": [0, 1]},
    }
    for side in ("npu", "cpu"):
        wanted = {f"{call}_{name}.npy": values for call in dumped for name, values in files[call].items()}
        assert {path.name: np.load(path).tolist() for path in folder.glob(f"{side}/*")} == wanted
        files["neg_1"]["output"] = [-4, -2]


def test_running_again_keeps_the_users_files():
    options = {"dump": "all", "msprobe": True}
    folder = observed(lambda: on([1.0]).cos(), options).folder
    own = {"cpu/notes.txt", "npu/mine.npy", "npu/dump_tensor_data/weights.pt"}
    for name in own:
        (folder / name).write_text("mine")
    observed(lambda: on([1.0]).cos(), options)
    observed(lambda: on([1.0]).cos(), {})
    assert {str(path.relative_to(folder)) for path in folder.glob("?pu/**/*.*")} == own
    (folder / "calls.csv").write_text("mine")
    with pytest.raises(InputError, match=r"calls\.csv"), compare_dispatch(folder):
        pytest.fail("the block ran")
    assert (folder / "calls.csv").read_text() == "mine"


def test_workers_give_the_same_rows():
    tables = [
        rows(observed(training_step(transformer, DEVICE), {"workers": n}, mm=lambda y, *_: y + 0.1)) for n in (0, 2)
    ]
    alone, shared = ([(row["name"], row["verdict"], row["stack"]) for row in table] for table in tables)
    assert alone == shared and {row["operator"] for row in tables[1] if row["verdict"] == "failed"} == {"mm"}


@pytest.mark.parametrize(
    "options",
    [
        *({"skip": ["matmull"]}, {"dump": "mm"}, {"dump": ["no.such"]}, {"msprobe": True}, {"workers": -1}),
        *({"precision": "low"}, {"device": "abacus"}, {"folder": "."}, {"folder": "cpu/notes"}),
    ],
)
def test_bad_options_are_refused_and_nothing_is_lost(options, tmp_path):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/notes").write_text("mine")
    with pytest.raises(InputError), compare_dispatch(**options):
        pytest.fail("the block ran")
    assert [path.name for path in tmp_path.rglob("*")] == ["cpu", "notes"]
