"""The path through torch_npu's profiler, against a stand-in. It has no device: a step "works" by setting a flag."""

import json
import multiprocessing
from types import SimpleNamespace

import pytest

from crosskern import EnvironmentFailure, InputError
from crosskern.pytorch import profile, schedule
from crosskern.pytorch.profiling import session
from tests.support import ascend

pytest.importorskip("torch")


@pytest.fixture
def npu(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(session, "_find_device", lambda name: SimpleNamespace(type=name, index=None))
    state, method = ascend.install(monkeypatch), multiprocessing.get_start_method(allow_none=True)
    before = dict(vars(state.Event))
    multiprocessing.set_start_method("spawn", force=True)
    yield state
    after = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    assert (dict(vars(state.Event)), after) == (before, "spawn"), "a patch was left behind"


def loop(npu, profiler, steps):
    with profiler:
        for _ in range(steps):
            npu.worked = True
            profiler.step()
    return profiler.traces


@pytest.mark.parametrize("export_type", ["text", "db", ("text", "db")])
def test_schedule_settings_metadata_and_rank(npu, tmp_path, monkeypatch, export_type):
    monkeypatch.setenv("RANK", "3")
    settings = {"export_type": export_type, "profiler_level": "Level1", "l2_cache": True, "record_shapes": True}
    names, metadata = iter("ab"), {"long": "x" * 5000}
    options = {"schedule": schedule(0, 3, 1), "metadata": metadata, "custom_trace_id_callback": lambda: next(names)}
    traces = loop(npu, profile("npu", tmp_path, **options, **settings), 8)
    (native,) = npu.made
    assert native.record_shapes and set(native.activities) == set(ascend.ProfilerActivity)
    assert (native.experimental_config._profiler_level, native.experimental_config._l2_cache) == ("Level1", True)
    assert [trace.rows[0]["median_us"] for trace in traces] == [25, 65]  # of steps 1 to 3, and 5 to 7
    for trace, name in zip(traces, "ab", strict=True):
        assert (trace.trace_id, trace.rank, trace.metadata) == (name, 3, metadata)
        assert "ENV_VARIABLES" in json.loads((trace.folder / "profiler_metadata.json").read_text())
        assert ascend.MATMUL in (trace.folder / "profile_3.html").read_text()
        assert {path.suffix for path in trace.folder.glob("ASCEND*/*")} & {".db", ".csv"} == {
            suffix for kind, suffix in (("text", ".csv"), ("db", ".db")) if kind in export_type
        }


@pytest.mark.parametrize("wanted", [True, False])
def test_event_records(npu, tmp_path, wanted):
    with profile("npu", tmp_path, schedule=schedule(0, 1), event_records=wanted) as profiler:
        for _ in range(2):
            assert (npu.Event().record() == "recorded") == wanted
            npu.worked = True
            profiler.step()
    assert len(profiler.traces) == len([*tmp_path.iterdir()]) == 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"export_type": "csv"}, r"export_type='csv'.*would use \['text'\]"),
        ({"export_type": "db"}, "needs a CANN"),
        ({"aic_metrics": "ACL_AICORE_L2_CACHE"}, "would use 'ACL_AICORE_NONE'"),
        ({"l2_cache": "yes"}, "l2_cache"),
        ({"level": 1}, "no setting 'level'.*profiler_level"),
        ({"event_records": 1}, "True or False"),
    ],
)
def test_an_unsupported_setting_is_refused_before_the_run(npu, tmp_path, settings, words):
    npu.has_db = False
    with pytest.raises(InputError, match=words):
        profile("npu", tmp_path, **settings)
    assert not npu.made


def test_refused_under_msprof(npu, tmp_path, monkeypatch):
    monkeypatch.setenv("PROFILING_MODE", "dynamic")
    with pytest.raises(EnvironmentFailure, match="PROFILING_MODE is set"):
        profile("npu", tmp_path)


@pytest.mark.parametrize(("stage", "words"), [("start", "wrote no trace"), ("stop", "failed"), ("export", "msprof")])
def test_a_fault_that_torch_npu_swallows_is_raised(npu, tmp_path, stage, words):
    npu.fails = stage
    with pytest.raises(EnvironmentFailure, match=words):
        loop(npu, profile("npu", tmp_path), 2)


def test_the_users_exceptions_get_through(npu, tmp_path):
    with pytest.raises(ZeroDivisionError):
        loop(npu, profile("npu", tmp_path, schedule=schedule(0, 1), on_trace_ready=lambda _: 1 / 0), 2)
    with pytest.raises(KeyError), pytest.warns(UserWarning, match="also failed"), profile("npu", tmp_path):
        npu.fails = "stop"
        raise KeyError
