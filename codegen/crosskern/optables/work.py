"""Runs a batch of rows on one target, inside a worker process.

The worker announces each step before it starts it, so the parent knows which row caused a crash or a hang.
"""

import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import filelock

from crosskern.boards.choice import BoardChoice, open_place
from crosskern.build.cache import cache_folder
from crosskern.compare.overrides import Overrides
from crosskern.errors import EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Graph
from crosskern.network.batch_build import Attempt, attempts
from crosskern.optables import store
from crosskern.optables.data import Data
from crosskern.optables.hooks import hooks_for, provided_folders
from crosskern.optables.judging import Outputs, judge
from crosskern.optables.outcomes import NO_FALLBACK, PREPARED, RowResult, Step, Unsupported, fault, result
from crosskern.optables.reference import make_inputs, with_expected
from crosskern.optables.rows import Row
from crosskern.options import DEFAULTS, Options
from crosskern.options.running import DEFAULT_TIMEOUT
from crosskern.plugins import Plugin, load
from crosskern.runners.channel import Place, RunTimeout
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.targets import Target
from crosskern.verification.results import strictly
from crosskern.verification.trial import toolchain

PREPARE = "prepare"  # in place of a target's name
_SHARED_TIMEOUT = 20.0  # for the rows of one build together; running out of it only parts them
_npu_users: set[bool] = set()  # whether this process has used an NPU for aclnn, or for torch_npu


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    flags: Overrides = field(default_factory=Overrides)
    switches: Options = DEFAULTS
    strict: bool = False
    plugin: Plugin | None = None
    board: BoardChoice | None = None
    prepare: Path | None = None
    format: str = "bin"
    replay: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Batch:
    rows: tuple[Row, ...]
    target: Target | RuntimeTarget | None  # None prepares
    device: str = ""  # the one that a PyTorch or aclnn target has been given, as in `npu:1`

    @property
    def name(self) -> str:
        return self.target.name if self.target else PREPARE

    @property
    def is_aclnn(self) -> bool:
        return isinstance(self.target, RuntimeTarget) and self.target.is_aclnn


@dataclass(frozen=True)
class Progress:
    """A worker's announcement of the step that it is about to start."""

    step: Step
    row: str | None = None  # None if the step is for the batch
    devices: int = 0  # how many of its kind there are, once that is known
    needs_restart: bool = False  # the process is fit for no more work, and must be replaced


Messages: TypeAlias = Iterator[Progress | RowResult]


@dataclass(frozen=True)
class _Traced:
    row: Row
    data: Data
    graph: Graph
    inputs: Sequence[Array]
    present: Sequence[bool]  # for each of the row's outputs
    strided: Sequence[int] = ()  # the tensors whose storages follow those


def work(batch: Batch, settings: Settings) -> Messages:
    """Yields announcements and verdicts. It leaves rows undone only after announcing that it must be replaced."""
    if batch.device.startswith("npu"):
        _npu_users.add(batch.is_aclnn)
    # torch_npu keeps its own record of the current device, so it shares no process with direct calls.
    yield Progress("start", needs_restart=len(_npu_users) > 1)
    try:
        device, count = _start(batch, settings)
        lock = _lock(device)
    except Exception as error:
        yield from (fault(row, batch.name, "start", error) for row in batch.rows)
        return
    worker = _BatchRunner(batch, settings)
    if isinstance(batch.target, Target):
        yield from worker.generated(batch.target)
        return
    yield Progress("wait", devices=count)
    run = worker.through_cann if batch.is_aclnn else worker.on_device
    with lock:
        for row in batch.rows:
            yield from run(row, device) if device else worker.prepare(row)
            if not worker.is_usable:
                yield Progress("wait", needs_restart=True)
                return


def release_devices() -> None:
    from crosskern.runtimes.acl.library import unload_cann

    unload_cann()


