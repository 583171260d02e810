"""A stand-in for torch_npu's profiler, and folders like its own. Neither is Ascend hardware, or measures anything.

The signatures, the files and the habits follow torch_npu 2.13: faults are printed and swallowed, settings are reset,
and `Event` and multiprocessing are patched.
"""

import csv
import enum
import json
import multiprocessing
import os
import sqlite3
import sys
from contextlib import closing
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

EPOCH = 1_790_000_000_000_000  # microseconds
HEADER = ["Step Id", "Device_id", "Name", "Type", "Accelerator Core", "Start Time(us)", "Duration(us)", "Wait Time(us)"]
HEADER += ["Input Shapes", "Output Shapes", "Output Data Types"]
MATMUL = "aclnnMatmul_MatMulCommon_MatMulV2"


def kernels(steps):
    """In step n, which starts at 1000 n us: two products of 10 n us and 5 us, and a ReLU of 2.5 us."""
    for n in steps:
        yield n, MATMUL, "MatMulV2", "AI_CORE", 1000 * n + 100, 10 * n, "4,8;8,16", "4,16"
        yield n, MATMUL, "MatMulV2", "AI_CORE", 1000 * n + 300, 5, "4,8;8,16", "4,16"
        yield n, "aclnnRelu_Relu", "Relu", "AI_VECTOR_CORE", 1000 * n + 400, 2.5, "4,16", "4,16"


def write_text(output, steps):
    rows = [
        [n, 0, name, kind, core, f"{EPOCH + start}.125\t", length, 0, f'"{inputs}"', f'"{outputs}"', "FLOAT16"]
        for n, name, kind, core, start, length, inputs, outputs in kernels(steps)
    ]
    if rows:
        with (output / "kernel_details.csv").open("w", newline="") as file:
            csv.writer(file).writerows([HEADER, *rows])
    spans = [(f"ProfilerStep#{n}", 1000 * n, 0, 900.0) for n in steps]
    # A float cannot tell that the second operator is inside the first.
    spans += [x for n in steps for x in [("aten::linear", 1000 * n, 100, 7.0), ("aten::addmm", 1000 * n, 110, 6.98)]]
    events = [{"ph": "M", "name": "process_name", "pid": 7, "tid": 0, "args": {"name": "Python"}}]
    events += [
        {"ph": "X", "name": name, "pid": 7, "tid": 7, "ts": f"{EPOCH + us}.{ns:03}", "dur": dur, "cat": "cpu_op"}
        for name, us, ns, dur in spans
    ]
    (output / "trace_view.json").write_text(json.dumps(events))


def write_database(path, steps):
    strings = {}
    tables = {
        "STEP_TIME(id, startNs, endNs)": [
            (n, (EPOCH + 1000 * n) * 1000, (EPOCH + 1000 * n + 900) * 1000) for n in steps
        ]
    }
    tasks = tables["TASK(globalTaskId, connectionId, deviceId, startNs, endNs)"] = []
    launches = tables["CANN_API(connectionId, startNs)"] = []
    infos = tables["COMPUTE_TASK_INFO(globalTaskId, name, opType, taskType, inputShapes, outputShapes)"] = []
    for task, (_, name, kind, core, start, length, inputs, outputs) in enumerate(kernels(steps)):
        launch = (EPOCH + start) * 1000
        late = launch + 5_000_000  # the device is five steps behind
        tasks.append((task, task + 50, 0, late, late + int(length * 1000)))
        launches.append((task + 50, launch))
        texts = name, kind, core, f'"{inputs}"', f'"{outputs}"'
        infos.append((task, *(strings.setdefault(text, len(strings)) for text in texts)))
    tables["STRING_IDS(value, id)"] = list(strings.items())
    with closing(sqlite3.connect(path)) as database, database:
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table}")
            marks = ",".join("?" * (table.count(",") + 1))
            database.executemany(f"INSERT INTO {table.partition('(')[0]} VALUES ({marks})", rows)


def write_raw(folder, rank=None):
    (folder / "FRAMEWORK").mkdir(parents=True)
    info = {"config": {"common_config": {"schedule": {"wait": 0, "active": 3, "warmup": 1}}}}
    (folder / f"profiler_info{_ending(rank)}.json").write_text(json.dumps(info))
    (folder / "profiler_metadata.json").write_text(
        json.dumps({"ENV_VARIABLES": {"HCCL_ALGO": ""}, "trace_id": "A" * 32})
    )


def export(folder, steps, rank=None, export_type=("text",)):
    (output := folder / "ASCEND_PROFILER_OUTPUT").mkdir()
    if "text" in export_type:
        write_text(output, steps)
    if "db" in export_type:
        write_database(output / f"ascend_pytorch_profiler{_ending(rank)}.db", steps)
    return output


