"""Defines `profile`, which runs a profiler step by step and analyses each trace."""

import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.pytorch.profiling.analysis import PathLike, Trace
from crosskern.pytorch.profiling.ascend import AscendRecorder
from crosskern.pytorch.profiling.recorder import Recorder
from crosskern.pytorch.profiling.schedules import Schedule
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.timing.profile import LONGEST_ID
from crosskern.timing.traces.folders import RESERVED_KEYS, NothingRecorded, read_trace, with_rank

_RECORDERS = {"cpu": Recorder, "cuda": Recorder, "npu": AscendRecorder}
_REPORTS = {"csv": "profile.csv", "trace": "profile.json", "html": "profile.html"}


def profile(
    device: Any,
    folder: PathLike,
    *,
    schedule: Schedule | None = None,
    metadata: Mapping[str, object] | None = None,
    custom_trace_id_callback: Callable[[], str] | None = None,
    on_trace_ready: Callable[[Trace], object] | None = None,
    **settings: Any,
) -> "Profiler":
    """Profile a `with` block on a PyTorch device, with torch_npu's profiler for an npu and PyTorch's for the others.

    Call `step()` after each iteration. Each trace gets a folder in `folder`, with the profiler's files and the
    reports of `crosskern profile`. `settings` are the profiler's own; one that it does not support is refused here.
    """
    name = str(device).removeprefix("torch:")
    if not (kind := _RECORDERS.get(name.partition(":")[0])):
        raise InputError(f"there is no profiler for the device {name!r}; choose from {', '.join(_RECORDERS)}")
    if not isinstance(schedule, Schedule | None):
        raise InputError(f"the schedule cannot be {schedule!r}; make it with crosskern.pytorch.schedule")
    if not (on_trace_ready is None or callable(on_trace_ready)):
        raise InputError(f"on_trace_ready cannot be {on_trace_ready!r}; give a function that takes a trace")
    path = Path(folder).expanduser().absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot write traces into {path}; choose another folder")
    profiler = Profiler(kind(_find_device(name), path, schedule, settings), custom_trace_id_callback, on_trace_ready)
    for key, value in (metadata or {}).items():
        profiler.add_metadata(key, value)
    return profiler


def _find_device(name: str) -> Any:
    target = RuntimeTarget(f"torch:{name}")
    if not target.implied:
        raise InputError(f"{name!r} is no device; write it like cuda or cuda:1")
    target.load()  # it says which package is missing, and keeps PyTorch from importing torch_npu unasked
    from crosskern.runtimes.torch import open_device

    return open_device(name)


class Profiler:
    """A profiler that can be started once. `traces` holds the traces that have ended."""

    _running: ClassVar["Profiler | None"] = None

    def __init__(self, recorder: Recorder, name_trace: Any, on_trace_ready: Callable[[Trace], object] | None) -> None:
        self.traces: list[Trace] = []
        self._recorder, self._name_trace, self._on_trace_ready = recorder, name_trace, on_trace_ready
        self._metadata: dict[str, str] = {}
        self._native: Any = None
        self._faults: list[BaseException] = []
        self._endings = 0
        self._is_driving = self._is_stopping = False

    def add_metadata(self, key: str, value: object) -> None:
        """Stores a value as text, in the current trace and all later ones."""
        if not (isinstance(key, str) and key) or key in RESERVED_KEYS:
            raise InputError(f"{key!r} cannot be a key of metadata; use any text but {', '.join(RESERVED_KEYS)}")
        self._metadata[key] = str(value)

    def start(self) -> None:
        if self._native:
            raise InputError("this profiler has been started before; make another")
        if Profiler._running or self._recorder.is_taken():
            raise InputError("another profiler is running, and PyTorch has room for one; stop it first")
        Profiler._running = self
        try:
            self._native = self._recorder.open(self._trace_ended)
            self._drive(self._native.start)
        except BaseException:
            self._release()
            raise

    def step(self) -> None:
        """Ends an iteration."""
        if Profiler._running is not self:
            raise InputError("this profiler is not running; call step() inside its `with` block")
        self._drive(self._native.step, "RECORD_AND_SAVE")

    def stop(self) -> None:
        """A cycle that is still recording becomes a shorter trace. Stopping again does nothing."""
        if Profiler._running is not self:
            return
        if self._is_driving:
            raise InputError("on_trace_ready cannot stop the profiler; limit the schedule with `repeat`")
        self._is_stopping = True
        try:
            self._drive(self._native.stop, "RECORD", "RECORD_AND_SAVE")
        finally:
            self._release()
        if not self._endings:
            message = "nothing was recorded: the run ended before the schedule's first active step; call step() more"
            warnings.warn(message, stacklevel=2)

    def __enter__(self) -> "Profiler":
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.stop()
        except Exception as fault:
            if error is None:
                raise
            warnings.warn(f"the profiler also failed: {fault}", stacklevel=2)  # the user's error is the one to see

    def _release(self) -> None:
        Profiler._running = None
        self._recorder.restore(self._native)

    def _drive(self, call: Callable[[], None], *endings: str) -> None:
        """Calls the native profiler, and raises any error. `endings` are the states in which the call ends a trace."""
        due = self._endings + 1 if self._native.current_action.name in endings else self._endings
        self._is_driving = True
        try:
            with self._recorder.driving():
                call()
        finally:
            self._is_driving = False
        if self._faults:
            raise self._faults.pop()
        if self._endings < due:
            raise EnvironmentFailure("the profiler failed to end its trace; it has printed why")

    def _trace_ended(self, native: Any) -> None:
        """Saves and reports a trace. Errors are deferred: torch_npu would swallow them, and PyTorch lose its place."""
        self._endings += 1
        try:
            if trace := self._analyse(native):
                self.traces.append(trace)
                trace.write(**{kind: with_rank(trace.folder / name, trace.rank) for kind, name in _REPORTS.items()})
                for note in trace.notes:
                    warnings.warn(f"{trace.folder}: {note}", stacklevel=1)
                if self._on_trace_ready:
                    self._on_trace_ready(trace)
        except BaseException as error:
            self._faults.append(error)

    def _analyse(self, native: Any) -> Trace | None:
        try:
            folder = self._recorder.save(native, self._metadata | {"trace_id": _trace_id(self._name_trace)})
        except OSError as error:
            raise EnvironmentFailure(f"cannot save the trace: {error}") from None
        try:
            return Trace(read_trace(folder))
        except InputError as error:
            is_empty = isinstance(error, NothingRecorded)
            is_leftover = self.traces and self._is_stopping  # as when a loop's last step() began a cycle
            if is_empty and is_leftover:
                shutil.rmtree(folder, ignore_errors=True)
            elif is_empty or is_leftover:
                warnings.warn(str(error), stacklevel=1)
            else:
                raise EnvironmentFailure(f"the trace cannot be analysed: {error}") from None
            return None


def _trace_id(callback: Any) -> str:
    """Gets a trace's id. As in torch_npu, a callback that gives no short string causes a warning and a random id."""
    if callback is not None:
        try:
            if isinstance(name := callback(), str) and len(name) <= LONGEST_ID:
                return name
            fault = f"it did not return a string of at most {LONGEST_ID} characters"
        except Exception as error:
            fault = repr(error)
        warnings.warn(f"custom_trace_id_callback failed, so the trace gets a random id: {fault}", stacklevel=1)
    return uuid.uuid4().hex
