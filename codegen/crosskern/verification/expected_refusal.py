"""Checks that the generator refuses a model, where suite.toml expects that."""

from collections.abc import Iterator

from crosskern.compiler import compile_graph
from crosskern.errors import InputError, Refusal, Stage
from crosskern.importers import convert, read_model
from crosskern.importers.tosa import InvalidGraph
from crosskern.suites.fitting import fit_and_warn
from crosskern.suites.model import select_model
from crosskern.suites.suite import SETTINGS, Suite
from crosskern.verification.job import CodeJob
from crosskern.verification.results import Result


def check_refusal(job: CodeJob, suite: Suite) -> Result:
    """Generates the code but builds nothing. A fault of the suite itself raises."""
    assert suite.settings.expected_refusal
    wanted, must_be_invalid = suite.settings.expected_refusal.message, suite.settings.expected_refusal.invalid
    path = suite.model

    def verdict(stage: Stage, status: int, message: str) -> Result:
        return job.result("", stage, status, message=message, expectation="refusal")

    def judge(stage: Stage, error: Exception, may_be_accident: bool) -> Result:
        if not _is_deliberate(error):
            return job.fault("", stage, error, expectation="refusal")
        if must_be_invalid and not isinstance(error, InvalidGraph):
            message = f"the model should be refused as invalid, but it is refused for another reason: {error}"
            return verdict(stage, InputError.exit_status, message)
        may_be_accident &= not must_be_invalid
        # A folder is often named after the refusal that it expects, so the path is no part of the text.
        if wanted and wanted not in str(error).replace(str(path), path.name):
            status = InputError.exit_status if may_be_accident else 1
            return verdict(stage, status, f"the refusal should say {wanted!r}, but it is: {error}")
        if may_be_accident and not wanted:
            hint = f"If this is the refusal that the suite expects, quote it as expected_refusal.message in {SETTINGS}."
            return verdict(stage, InputError.exit_status, f"{error}\n{hint}")
        return verdict(stage, 0, str(error))

    try:
        model = read_model(path, job.options.plugin_source)
    except Exception as error:
        return judge("import", error, may_be_accident=True)  # as when Git LFS has not fetched it
    if must_be_invalid:  # which is decided as the model is read
        return verdict("import", 1, "the model should be refused as invalid, but no fault was found in it")
    selection = select_model(suite, model, job.options.sizing)
    arrays = fit_and_warn(selection, suite.inputs(suite.cases[0], selection.inputs)) if suite.cases else []
    pins = {name: array.shape for name, array in zip(selection.inputs, arrays, strict=False)}
    stage: Stage = "import"
    try:
        graph = convert(selection, pins)
        stage = "generate"
        compile_graph(graph, [job.target], suite.settings.options(job.options.switches))
    except Refusal as error:
        error.reword("suite")
        return judge(stage, error, may_be_accident=not error.causes)  # as for a dynamic shape with no case to pin it
    except Exception as error:
        return judge(stage, error, may_be_accident=False)
    return verdict(stage, 1, f"code was generated, but {SETTINGS} expects a refusal; remove that and add cases")


def _is_deliberate(error: Exception) -> bool:
    """Tells a refusal from an InputError that only wraps a missing file or an unforeseen exception."""
    return isinstance(error, InputError) and not any(
        isinstance(link, OSError) or (link.__cause__ and not isinstance(link.__cause__, InputError))
        for link in _chain(error)
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
