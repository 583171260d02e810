"""Verifies the code that is generated from a suite's model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from crosskern.importers import Selection, convert, read_model, select
from crosskern.ir.dtypes import Shape
from crosskern.network import build_files, project_files
from crosskern.verification.job import Job, Tensors, Trial
from crosskern.verification.results import Result, Stage
from crosskern.verification.suite import Case, Suite


def select_model(suite: Suite) -> Selection:
    """If suite.toml lists every input, the files follow its order."""
    selection = select(read_model(suite.model), suite.settings.inputs, suite.settings.outputs)
    listed = tuple(map(selection.model.full_name, suite.settings.inputs))
    return replace(selection, inputs=listed) if len(listed) == len(selection.inputs) else selection


def verify_model(job: Job, suite: Suite) -> Iterator[Result]:
    """Cases whose inputs have the same shapes share a build."""
    selection = select_model(suite)
    inputs, outputs = selection.inputs, selection.outputs
    trial = Trial(job, suite, Tensors(inputs, outputs, range(len(outputs)), selection.model.full_name))
    groups: dict[tuple[Shape, ...], list[Case]] = defaultdict(list)
    for case in suite.cases:
        try:
            shapes = tuple(array.shape for array in suite.inputs(case, inputs))
            suite.outputs(case, outputs)  # a case that cannot be judged is not worth a build
            groups[shapes].append(case)
        except Exception as error:
            yield trial.fault(case, "import", error)
    for shapes, cases in groups.items():
        stage: Stage = "import"
        try:
            graph = convert(selection, dict(zip(inputs, shapes, strict=True)))
            stage = "generate"
            files = project_files(graph, job.target, suite.settings.options(job.switches))
            stage = "build"
            built = build_files(graph, job.target, files)
        except Exception as error:
            yield from (trial.fault(case, stage, error) for case in cases)
        else:
            yield from trial.run(built.start, cases)
