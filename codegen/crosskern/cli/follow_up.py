"""What `verify --debug` and `--profile` add once the verdicts are in. Nothing here changes a verdict."""

import glob
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from crosskern.debugging import session
from crosskern.debugging.findings import Diagnosis
from crosskern.errors import classify
from crosskern.targets import Target
from crosskern.timing import profiler
from crosskern.timing.profile import Profile
from crosskern.verification.job import Job
from crosskern.verification.results import Result, Results


def diagnoses(jobs: Sequence[Job], results: Results, on_fault: Callable[[str], None]) -> Iterator[Diagnosis]:
    """Debugs the first case that each job gets wrong."""
    for job, _, result in _firsts(jobs, [r for r in results if r.exit_status and r.debug_command]):
        try:
            yield from session.debug(job, session.Request(cases=[glob.escape(result.case)]))
        except Exception as error:
            on_fault(f"Cannot debug {job.name} on {result.target}: {classify(error)}")


def profiles(jobs: Sequence[Job], results: Results, on_fault: Callable[[str], None]) -> Iterator[Profile]:
    """Profiles the first case that each job ran."""
    for job, target, result in _firsts(jobs, [result for result in results if result.outputs]):
        request = profiler.Request(job.folder, target, job.options, case=result.case)
        try:
            yield replace(profiler.profile(request), model=" ".join(filter(None, (job.name, job.variant))))
        except Exception as error:
            on_fault(f"Cannot profile {job.name} on {result.target}: {classify(error)}")


def _firsts(jobs: Sequence[Job], results: Sequence[Result]) -> Iterator[tuple[Job, Target, Result]]:
    """Gives the first result of each job that compiles its model."""
    firsts = {(result.suite, result.target, result.variant): result for result in reversed(results)}
    for job in jobs:
        result = firsts.get((job.name, job.target.name, job.variant))
        if result and job.compiles_for:
            yield job, job.compiles_for, result
