"""The run command."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.options import OPERATORS, RUNNING, SIZING, SWITCHES, Options

if TYPE_CHECKING:
    from crosskern.ir.dtypes import Array


@takes(OPERATORS, *SIZING, *SWITCHES, *RUNNING)
def run(
    model: options.Model,
    out: options.Folder,
    arrays: Annotated[list[Path] | None, Argument(metavar="[X.npy]...", help="One array per input, in order.")] = None,
    targets: options.OneTargetOrRuntime = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    bindings: options.Bind = None,
    **values: Any,
) -> None:
    """Run a model on arrays, and write DIR/output_<i>.npy."""
    from crosskern import network
    from crosskern.arrays import read_array, with_bound
    from crosskern.boards.choice import open_place
    from crosskern.importers import Binder, bind, read_model, select
    from crosskern.importers.binding import completed
    from crosskern.reports.terminal import show
    from crosskern.runners.base import Runner
    from crosskern.runners.channel import retried
    from crosskern.runners.dims import inputs_for
    from crosskern.runtimes.child import RuntimeRunner, input_infos
    from crosskern.runtimes.registry import RuntimeTarget
    from crosskern.suites.fitting import fit_and_warn
    from crosskern.suites.run_folder import clear_outputs, write_outputs
    from crosskern.verification.run_options import run_options

    clear_outputs(out, [*(arrays or ()), *(Path(binding.partition("=")[2]) for binding in bindings or ())])
    data, asked = [read_array(path) for path in arrays or ()], run_options(**values)
    target = network.one_target(options.one_name(targets), asked.board_choice, asked.runner_options, asked.own_targets)
    pins = options.parse_inputs(inputs)
    selection = select(read_model(model, asked.plugin_source), pins, outputs or (), asked.sizing)
    selection = bind(selection, options.parse_bindings(bindings))
    origins = with_bound(len(selection.inputs), arrays or (), dict.fromkeys(selection.bound_positions, "--bind"))
    data = fit_and_warn(selection, completed(selection, data, pins), pins)
    start: Callable[[], Runner]
    if isinstance(target, RuntimeTarget):
        start = partial(RuntimeRunner, target, selection, input_infos(selection, data), asked.timeout)
    else:
        graph = Binder(selection).convert(data, pins)
        data = inputs_for(graph, data)
        built = network.build(graph, target, Options(**asked.switches))
        start = partial(built.start, asked.timeout, open_place(asked.board_choice))

    def attempt() -> tuple[Runner, list["Array"]]:
        with start() as runner:
            return runner, runner.run(*data)

    runner, results = retried(attempt)
    written = write_outputs(out, results)
    for path, tensor in zip(origins, runner.inputs, strict=True):
        show(f"{path}: input {tensor}")
    for path, tensor in zip(written, runner.outputs, strict=True):
        show(f"{path}: output {tensor}")
