"""The evaluate command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.cli.reporting import Html, Json, Junit, Verbose, named
from crosskern.errors import InputError
from crosskern.options import OPERATORS, RUNNING, SIZING, SWITCHES
from crosskern.options.pictures import PICTURES
from crosskern.options.running import files_named
from crosskern.options.scoring import SCORING, THRESHOLDS
from crosskern.reports import kinds
from crosskern.system.files import write_whole
from crosskern.system.outputs import by_signature, claim_outputs

_JSON = by_signature(
    "a JSON report from `crosskern evaluate`", rb'\s*\{\s*"format_version":[^{]*"command":\s*"evaluate"'
)
_PAGE = by_signature("a page from `crosskern evaluate`", rb"\s*<!DOCTYPE html>.{,200}<title>crosskern evaluate: ")


@takes(*SCORING, OPERATORS, *THRESHOLDS, *PICTURES, *SIZING, *SWITCHES, *RUNNING)
def evaluate(
    model: options.Model,
    data: Annotated[
        list[str],
        Argument(metavar="DATA...", help="Arrays, pictures or folders of them; NAME=DATA says for which input."),
    ],
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="A .npy or CSV file of labels.  [default: the names of the data's folders]"),
    ] = None,
    classes: Annotated[
        str | None,
        Option(metavar="FILE|A,B,C", help="The classes' names in the model's order; a file has a line for each."),
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Compare with another form of the model, such as the float one.")
    ] = None,
    targets: options.TargetsOrRuntimes = None,
    inputs: options.Inputs = None,
    outputs: Annotated[
        list[str] | None,
        Option("--output", metavar="NAME", help="One tensor, which is scored.  [default: the first output]"),
    ] = None,
    bindings: options.Bind = None,
    junit: Junit = None,
    json: Json = None,
    html: Html = None,
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Measure a model's accuracy over a data set, on each target.

    Without labels, it measures how well each target agrees with the model's own runtime.
    """
    from crosskern.evaluation.plan import Request, plan_evaluation
    from crosskern.evaluation.session import run_evaluation
    from crosskern.reports import accuracy, accuracy_files
    from crosskern.verification.run_options import run_options

    files = [*named("--junit", junit, kinds.JUNIT), *named("--json", json, _JSON), *named("--html", html, _PAGE)]
    claim_outputs(files, [("the model", model), ("the labels", labels), ("the model", against), *files_named(values)])
    if outputs and outputs[1:]:
        raise InputError("evaluate scores one output; give --output once")
    pins, bound, output = (
        options.parse_inputs(inputs),
        options.parse_bindings(bindings),
        outputs[0] if outputs else None,
    )
    request = Request(model, data, targets or None, labels, classes, against, pins, output, bound)
    plan = plan_evaluation(request, run_options(**values), values)
    with accuracy.progress(len(plan.dataset) * len(plan.ordered)) as advance:
        evaluation = run_evaluation(plan, advance)
    writers = {"--junit": accuracy_files.as_junit, "--json": accuracy_files.as_json, "--html": accuracy_files.as_html}
    for file in files:
        write_whole(file.path, writers[file.option](evaluation))
    accuracy.show_evaluation(evaluation, verbose)
    accuracy.show_verdict(evaluation)
    raise Exit(evaluation.exit_status)
