"""Makes a network that is ready to run from a model, for `crosskern.compile` and the pytest fixture."""

import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from crosskern import importers
from crosskern.errors import InputError, Refusal
from crosskern.importers import Inputs, convert, read_model, select
from crosskern.network.built import build
from crosskern.options.running import DEFAULT_TIMEOUT
from crosskern.options.sizing import Sizing
from crosskern.options.switches import Options
from crosskern.plugins import Plugin
from crosskern.runners.base import Runner, tensor_infos
from crosskern.runners.channel import Place
from crosskern.runtimes.child import RuntimeRunner
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.targets import Target

Network = Runner  # its public name


def load_network(
    model: str | os.PathLike[str] | Any,
    target: Target | RuntimeTarget,
    options: Options,
    inputs: Inputs,
    outputs: Iterable[str] | None,
    bind: Mapping[str, ArrayLike] | None,
    sizing: Sizing,
    plugin: Plugin | None,
    timeout: float = DEFAULT_TIMEOUT,
    place: Place | None = None,
) -> Network:
    """`model` is a path or a PyTorch program. Without a `place`, native code is loaded into this process."""
    with ExitStack() as files:
        if not isinstance(model, str | os.PathLike):
            from crosskern.importers.torch.saving import saved

            model = files.enter_context(saved(model))
        wanted = [outputs] if isinstance(outputs, str) else outputs or ()
        selection = select(read_model(Path(model), plugin), inputs, wanted, sizing)
        selection = importers.bind(selection, bind or {})
        try:
            if isinstance(target, RuntimeTarget):
                if selection.dims or selection.state:
                    raise InputError(f"dims and state are for generated code, and {target.name} is a runtime")
                interface = convert(replace(selection, layers=(), outputs=()), inputs)  # the layers may be any
                runtime = RuntimeRunner(target, selection, tensor_infos(interface.inputs), timeout, interface.bound)
                weakref.finalize(runtime, files.pop_all().close)  # it reads the file again at each reset
                return runtime
            graph = convert(selection, inputs)
        except Refusal as error:
            error.reword("python")
            raise
    if place:
        place.check(target)
    built = build(graph, target, options)
    return built.start(timeout, place) if place else built.open()
