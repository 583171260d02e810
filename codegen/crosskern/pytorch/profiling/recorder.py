"""Drives PyTorch's profiler. `AscendRecorder` extends this for torch_npu's."""

import json
import os
import socket
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.pytorch.profiling.schedules import Schedule
from crosskern.system.files import write_whole
from crosskern.timing.traces.folders import FORMAT_VERSION, METADATA, TIMELINE, with_rank

FLAGS = ("record_shapes", "profile_memory", "with_stack", "with_modules", "with_flops")  # both profilers take them


class Recorder:
    """PyTorch's profiler. The constructor refuses what it cannot do, and changes nothing."""

    def __init__(self, device: Any, folder: Path, schedule: Schedule | None, settings: Mapping[str, Any]) -> None:
        import torch

        self._torch, self._device, self._folder, self._schedule = torch, device, folder, schedule
        self._flags = {name: value for name, value in settings.items() if name in FLAGS}
        if wrong := [name for name, value in self._flags.items() if not isinstance(value, bool)]:
            raise InputError(f"{wrong[0]} cannot be {settings[wrong[0]]!r}; give True or False")
        self._configure({name: value for name, value in settings.items() if name not in FLAGS})

    def _configure(self, settings: Mapping[str, Any]) -> None:
        if settings:
            raise InputError(
                f"PyTorch's profiler, which {self._device.type} uses, has no setting {next(iter(settings))!r}; "
                f"it has {', '.join(FLAGS)}. torch_npu's settings are for an npu"
            )
        self._module = self._torch.profiler

    def is_taken(self) -> bool:
        """Whether somebody else's profiler is recording."""
        return bool(self._torch.autograd._profiler_enabled())

    def open(self, on_trace_ready: Callable[[Any], None]) -> Any:
        """The native profiler, not yet started."""
        self._rank = self._find_rank()
        return self._native(on_trace_ready)

    def _native(self, on_trace_ready: Callable[[Any], None], **options: Any) -> Any:
        module, kind = self._module, self._device.type
        activities = {module.ProfilerActivity.CPU, getattr(module.ProfilerActivity, kind.upper())}
        if not activities <= set(module.supported_activities()):
            raise EnvironmentFailure(f"this build of PyTorch cannot profile {kind}; install one that can")
        always = module.ProfilerAction.RECORD  # with no schedule at all, neither marks its steps
        schedule = module.schedule(**asdict(self._schedule)) if self._schedule else lambda _: always
        return module.profile(
            activities=list(activities), schedule=schedule, on_trace_ready=on_trace_ready, **self._flags, **options
        )

    @contextmanager
    def driving(self) -> Iterator[None]:
        """Wraps each call of the native profiler, which waits only for the current device."""
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # we save each cycle's
            if self._device.type != "cpu" and self._device.index is not None:
                stack.enter_context(self._torch.get_device_module(self._device).device(self._device.index))
            yield

    def save(self, native: Any, metadata: Mapping[str, str]) -> Path:
        """Writes the trace that has just ended, and gives its folder. `metadata` has the id."""
        rank = self._find_rank() if self._rank is None else self._rank
        folder = self._folder / f"{self._worker()}_{os.getpid()}_{datetime.now():%Y%m%d%H%M%S%f}_pt"
        folder.mkdir(parents=True)
        info = {
            "crosskern": {"format_version": FORMAT_VERSION, "device": str(self._device)},
            "config": {"common_config": {"schedule": asdict(self._schedule) if self._schedule else None} | self._flags},
            "torch_version": str(self._torch.__version__),
            **({} if rank is None else {"rank_id": rank}),
        }
        # The timeline comes last: without these two it would be read as torch_npu's, with another id.
        write_whole(with_rank(folder / "profiler_info.json", rank), json.dumps(info, indent=4))
        write_whole(folder / METADATA, json.dumps(dict(metadata)))
        native.export_chrome_trace(str(timeline := folder / TIMELINE))
        # Nothing of the user's goes through PyTorch, which does not escape it.
        old, new = (json.dumps(text).encode() for text in (native.get_trace_id(), metadata["trace_id"]))
        write_whole(timeline, timeline.read_bytes().replace(b'"trace_id": ' + old, b'"trace_id": ' + new, 1))
        return folder

    def restore(self, native: Any) -> None:
        """Undoes what the native profiler has patched, however it ended. It is None if it could not be made."""

    def _worker(self) -> str:
        """Names this worker. It includes the rank, since containers may share a host name and a process id."""
        return socket.gethostname() if self._rank is None else f"{socket.gethostname()}-rank{self._rank}"

    def _find_rank(self) -> int | None:
        """Finds the process's rank as torch_npu does."""
        if (rank := os.environ.get("RANK", "")).isdecimal():
            return int(rank)
        distributed = self._torch.distributed
        return int(distributed.get_rank()) if distributed.is_available() and distributed.is_initialized() else None