def _start(batch: Batch, settings: Settings) -> tuple[Any, int]:
    """Does the slow imports, outside any row's timeout. Returns the device, and the number of devices of its kind."""
    device, count = None, 0
    if batch.device.startswith("npu"):
        os.environ.setdefault(NO_FALLBACK, "1")  # before a plug-in can import torch_npu
    if isinstance(batch.target, RuntimeTarget) and batch.target.missing_package:
        raise EnvironmentFailure(batch.target.missing_package)
    uses_torch = bool(batch.device) or any(row.kind != "onnx" or row.golden_api for row in batch.rows)
    if uses_torch and not (batch.is_aclnn and settings.replay and not settings.plugin) and find_spec("torch"):
        from crosskern.optables import calling  # noqa: F401
        from crosskern.optables.tensors import torch
        from crosskern.runtimes.torch import open_device, use_full_precision

        torch.set_num_threads(1)
    if settings.plugin:
        load(settings.plugin)
    if batch.is_aclnn:
        from crosskern.runtimes.acl import library

        device = library.open_device(batch.device)
        return device, device.cann.count_devices()
    if batch.device:
        device = open_device(batch.device)
        backend = torch.get_device_module(device)
        if (count := backend.device_count()) > 1:
            backend.set_device(device)
        use_full_precision(device)
    if any(row.kind == "onnx" for row in batch.rows):
        from crosskern.optables import nodes  # noqa: F401

        if not settings.replay:
            import onnx.reference.ops  # noqa: F401
    return device, count


def _lock(device: Any) -> AbstractContextManager[object]:
    """Returns the device's file lock, which other runs and pytest's other workers also wait for."""
    if not device or device.type == "cpu":
        return nullcontext()
    (folder := cache_folder() / "devices").mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(folder / f"{device.type}-{device.index or 0}.lock")


