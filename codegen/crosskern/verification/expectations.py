"""What suite.toml expects other than a pass: a skip, a failure, or a refusal to generate."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from crosskern.errors import InputError
from crosskern.importers import Inputs, Selection, convert, read_model
from crosskern.importers.tosa import InvalidGraph
from crosskern.network import project_files
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.suites.export_manifest import Stage
from crosskern.suites.fitting import fit_aloud
from crosskern.suites.settings import Mark
from crosskern.suites.suite import SETTINGS, Suite
from crosskern.verification.job import Job
from crosskern.verification.results import Result
from crosskern.verification.subjects.generated import select_model
from crosskern.verification.subjects.library import LibraryJob


def is_generated(job: Job) -> bool:
    return not isinstance(job, LibraryJob) and not isinstance(job.target, RuntimeTarget)


def skipped(job: Job, suite: Suite, case: str) -> Result | None:
    if job.board and job.board.failure:  # which target it would have been is not known
        return None
    reason = _reason(suite.settings.skip, job, suite, case)
    return job.result(case, "import", 0, expectation="skip", reason=reason) if reason else None


def as_expected(job: Job, suite: Suite, result: Result) -> Result:
    """Only status 1, which blames the generated code, satisfies an expected failure. An error stays one.

    So a warning fails a strict run only here, where it cannot be taken for the failure that was expected.
    """
    marks = suite.settings.expected_failure
    if isinstance(job.target, RuntimeTarget):  # the generator's known faults excuse no runtime, and no other library
        marks = {name: mark for name, mark in marks.items() if name != "all"}
    if isinstance(job, LibraryJob) or not (reason := _reason(marks, job, suite, result.case)):
        is_refused = job.demands.strict and result.warnings and result.passed
        return replace(result, exit_status=1, message="a warning fails a strict run") if is_refused else result
    if result.exit_status == 1 and result.outputs and all(output.passed for output in result.outputs):
        return result  # it missed a budget or an offload, and a stricter run must not turn red into green
    status = {0: 1, 1: 0}.get(result.exit_status, result.exit_status)
    return replace(result, exit_status=status, expectation="failure", reason=reason)


def _reason(marks: Mapping[str, Mark], job: Job, suite: Suite, case: str) -> str:
    for mark in filter(None, (marks.get(job.target.name), marks.get("all"))):
        if mark.covers(case, suite.settings.options(job.switches) if is_generated(job) else None):
            return mark.reason
    return ""


def check_refusal(job: Job, suite: Suite) -> Result:
    """Nothing is built. A fault of the suite itself raises."""
    assert suite.settings.expected_refusal and not isinstance(job.target, RuntimeTarget)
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
        model = read_model(path)
    except Exception as error:
        return judge("import", error, may_be_accident=True)  # as when Git LFS has not fetched it
    if must_be_invalid:  # which is decided as the model is read
        return verdict("import", 1, "the model should be refused as invalid, but no fault was found in it")
    selection = select_model(suite, model)
    arrays = fit_aloud(selection, suite.inputs(suite.cases[0], selection.inputs)) if suite.cases else []
    pins = {name: array.shape for name, array in zip(selection.inputs, arrays, strict=False)}
    stage: Stage = "import"
    try:
        graph = convert(selection, pins)
        stage = "generate"
        project_files(graph, job.target, suite.settings.options(job.switches))
    except Exception as error:
        return judge(stage, error, may_be_accident=str(error) == _fault_of_inputs(selection, pins))
    return verdict(stage, 1, f"code was generated, but {SETTINGS} expects a refusal; remove that and add cases")


def _fault_of_inputs(selection: Selection, pins: Inputs) -> str | None:
    """Such as a dynamic shape with no case to pin it, which says nothing about the layers."""
    try:
        convert(replace(selection, layers=(), outputs=()), pins)
    except InputError as error:
        return str(error)
    return None


def _is_deliberate(error: Exception) -> bool:
    """An InputError may also pass on a file that is missing, or an exception that a converter did not foresee."""
    return isinstance(error, InputError) and not any(
        isinstance(link, OSError) or (link.__cause__ and not isinstance(link.__cause__, InputError))
        for link in _chain(error)
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
