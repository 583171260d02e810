"""PyTorch's own profiler, for real."""

import csv
import json
import os
import re
import sys
import warnings

import pytest

from crosskern import EnvironmentFailure, InputError
from crosskern.pytorch import analyse, profile, schedule
from tests.support.models import run

torch = pytest.importorskip("torch")
from tests.support.profiling import check_a_training_loop  # noqa: E402

ODD = '<b>"a\\b"\n=1 é'


@pytest.fixture(autouse=True)
def _no_rank(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)


def loop(profiler, steps):
    """Step n multiplies matrices of n + 1 rows."""
    with profiler:
        for n in range(steps):
            torch.ones(n + 1, 3) @ torch.ones(3, 2)
            profiler.step()
    return profiler.traces


def steps_in(trace):
    return [int(row["input_shapes"].partition("x")[0]) - 1 for row in trace.rows if row["kernel"] == "aten::mm"]


def test_a_training_loop(tmp_path):
    check_a_training_loop("cpu", tmp_path)


def test_times_are_those_that_pytorch_reports(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.Flatten(), torch.nn.Linear(12, 2))
    with profile("cpu", tmp_path) as profiler, torch.profiler.record_function("block"):
        model(torch.ones(1, 2, 4, 4)).sum().backward()
    expected = {x.key: x for x in profiler._native.key_averages()}
    for name in ("aten::addmm", "aten::linear", "aten::convolution_backward", "block"):
        (row,) = (row for row in profiler.traces[0].rows if row["kernel"] == name)
        assert row["median_us"] == pytest.approx(expected[name].self_cpu_time_total, abs=0.05)
        assert (row["layers"], row["calls"]) == ("block", expected[name].count)


def test_layers_are_modules_when_there_are_stacks(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    with profile(torch.device("cpu"), tmp_path, with_stack=True) as profiler:
        model(torch.ones(1, 2))
    assert [row["layers"] for row in profiler.traces[0].rows if row["ops"] == "aten::addmm"] == ["Linear_0", "Linear_1"]


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
@pytest.mark.parametrize(
    ("plan", "steps", "recorded"),
    [
        (None, 3, [[0, 1, 2]]),
        (schedule(1, 2), 7, [[1, 2], [4, 5]]),  # `active` is second
        (schedule(0, 2), 4, [[0, 1], [2, 3]]),  # the cycle that the last step begins is no trace
        (schedule(0, 1, warmup=1, repeat=2, skip_first=2), 9, [[3], [5]]),
        (schedule(0, 3, 1), 6, [[1, 2, 3], [5]]),
    ],
)
def test_schedules(tmp_path, plan, steps, recorded):
    traces = loop(profile("cpu", tmp_path, schedule=plan, record_shapes=True), steps)
    assert [*map(steps_in, traces)] == recorded
    assert sorted(tmp_path.iterdir()) == [trace.folder for trace in traces]


def test_recording_nothing_is_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="nothing was recorded"):
        assert not loop(profile("cpu", tmp_path, schedule=schedule(5, 1, 1)), 2)
    with pytest.warns(UserWarning, match="no operator"), profile("cpu", tmp_path):
        pass


