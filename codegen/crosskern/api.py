"""`crosskern.compile`, `crosskern.verify` and `crosskern.evaluate`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from crosskern.build.target_file import read_target_file
from crosskern.network import Network, load_network, one_target
from crosskern.options import (
    BUDGET,
    FIXED,
    JUDGING,
    LIBRARY,
    OPERATORS,
    RUNNING,
    SIZING,
    SWITCHES,
    TOLERANCE,
    WORKERS,
    Options,
    given,
    keywords,
)
from crosskern.options.pictures import PICTURES
from crosskern.options.running import DEFAULT_BOARD_WAIT, RunnerOptions
from crosskern.options.scoring import SCORING, THRESHOLDS
from crosskern.plugins import read_plugin

if TYPE_CHECKING:
    from crosskern.evaluation.results import Evaluation
    from crosskern.inputs.stacks import Source
    from crosskern.verification.results import Results


@keywords(*SWITCHES)
def compile(
    model: str | os.PathLike[str] | Any,
    target: str = "native",
    *,
    inputs: Mapping[str, Sequence[int | str] | None] | None = None,
    outputs: Iterable[str] | None = None,
    bind: Mapping[str, ArrayLike] | None = None,
    runner_options: RunnerOptions | None = None,
    target_file: str | os.PathLike[str] | None = None,
    dims: Mapping[str, tuple[int, int]] | None = None,
    state: Mapping[str, str] | None = None,
    plugin: str | os.PathLike[str] | None = None,
    **switches: Any,
) -> Network:
    """Build a model and load it into this process; a target of another kind runs under qemu instead.

    The model is a path or a `torch.export.ExportedProgram`. The target may be another runtime, such as
    `onnxruntime`, which gets a child process, or one from a `target_file`. The other keywords are the
    generator's switches.

    `inputs` pins dynamic shapes. It and `outputs` may name tensors inside the graph, which cuts it there. `run`
    takes the model's own inputs in the model's order, and then the cut ones in the order given.

    `bind` fixes inputs that decide a shape. `run` then takes them with those values, or does without them all.

    `dims` leaves dimensions open, from a least size to a most. A name is the model's own, or stands in a shape of
    `inputs`. `state` ties outputs to the inputs that they become at the next run; `run` has neither of them.

    `plugin` is a file that registers custom operators. It is run.
    """
    options = Options(**given(SWITCHES, switches))
    own = read_target_file(None if target_file is None else Path(target_file), DEFAULT_BOARD_WAIT)
    chosen, sizing = one_target(target, None, runner_options, own), FIXED.overridden({"dims": dims, "state": state})
    return load_network(model, chosen, options, inputs or {}, outputs, bind, sizing, read_plugin(plugin))


@keywords(*TOLERANCE, *JUDGING, *BUDGET, *SIZING, *SWITCHES, *LIBRARY, *RUNNING, *WORKERS, overrides=True)
def verify(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    targets: str | Iterable[str] | None = None,
    *,
    outputs: str | Iterable[str] = (),
    **values: Any,
) -> "Results":
    """Run suites, or folders of suites, on targets. Only a bad argument raises; all else becomes a result.

    The keywords are the options of `crosskern verify`. A tolerance, a budget or a switch given here overrides the
    suites' own. `timeout` is in seconds for each case. `plugin` is the file that has the user's own methods or
    operators, and `strict` makes a failure of each warning.

    `library` is a shared library to check in place of the suites' models. `name` is its prefix if it has several, and
    `outputs` the suites' outputs that it returns if not all. The default target is the library's, or else `native`.
    With `adapter`, a C or C++ file that is compiled with `adapter_flags`, `library` is a static library or several.

    `runner_options` has a table of settings for each runtime among the targets, by its name.

    `board` is a name or a tag from the inventory `boards`, or an ssh:// address.

    `jobs` is the number of local processes. With `scheduler`, the address of a Dask cluster, its workers do the jobs
    instead; a cluster that cannot be used at all raises.
    """
    from crosskern.distribution.run import planned_run  # a program that only compiles need not wait for these
    from crosskern.verification.run_options import run_options

    folders = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    options = run_options(outputs=_listed(outputs), **values)
    with planned_run(folders, None if targets is None else _listed(targets), options) as run:
        return run.results()


@keywords(*SCORING, *THRESHOLDS, *PICTURES, OPERATORS, *SIZING, *SWITCHES, *RUNNING, overrides=True)
def evaluate(
    model: str | os.PathLike[str],
    data: "Source | Sequence[Source]",
    targets: str | Iterable[str] | None = None,
    *,
    labels: str | os.PathLike[str] | ArrayLike | None = None,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Sequence[int | str] | None] | None = None,
    output: str | None = None,
    bind: Mapping[str, ArrayLike] | None = None,
    **values: Any,
) -> "Evaluation":
    """Measure a model's accuracy over a data set, on each target. Bad arguments, data or labels raise.

    `data` is a path or a NumPy array with the samples along its first axis, a list of those, or a dict that has one for
    each input by its name. `labels` is a file or an array. `classes` is a file or a list of names, in order.

    The other keywords are the options of `crosskern evaluate`. The result is false if a target fails to run or misses
    a threshold, such as `min_top_1`.
    """
    from crosskern.evaluation.plan import Request, plan_evaluation
    from crosskern.evaluation.session import run_evaluation
    from crosskern.verification.run_options import run_options

    names = None if targets is None else _listed(targets)
    request = Request(model, data, names, labels, classes, against, inputs, output, bind)
    return run_evaluation(plan_evaluation(request, run_options(**values), values))


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]
