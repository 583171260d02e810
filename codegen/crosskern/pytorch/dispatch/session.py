"""Defines `compare_dispatch`, and the dispatch mode through which it sees each operator."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from crosskern.compare import Tolerance
from crosskern.errors import InputError
from crosskern.pytorch.dispatch import attention, capture, operators
from crosskern.pytorch.dispatch.dumps import Dumps
from crosskern.pytorch.dispatch.files import Files
from crosskern.pytorch.dispatch.judging import Task
from crosskern.pytorch.dispatch.records import Call, Finding, NotComparable, Place
from crosskern.pytorch.dispatch.reference import brief
from crosskern.pytorch.dispatch.stacks import Stacks
from crosskern.pytorch.dispatch.summary import Summary, count
from crosskern.pytorch.dispatch.tensors import leaves
from crosskern.pytorch.dispatch.workers import Workers
from crosskern.runtimes.torch_fallbacks import run_watched, watching_copies


@contextmanager
def compare_dispatch(
    folder: str | PathLike[str] = "crosskern-dispatch",
    *,
    device: Any = None,
    precision: Literal["normal", "high"] = "normal",
    skip: Iterable[object] = (),
    dump: Literal["off", "all", "failures"] | Iterable[object] = "off",
    msprobe: bool = False,
    workers: int = 0,
) -> Iterator[Summary]:
    """Repeats on the CPU each ATen operator that the block runs on `device` (default: any but the CPU), and compares.

    The model goes on with the device's results. Each call is reported in `folder`, and the summary is printed at the
    end; a failure raises nothing, so assert `summary.passed`. That is also false if a call could not be compared, or
    fell back to the CPU. `skip` lists operators, and so may `dump`. With `msprobe`, dumps are also written as
    `msprobe compare` reads them. `workers` processes do the CPU's part.
    """
    if precision not in ("normal", "high"):
        raise InputError(f"`precision` is {precision!r}; choose 'normal' or 'high'")
    if not isinstance(workers, int) or workers < 0:
        raise InputError(f"`workers` is {workers!r}; give a number of processes, or 0 for none")
    if isinstance(dump, str) and dump not in ("off", "all", "failures"):
        raise InputError(f"`dump` is {dump!r}; choose 'off', 'all', 'failures' or a list of operators")
    which = dump if dump in ("all", "failures") else operators.chosen("dump", () if dump == "off" else dump)
    if msprobe and not which:
        raise InputError("`msprobe` is set, but nothing is dumped; also give `dump`, such as 'all' or 'failures'")
    skipped, is_watched, summary = operators.chosen("skip", skip), _watching(device), Summary(_own_folder(folder))
    tolerance = Tolerance(method="single-benchmark", precision=precision)
    dumps = Dumps(summary.folder, which, msprobe)
    with closing(Files(summary, msprobe)) as files:
        try:
            with (
                watching_copies,
                closing(Workers(workers, files.add)) as pool,
                _Mode(summary, pool, is_watched, skipped, lambda place, call: Task(place, call, tolerance, dumps)),
            ):
                yield summary
            summary.unfinished = ""
        except BaseException as error:
            summary.unfinished = f"it was ended by {brief(error)}"
            raise
        finally:
            print(summary, file=sys.stderr)


def _own_folder(folder: str | PathLike[str]) -> Path:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return Path(folder, f"rank{torch.distributed.get_rank()}" if is_distributed else "").expanduser().absolute()


def _watching(device: Any) -> Callable[[Any], bool]:
    if device is None:
        return lambda other: other.type not in ("cpu", "meta")
    try:
        wanted = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"PyTorch knows no device {device!r}; import its package first, such as torch_npu") from None
    return lambda other: other.type == wanted.type and (None in (wanted.index, other.index) or other == wanted)


def _attempt(read: Callable[[], Call]) -> Call | Exception:
    try:
        return read()
    except Exception as error:
        return error


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    """Captures each call on the device. Autograd carries it to its own threads, so calls may be concurrent."""

    supports_higher_order_operators = True

    def __init__(
        self,
        summary: Summary,
        workers: Workers,
        is_watched: Callable[[Any], bool],
        skipped: frozenset[str],
        task: Callable[[Place, Call], Task],
    ) -> None:
        super().__init__()
        self._summary, self._workers, self._task = summary, workers, task
        self._is_watched, self._skipped = is_watched, skipped
        self._stacks, self._lock, self._numbers = Stacks(), threading.Lock(), Counter[str]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._stacks.note()
        given = (x for _, x in leaves([args, kwargs]) if isinstance(x, torch.Tensor | torch.device))
        device = next(filter(self._is_watched, (getattr(x, "device", x) for x in given)), None)
        if device is None:
            return op(*args, **kwargs)
        name = operators.name_of(op)
        # Any other, such as a collective or a user's own, may do harm if it runs twice.
        is_known = op.namespace == "aten" or attention.has_formula(op)
        arguments = operators.by_name(op, args, kwargs) if is_known else {}
        if name in self._skipped:
            self._skip(name)
            return op(*args, **kwargs)
        seen: Call | Exception | None = None
        if not is_known:
            seen = NotComparable("it is not an ATen operator")
        elif not operators.is_skipped(op, arguments):
            seen = _attempt(lambda: capture.before(op, arguments, device))
        try:
            result, fallback = run_watched(name, [args, kwargs], lambda: op(*args, **kwargs))
        except Exception as error:
            self._report(op, device, replace(seen, raised=brief(error)) if isinstance(seen, Call) else seen)
            raise
        if fallback:
            seen = NotComparable(f"it ran on the CPU: {fallback}")
        elif isinstance(call := seen, Call):
            seen = _attempt(lambda: capture.after(call, op, arguments, result))
        self._report(op, device, seen)
        return result

    def _skip(self, name: str) -> None:
        with self._lock:
            count(self._summary, name, "skipped")

    def _report(self, op: Any, device: Any, seen: Call | Exception | None) -> None:
        """Queues a call for comparison, or reports why it cannot be compared. With None, it is counted as skipped."""
        name = operators.name_of(op)
        if seen is None:
            self._skip(name)
            return
        stack = self._stacks.here()
        with self._lock:
            self._numbers[name] += 1
            place = Place(self._numbers.total(), name, self._numbers[name], str(op), str(device), stack)
            if isinstance(seen, Call):
                task = self._task(place, seen)
                self._workers.add(task if op.namespace == "aten" else task.run())  # a worker knows only ATen's schemas
            elif isinstance(seen, NotComparable):
                self._workers.add(Finding(place, "not compared", str(seen)))
            else:
                self._workers.add(Finding(place, "error", f"reading its tensors raised {brief(seen)}"))