def ascend_folder(folder, steps=(1, 2, 3), rank=None, export_type=("text",)):
    """Gives the folder of exported files within it."""
    write_raw(folder, rank)
    return export(folder, steps, rank, export_type)


def _ending(rank):
    return "" if rank is None else f"_{rank}"


ProfilerAction = enum.Enum("ProfilerAction", "NONE WARMUP RECORD RECORD_AND_SAVE")
ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
_RECORDING = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE


class Schedule:
    def __init__(self, wait, active, warmup=0, repeat=0, skip_first=0, skip_first_wait=0):
        idle, warm = [ProfilerAction.NONE], [ProfilerAction.WARMUP]
        cycle = idle * wait + warm * warmup + [_RECORDING[0]] * (active - 1) + [_RECORDING[1]]
        self._actions = dict(enumerate(idle * skip_first + cycle * (repeat or 100)))

    def __call__(self, step):
        return self._actions.get(step, ProfilerAction.NONE)


class ExperimentalConfig:
    def __init__(self, profiler_level="Level0", aic_metrics=None, l2_cache=False, export_type="text"):
        self._profiler_level = profiler_level if profiler_level in ("Level0", "Level1", "Level2") else "Level0"
        self._aic_metrics = "ACL_AICORE_NONE" if self._profiler_level == "Level0" else aic_metrics
        self._l2_cache = l2_cache is True
        types = export_type if isinstance(export_type, list) else [export_type]
        self.export_type = self._export_type = sorted(types) if {*types} <= {"text", "db"} else ["text"]


def install(monkeypatch):
    """As all of torch_npu. Gives the stand-in's state."""
    state, modules = stand_in()
    for ending, contents in modules.items():
        module = ModuleType(name := f"torch_npu{ending}")
        vars(module).update(contents, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    return state


def stand_in():
    """Its state, and the contents of its modules. Set `fails` to the stage that should: start, stop or export."""
    state = SimpleNamespace(fails="", has_db=True, made=[], traces=0, worked=False)

    class Base:
        def query(self): ...

    class Event(Base):
        def record(self): ...

    def swallowing(method):
        def call(self):
            try:
                method(self)
            except Exception as error:
                print(f"[ERROR] Call {method.__name__} failed. Exception: {error}")

        return call

    def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
        state.stem = f"{dir_name}/{worker_name}_{os.getpid()}"

        def handler(profiler):
            multiprocessing.set_start_method("fork", force=True)
            if state.fails != "export":
                types = profiler.experimental_config.export_type
                export(Path(profiler.prof_if.prof_path), profiler.steps, os.environ.get("RANK"), types)

        return handler

    class Profile:
        def __init__(
            self, *, activities=None, schedule=None, on_trace_ready=None, record_shapes=False, profile_memory=False,
            with_stack=False, with_flops=False, with_modules=False, experimental_config=None,
        ):  # fmt: skip
            vars(self).update(locals())
            self.prof_if = SimpleNamespace(prof_path="", stop_gc_detect=lambda: None)
            self.step_num, self.current_action, self.steps = 0, schedule(0), None
            state.made.append(self)

        def _begin(self):
            if self.current_action in _RECORDING and self.steps is None:
                self.steps, state.traces = [], state.traces + 1
                self.originals = Event.record, Event.query
                Event.record, Event.query = (lambda _: "recorded"), (lambda _: "recorded")
                if state.fails == "start":
                    raise RuntimeError("no profiling channel")
                self.prof_if.prof_path = f"{state.stem}_{20260101000000000 + state.traces}_ascend_pt"

        def _end(self, actions):
            if self.steps is not None and state.worked:
                self.steps.append(self.step_num)
            state.worked = False
            if self.current_action in actions:
                if state.fails == "stop":
                    raise RuntimeError("the device has failed")
                Event.record, Event.query = self.originals
                if self.prof_if.prof_path:
                    write_raw(Path(self.prof_if.prof_path), os.environ.get("RANK"))
                self.on_trace_ready(self)
                self.steps = None

        start = swallowing(_begin)

        @swallowing
        def step(self):
            self._end(_RECORDING[1:])
            self.step_num += 1
            self.current_action = self.schedule(self.step_num)
            self._begin()

        @swallowing
        def stop(self):
            self._end(_RECORDING)

    packages = SimpleNamespace(is_support_export_db=lambda: state.has_db)
    modules = {
        "": {},
        ".npu": {"Event": Event},
        ".profiler": {
            "profile": Profile,
            "schedule": Schedule,
            "_ExperimentalConfig": ExperimentalConfig,
            "ProfilerAction": ProfilerAction,
            "ProfilerActivity": ProfilerActivity,
            "supported_activities": lambda: set(ProfilerActivity),
            "tensorboard_trace_handler": tensorboard_trace_handler,
        },
        ".profiler.analysis.prof_common_func._cann_package_manager": {"CannPackageManager": packages},
    }
    state.Event = Event
    return state, modules
