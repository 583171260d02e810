"""Expands a request to verify into jobs."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from crosskern.build.adapter import Adapter, read_adapter
from crosskern.build.elf import SharedLibrary, read_library
from crosskern.build.host import warn_once
from crosskern.errors import InputError
from crosskern.network import choose_targets
from crosskern.options import Given
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.suites.export_manifest import read_manifest
from crosskern.suites.suite import find_suites, suite_settings
from crosskern.targets import TARGETS, Target
from crosskern.verification.job import Job
from crosskern.verification.run_options import RunOptions
from crosskern.verification.subjects.adapter import AdapterJob, adapter_targets
from crosskern.verification.subjects.export import export_jobs
from crosskern.verification.subjects.generated import GeneratedJob
from crosskern.verification.subjects.library import LibraryJob
from crosskern.verification.subjects.runtime import RuntimeJob


def plan_jobs(
    paths: Sequence[Path],
    targets: Sequence[str] | None,
    options: RunOptions,
    spell_out: Callable[[Sequence[str], Iterable[Target]], Sequence[str]] | None = None,
) -> list[Job]:
    """Makes a job for each suite, variant and target.

    `spell_out` says what names mean on a cluster, given the possible targets. An export goes by the user's own words.
    """
    if not paths:
        raise InputError("no suite was given; name at least one folder")
    (library, adapter), board = _foreign_code(options), options.board_choice
    spell_out = spell_out or (lambda names, _: names)
    own, settings = options.own_targets, options.runner_options or {}
    if own and (library or options.scheduler):
        other = "a shared --library" if library else "--scheduler"
        raise InputError(f"--target-file cannot be combined with {other}; drop one")
    wanted = [*own] or ["native"] if targets is None else list(targets)
    chosen = cache(lambda: choose_targets(spell_out(wanted, TARGETS.values()), board, settings, own))
    manifest_in, jobs = cache(read_manifest), list[Job]()
    for name, folder in _named(find_suites(paths)):
        manifest = manifest_in(folder.resolve().parent)
        is_exported = manifest and folder.resolve().name in manifest.suites
        is_built = library or adapter or is_exported
        if is_built and (options.runner_options or options.switches or options.sizing.arguments):
            raise InputError(
                "switches, --dim, --state and runner options cannot change code that is already built; leave them out"
            )
        if library:
            suitable = library.targets(targets and spell_out(targets, filter(library.suits, TARGETS.values())))
            suitable = board.check(suitable) if board else suitable
            jobs += [LibraryJob(name, folder, target, options, library=library) for target in suitable]
        elif adapter:
            names = spell_out(targets or [*own] or [adapter.target_name], filter(adapter.suits, TARGETS.values()))
            suitable = adapter_targets(adapter, names, options)
            jobs += [AdapterJob(name, folder, target, options, adapter=adapter) for target in suitable]
        elif manifest and is_exported:
            jobs += export_jobs(name, folder, manifest, targets, options)
        else:
            jobs += _model_jobs(name, folder, chosen(), options)
            if wanted == ["native"]:
                _warn_of_lower_levels(name, folder, chosen())
    if options.require_offload is not None and not any(job.can_offload for job in jobs):
        raise InputError(
            "--require-offload is for a target with a unit to offload to; add -t hexagon-hvx or -t ascend-910b"
        )
    return jobs


def _foreign_code(options: RunOptions) -> tuple[SharedLibrary | None, Adapter | None]:
    """Reads what is to be checked in place of the suites' models, if anything is."""
    if options.adapter:
        if options.name is not None:
            raise InputError("--name is for a shared library; an adapter calls whichever network it likes")
        return None, read_adapter(options.adapter, options.library or (), options.adapter_flags or "")
    if options.adapter_flags is not None:
        raise InputError("--adapter-flags is for --adapter; add that, or leave it out")
    if not options.library:
        if options.name is not None or options.outputs:
            raise InputError("--name and --output are for --library; choose a model's outputs in suite.toml")
        return None, None
    library = read_library(options.library[0], options.name)
    if len(options.library) > 1:
        raise InputError("only static libraries can be several, with --adapter; give one --library")
    return library, None


def model_job(folder: Path, target: Target | RuntimeTarget, options: RunOptions) -> Job:
    """The job that runs one suite's model on one target, whatever its matrix says."""
    name = folder.resolve().name
    if isinstance(target, Target):
        return GeneratedJob(name, folder, target, options)
    return RuntimeJob(name, folder, target, options)


def _named(folders: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """A suite is called after its folder, or by its whole path if another folder has that name too."""
    names = [Path(os.path.abspath(folder)).name for folder in folders]  # noqa: PTH100 - a link keeps its own name
    uses = Counter(names)
    return ((name if uses[name] == 1 else str(folder), folder) for name, folder in zip(names, folders, strict=True))


def _model_jobs(
    name: str, folder: Path, targets: Sequence[Target | RuntimeTarget], options: RunOptions
) -> Iterator[Job]:
    for n, (variant, switches) in enumerate(_variants(folder, options.switches).items()):
        own = replace(options, switches=switches)
        for target in targets:
            if isinstance(target, Target):
                yield GeneratedJob(name, folder, target, own, variant=variant, origin=str(folder))
            elif n == 0:  # the generator's switches mean nothing to a runtime
                yield RuntimeJob(name, folder, target, own)


def _warn_of_lower_levels(name: str, folder: Path, targets: Sequence[Target | RuntimeTarget]) -> None:
    """What `native` means depends on the machine, so a budget or a tolerance could otherwise lapse unnoticed."""
    try:
        settings = suite_settings(folder)
    except InputError:  # running the job reports it
        return
    tables = settings.skip, settings.expected_failure, settings.tolerance.targets, settings.budget.targets
    named = {key for table in tables for key in table}
    for target in (
        target for target in targets if isinstance(target, Target) and not target.custom and target.name not in named
    ):
        if lower := [t.name for t in TARGETS.values() if t.name in named and _is_lower(t, target)]:
            warn_once(
                f"{name} has settings for {lower[-1]}, which do not apply: native is {target.name} here. "
                f"Repeat them for it in suite.toml, or give -t {lower[-1]}."
            )


def _is_lower(target: Target, other: Target) -> bool:
    return target.architecture == other.architecture and set(target.features) < set(other.features)


def _variants(folder: Path, switches: Given) -> dict[str, Given]:
    with suppress(InputError):  # running the job reports it
        return suite_settings(folder).variants(switches)
    return {"": switches}


def check_plugin_is_used(jobs: Sequence[Job]) -> None:
    """Refuses a plug-in without operators that no tolerance names, since the user would believe that it had judged."""
    plugins = [job.options.plugin_source for job in jobs if job.options.plugin_source]
    if all(plugin.has_operators for plugin in plugins) or any(job.options.tolerance.names_plugin for job in jobs):
        return
    try:
        tables = [t for folder in {job.folder for job in jobs} for t in suite_settings(folder).tolerance.levels]
    except InputError:  # that suite may be the one, and it fails the run anyway
        return
    if not any(t.names_plugin for table in tables for t in (table, *table.outputs.values())):
        raise InputError(
            "nothing uses the plug-in; choose its function with --method plugin:FUNCTION, or in suite.toml"
        )