class _BatchRunner:
    def __init__(self, batch: Batch, settings: Settings) -> None:
        self.is_usable = True
        self._batch, self._settings = batch, settings
        self._step: Step = "start"
        self._clock = time.monotonic()
        self._environment: dict[str, Any] = {}

    def _next(self, step: Step, row: Row | None = None) -> Progress:
        self._step = step
        return Progress(step, row.name if row else None)

    def _done(self, verdict: RowResult) -> RowResult:
        started, self._clock = self._clock, time.monotonic()
        if self._settings.strict and (strict := strictly(verdict.result)) is not verdict.result:
            verdict = replace(verdict, result=strict, status="FAIL")
        return verdict.where(seconds=self._clock - started, **self._environment)

    def _fault(self, row: Row, error: Exception, status: str = "") -> RowResult:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            error = EnvironmentFailure(f"{row.operator} needs the package torch; run: pip install 'crosskern[torch]'")
        return self._done(fault(row, self._batch.name, self._step, error, status))

    def _data(self, row: Row) -> Generator[Progress, None, Data]:
        settings = self._settings
        if not settings.prepare and (settings.plugin or settings.replay):
            yield self._next("data", row)
            if folders := [*provided_folders(settings.plugin, row), *settings.replay]:
                return store.load(folders, row)
        yield self._next("inputs", row)
        data = make_inputs(row, hooks := hooks_for(settings.plugin, row.operator), settings.seed)
        yield self._next("golden", row)
        return with_expected(row, hooks, data)

    def _judge(self, row: Row, data: Data, outputs: Outputs) -> Messages:
        yield self._next("compare", row)
        try:
            hooks = hooks_for(self._settings.plugin, row.operator)
            if row.kind == "aclnn" and not self._batch.is_aclnn:
                from crosskern.optables.calling import subject

                outputs = replace(outputs, warnings=[subject(row, hooks)[1]])
            yield self._done(judge(row, self._batch.name, data, outputs, hooks, self._settings.flags))
        except Exception as error:
            yield self._fault(row, error)

    def prepare(self, row: Row) -> Messages:
        settings = self._settings
        assert settings.prepare
        try:
            data = yield from self._data(row)
            yield self._next("data", row)
            store.save(settings.prepare, row, data, settings.seed, settings.format)
        except Exception as error:
            yield self._fault(row, error)
            return
        message = f"prepared with {data.reference}; nothing was run or compared"
        found = result(row, PREPARE, "import", 0, message=message, warnings=(*row.warnings, *data.warnings))
        yield self._done(RowResult(found, PREPARED, PREPARED, data.reference))

    def on_device(self, row: Row, device: Any) -> Messages:
        from crosskern.optables.calling import on_device
        from crosskern.optables.tensors import torch

        self._environment = {"toolchain": f"PyTorch {torch.__version__} on {device}"}
        try:
            data = yield from self._data(row)
            yield self._next("run", row)
            outputs = Outputs(*on_device(row, data, hooks_for(self._settings.plugin, row.operator), device))
        except Exception as error:
            # After some faults, such as a failed assertion in a kernel, a device refuses the process all work.
            self.is_usable = self._step != "run" or _device_responds(device)
            yield self._fault(row, error)
            return
        yield from self._judge(row, data, outputs)

    def through_cann(self, row: Row, device: Any) -> Messages:
        from crosskern.optables.direct import call_operator, find_operator
        from crosskern.optables.prototypes import bind_prototype
        from crosskern.runtimes.acl.call import DeviceFault

        self._environment = {}
        try:
            yield self._next("load", row)
            operator = find_operator(device.cann, row)
            self._environment = {"toolchain": f"{operator.path} on {device.chip}, npu:{device.index}"}
            self._step = "table"
            arguments = bind_prototype(operator.prototype, row)
            data = yield from self._data(row)
            yield self._next("run", row)
            outputs = call_operator(device.cann, operator, arguments, row, data)
        except Exception as error:
            self.is_usable = self._step != "run" or not isinstance(error, DeviceFault | EnvironmentFailure)
            yield self._fault(row, error)
            return
        yield from self._judge(row, data, outputs)

    def generated(self, target: Target) -> Messages:
        traced, board = [], self._settings.board
        self._environment = {"toolchain": toolchain(target), "board": board.name if board else ""}
        for row in self._batch.rows:
            try:
                data = yield from self._data(row)
                yield self._next("convert", row)
                traced.append(self._trace(row, data))
            except Exception as error:
                yield self._fault(row, error)
        if traced:
            yield from self._build_and_run(traced, target, open_place(board))

    def _trace(self, row: Row, data: Data) -> _Traced:
        if row.kind == "onnx":
            from crosskern.optables import nodes

            node = nodes.node_of(row)
            return _Traced(row, data, *nodes.graph_of(node, data.views(row)), [bool(name) for name in node.outputs])
        from crosskern.optables.calling import graph_of

        try:
            return _Traced(row, data, *graph_of(row, data, hooks_for(self._settings.plugin, row.operator)))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise Unsupported(f"{row.operator} cannot be traced on the CPU: {error}") from None

    def _build_and_run(self, group: Sequence[_Traced], target: Target, place: Place) -> Messages:
        yield self._next("build")
        members, timeout = [(x.graph, x.inputs) for x in group], self._settings.timeout
        for attempt in attempts(
            members, target, place, timeout, min(timeout, _SHARED_TIMEOUT), self._settings.switches
        ):
            if not attempt.was_split:
                yield from self._report_attempt([group[n] for n in attempt.members], attempt, place)
            if attempt.was_split or attempt.members.stop < len(group):
                yield self._next("build")

    def _report_attempt(self, group: Sequence[_Traced], attempt: Attempt, place: Place) -> Messages:
        self._step = attempt.stage
        if error := attempt.error:
            status = "UNSUPPORTED" if isinstance(error, InputError) else ""
            if attempt.stage == "run" and isinstance(error, GeneratedCodeError):
                status = "TIMEOUT" if isinstance(error, RunTimeout) else "CRASH"
            yield from (self._fault(x.row, error, status) for x in group)
            return
        self._environment |= {"board": place.board, "emulated": place.is_emulated}
        for x, arrays in zip(group, map(iter, attempt.outputs), strict=True):
            results = [next(arrays) if is_present else None for is_present in x.present]
            yield from self._judge(x.row, x.data, Outputs(results, {n: next(arrays) for n in x.strided}))


def _device_responds(device: Any) -> bool:
    from crosskern.optables.tensors import torch

    try:
        return bool(torch.ones(1).to(device).cpu().item() == 1)
    except Exception:
        return False