def test_reports_keep_text_and_invent_no_figures(tmp_path, capsys):
    profiler = profile("torch:cpu", tmp_path / "a b", metadata={ODD: ODD}, custom_trace_id_callback=lambda: "../" + ODD)
    (trace,) = loop(profiler, 2)
    facts = json.loads((trace.folder / "profile.json").read_text())["otherData"]
    assert (facts["trace_id"], facts["metadata"], facts["repeats"]) == ("../" + ODD, {ODD: ODD}, 2)
    assert json.loads((trace.folder / "trace_view.json").read_text())["trace_id"] == trace.trace_id
    assert not [key for key in facts if key.endswith("_bytes")]
    with (trace.folder / "profile.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["median_us"]) for row in rows] == [row["median_us"] for row in trace.rows]
    assert {row[key] for row in rows for key in ("multiply_accumulates", "read_bytes", "gb_per_second")} == {""}
    trace.show()
    page = (trace.folder / "profile.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page
    for text in (capsys.readouterr().out, page):
        assert "aten::mm" in text and not re.search("MAC|Bytes|None", text)


@pytest.mark.parametrize("callback", ["text", lambda: 1 / 0, lambda: 7, lambda: "x" * 1025])
def test_a_bad_trace_id_gets_the_default(tmp_path, callback):
    with pytest.warns(UserWarning, match="random id"):
        (trace,) = loop(profile("cpu", tmp_path, custom_trace_id_callback=callback), 1)
    assert re.fullmatch("[0-9a-f]{32}", trace.trace_id)


def test_each_trace_asks_for_its_id_once_and_has_the_metadata_so_far(tmp_path):
    names = iter(["first", "x" * 1024])
    profiler = profile(
        "cpu",
        tmp_path,
        schedule=schedule(0, 1, 1),
        metadata={"a": "b"},
        custom_trace_id_callback=lambda: next(names),
        on_trace_ready=lambda trace: profiler.add_metadata("before", trace.trace_id),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = [(trace.trace_id, trace.metadata) for trace in loop(profiler, 4)]
    assert found == [("first", {"a": "b"}), ("x" * 1024, {"a": "b", "before": "first"})]


def test_after_an_exception_the_trace_is_kept_and_the_profiler_is_free(tmp_path):
    with pytest.raises(KeyError), profile("cpu", tmp_path) as profiler:
        torch.ones(1)
        raise KeyError
    assert profiler.traces[0].rows
    with pytest.raises(ZeroDivisionError):
        loop(profile("cpu", tmp_path, schedule=schedule(0, 1, 1), on_trace_ready=lambda _: 1 / 0), 5)
    assert not torch.autograd._profiler_enabled() and loop(profile("cpu", tmp_path), 1)


def test_misuse(tmp_path):
    first, second = profile("cpu", tmp_path), profile("cpu", tmp_path)
    with pytest.raises(InputError, match="not running"):
        first.step()
    for outer in (first, torch.profiler.profile()):
        with outer, pytest.raises(InputError, match="another profiler"):
            torch.ones(1)
            second.start()
    with pytest.raises(InputError, match="started before"):
        first.start()
    with pytest.raises(EnvironmentFailure, match="no device cuda:99"):
        profile("cuda:99", tmp_path)
    for arguments in [(0, 0), (-1, 1), (0, 1.5), (0, True), (0, "2")]:
        with pytest.raises(InputError, match="whole number"):
            schedule(*arguments)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "tpu"}, "no profiler for"),
        ({"device": "cuda:x"}, "is no device"),
        ({"folder": f"{__file__}/below"}, "cannot write"),
        ({"export_type": "db"}, "no setting 'export_type'"),
        ({"record_shapes": "yes"}, "True or False"),
        ({"metadata": {"trace_id": "mine"}}, "cannot be a key"),
        ({"schedule": lambda step: 0}, "crosskern.pytorch.schedule"),
        ({"on_trace_ready": "folder"}, "give a function"),
    ],
)
def test_refused_before_the_run(tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        profile(**{"device": "cpu", "folder": tmp_path / "new"} | options)
    assert not any(tmp_path.iterdir())


TWO_RANKS = """
import os, sys, torch, torch.distributed as dist, torch._inductor.config
from crosskern.pytorch import profile
child = os.fork()
dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=int(not child), world_size=2)
with profile("cpu", "out"):
    dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()
assert "torch_npu" not in sys.modules
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_two_ranks_share_a_folder_and_leave_torch_npu_alone(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise SystemExit('it was imported')")
    run(sys.executable, "-c", TWO_RANKS, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    traces = analyse(tmp_path / "out")
    assert [trace.rank for trace in traces] == [0, 1]
    for rank, trace in enumerate(traces):
        names = {f"profiler_info_{rank}.json", *(f"profile_{rank}.{kind}" for kind in ("csv", "json", "html"))}
        assert names < {path.name for path in trace.folder.iterdir()}
        assert "gloo:all_reduce" in [row["kernel"] for row in trace.rows]
