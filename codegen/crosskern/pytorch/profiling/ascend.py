"""Drives torch_npu's profiler, which only prints its errors, and silently replaces a setting that it dislikes."""

import inspect
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.pytorch.profiling.recorder import FLAGS, Recorder
from crosskern.system.files import write_whole
from crosskern.timing.traces.folders import METADATA

_EVENT_METHODS = ("record", "wait", "query", "elapsed_time", "synchronize")  # it wraps them while it records
_MSPROF_VARIABLES = ("PROFILER_SAMPLECONFIG", "PROFILING_MODE")  # with either, it records nothing
_PACKAGES = "torch_npu.profiler.analysis.prof_common_func._cann_package_manager"
_FLOPS = "torch_npu.profiler._flops_hook"


class AscendRecorder(Recorder):
    def _configure(self, settings: Mapping[str, Any]) -> None:
        self._module, self._event = import_module("torch_npu.profiler"), import_module("torch_npu.npu").Event
        if taken := [name for name in _MSPROF_VARIABLES if os.environ.get(name)]:
            raise EnvironmentFailure(f"{taken[0]} is set, as under msprof, so torch_npu would record nothing; unset it")
        own = {name: list(x) if isinstance(x, tuple | set) else x for name, x in settings.items()}
        self._event_records = own.pop("event_records", True)
        if not isinstance(self._event_records, bool):
            raise InputError(f"event_records cannot be {self._event_records!r}; give True or False")
        self._config = _config(self._module, own)
        self._methods: dict[str, Any] = {}

    def open(self, on_trace_ready: Callable[[Any], None]) -> Any:
        self._methods = {name: vars(self._event).get(name) for name in _EVENT_METHODS}
        self._rank = self._find_rank()
        # Making the handler is what tells the profiler where to write.
        self._analyse = self._module.tensorboard_trace_handler(dir_name=str(self._folder), worker_name=self._worker())
        if not self._analyse:
            raise EnvironmentFailure(f"torch_npu does not accept the folder {self._folder}; choose another")
        return self._native(on_trace_ready, experimental_config=self._config)

    @contextmanager
    def driving(self) -> Iterator[None]:
        with super().driving():
            yield
        if not self._event_records:
            self._unwrap_events()

    def save(self, native: Any, metadata: Mapping[str, str]) -> Path:
        """Writes the metadata itself, because torch_npu drops long values and forgets them after the first trace."""
        if not (native.prof_if.prof_path and (path := Path(native.prof_if.prof_path, METADATA)).exists()):
            raise EnvironmentFailure("torch_npu's profiler wrote no trace; it has printed why")
        write_whole(path, json.dumps(json.loads(path.read_text(errors="replace")) | dict(metadata)))
        method = multiprocessing.get_start_method(allow_none=True)
        try:
            self._analyse(native)
        finally:
            multiprocessing.set_start_method(method, force=True)  # it forces `fork` on the whole program
        return path.parent

    def restore(self, native: Any) -> None:
        """Removes torch_npu's patches. It does so itself only after a wait for the device, which may have failed."""
        self._unwrap_events()
        if native and self._flags.get("with_flops") and (flops := sys.modules.get(_FLOPS)):
            flops.FlopsHookManager.uninstall()
        if native:
            with suppress(OSError, RuntimeError):
                native.prof_if.stop_gc_detect()

    def _unwrap_events(self) -> None:
        for name, method in self._methods.items():
            if method is not None:
                setattr(self._event, name, method)
            elif name in vars(self._event):  # it was inherited
                delattr(self._event, name)


def _config(module: Any, settings: Mapping[str, Any]) -> Any:
    """Builds torch_npu's configuration, and refuses any setting that it does not keep as given."""
    known = list(inspect.signature(module._ExperimentalConfig).parameters)
    if unknown := [name for name in settings if name not in known]:
        choices = ", ".join((*FLAGS, "event_records", *known))
        raise InputError(f"torch_npu's profiler has no setting {unknown[0]!r}; it has {choices}")
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        config = module._ExperimentalConfig(**given)
    except (TypeError, ValueError) as error:
        raise InputError(f"torch_npu does not support the settings {given}: {error}") from None
    for name, value in given.items():
        kept = getattr(config, f"_{name}", getattr(config, name, value))
        if _members(kept) != _members(value):
            raise InputError(
                f"torch_npu does not support {name}={value!r} with these settings, and would use {kept!r}; "
                "change it or leave it out"
            )
    if "db" in config.export_type and not import_module(_PACKAGES).CannPackageManager.is_support_export_db():
        raise InputError("export_type 'db' needs a CANN whose msprof, on PATH, exports databases; use 'text'")
    return config


def _members(value: object) -> set[str]:
    """Normalises a setting for comparison: torch_npu wraps a single export type in a list, and reorders lists."""
    return set(map(repr, value if isinstance(value, list) else [value]))
