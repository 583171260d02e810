"""Reads the operators and kernels in a profiler's Chrome trace."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosskern.timing.traces.calls import Call, Rounds, Work, nanoseconds, shapes_text

_OPERATOR, _LABEL, _PYTHON = "cpu_op", "user_annotation", "python_function"
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_KERNELS = ("kernel", "gpu_memcpy", "gpu_memset")
_MODULE = "nn.Module: "
_BACKWARD = "autograd::engine::evaluate_function: "
_STEP = re.compile(r"ProfilerStep#(\d{1,18})")
_START = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")
_EVENT = re.compile(r'\{\s*"(?:ph|name)"')


@dataclass(eq=False, slots=True)
class _Span:
    category: str
    name: str
    thread: str
    start: int
    end: int
    shapes: str
    link: str  # shared by an operator and its kernels
    launch: int | None  # shared by a kernel and the call that launched it; they count up
    device: str
    layer: str = ""
    inner: int = 0  # the time of the operators that it called


class Timeline:
    def __init__(self, path: Path, notes: list[str]) -> None:
        """Reads a trace. A missing file counts as empty, and damaged events are skipped and reported in `notes`."""
        self._spans = defaultdict[str, list[_Span]](list)
        steps, lost = {}, 0
        for event in _events(path, notes) if path.exists() else ():
            if event.get("ph") != "X" or event.get("cat") not in (_OPERATOR, _LABEL, _PYTHON, *_LAUNCHES, *_KERNELS):
                continue
            if not (span := _span(event)):
                lost += 1
            elif step := _STEP.fullmatch(span.name):
                steps[int(step[1])] = span.start, span.end
            elif span.category != _PYTHON or span.name.startswith(_MODULE):
                self._spans[span.category].append(span)
        if lost:
            notes.append(f"{path.name} has {lost} event(s) without a valid time, which are left out.")
        self.rounds = Rounds(steps)
        self._host = _nested(self._of(_PYTHON, _LABEL, _OPERATOR))

    def _of(self, *categories: str) -> list[_Span]:
        return [span for category in categories for span in self._spans[category]]

    def operators(self) -> Iterator[Call]:
        """Yields the host's operators, each with its self time, which excludes the operators that it called."""
        for span in self._host:
            if span.category != _PYTHON:
                work = Work(span.layer, span.name, span.name, "cpu", span.shapes)
                yield Call(work, self.rounds.at(span.start), span.start, max(span.end - span.start - span.inner, 0))

    def kernels(self) -> Iterator[Call]:
        """Yields a GPU's kernels. Each belongs to the round that launched it, however late it ran."""
        callers = {span.link: span for span in self._host if span.link}
        launches = {span.launch: span for span in self._of(*_LAUNCHES) if span.launch is not None}
        first = min(launches, default=0)
        for span in self._of(*_KERNELS):
            if span.launch is not None and span.launch < first:  # launched during the warm-up
                continue
            launch = None if span.launch is None else launches.get(span.launch)
            caller = callers.get(span.link) or (callers.get(launch.link) if launch else None)
            layer, op, shapes = (caller.layer, caller.name, caller.shapes) if caller else ("", "", "")
            work = Work(layer, op, span.name, f"cuda:{span.device}", shapes)
            yield Call(work, self.rounds.at((launch or caller or span).start), span.start, span.end - span.start)


def _events(path: Path, notes: list[str]) -> Iterator[dict[str, Any]]:
    """Parses the events one at a time, since the file may not be valid JSON.

    torch_npu leaves the array open when a later stage fails, and PyTorch may not escape a name.
    """
    text = path.read_text("utf-8-sig", errors="replace")
    decoder, is_damaged = json.JSONDecoder(parse_float=str, strict=False), False
    position = start.end() if (start := _START.search(text)) else len(text)
    while (between := _BETWEEN.match(text, position)) and not text.startswith("]", position := between.end()):
        try:
            event, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            is_damaged = True
            if not (following := _EVENT.search(text, position + 1)):
                break
            position = following.start()
        else:
            if isinstance(event, dict):
                yield event
    if is_damaged:
        notes.append(f"{path.name} is damaged or cut short, so some of its events may be missing.")


def _span(event: dict[str, Any]) -> _Span | None:
    start, length = nanoseconds(event.get("ts")), nanoseconds(event.get("dur"))
    if start is None or length is None:
        return None
    details = event["args"] if isinstance(event.get("args"), dict) else {}
    return _Span(
        category=event["cat"],
        name=str(event.get("name", "")),
        thread=f"{event.get('pid')} {event.get('tid')}",
        start=start,
        end=start + length,
        shapes=shapes_text(details.get("Input Dims")),
        link=str(details.get("External id") or ""),
        launch=details["correlation"] if isinstance(details.get("correlation"), int) else None,
        device=str(details.get("device", 0)),
    )


def _nested(spans: Sequence[_Span]) -> list[_Span]:
    """Fills in `inner` and `layer`: the nearest label or module around a span, or else the outermost operator."""
    stacks = defaultdict[str, list[_Span]](list)
    ordered = sorted(spans, key=lambda span: (span.start, -span.end))
    for span in ordered:
        stack = stacks[span.thread]
        while stack and stack[-1].end <= span.start:
            stack.pop()
        span.layer = span.name.removeprefix(_MODULE).removeprefix(_BACKWARD)
        if stack and span.end > stack[-1].end:  # it is asynchronous, and outlives its caller
            continue
        if stack and span.category == _OPERATOR:
            span.layer = stack[-1].layer
        if span.category != _PYTHON and (caller := next((s for s in reversed(stack) if s.category != _PYTHON), None)):
            caller.inner += span.end - span.start
        stack.append(span)
    return ordered
