"""Builds jobs without running them, and writes an export."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from crosskern.compare.overrides import Overrides
from crosskern.emit import dims_of
from crosskern.errors import InputError
from crosskern.ir.graph import Port
from crosskern.network import Built
from crosskern.options import SWITCHES
from crosskern.runners.dims import extent_text
from crosskern.suites import export_manifest
from crosskern.suites.export_manifest import Build, ExportedSuite, Manifest, Part, Settled
from crosskern.suites.suite import Case, Suite, read_suite
from crosskern.suites.tolerance_file import TOLERANCES
from crosskern.system.files import digest, is_litter, write_whole
from crosskern.system.outputs import by_checksum, check_folder, check_replaceable
from crosskern.system.scratch import drafted_folder
from crosskern.targets import Target
from crosskern.verification.job import Job
from crosskern.verification.pinning import encode_pins
from crosskern.verification.results import Result, Results
from crosskern.verification.subjects.export import level_pins_file
from crosskern.verification.subjects.generated import ModelChecker
from crosskern.version import __version__


def export(jobs: Sequence[Job], flags: Overrides, out: Path, on_done: Callable[[Results], None]) -> Results:
    """Writes the export atomically. A case that was built is `skipped`, and a fault stays a fault in it."""
    if odd := next((job for job in jobs if not job.compiles_for), None):
        raise InputError(f"--export is for generated code, which {odd.name} on {odd.target.name} is not")
    if odd := next((job for job in jobs if job.compiles_for and job.compiles_for.has_device), None):
        raise InputError(f"--export does not take {odd.target.name}; run verify on the machine that has the device")
    if any(job.options.require_offload is not None for job in jobs):
        raise InputError("give --require-offload to the run of the export")
    only_judges = any(job.options.plugin_source and not job.options.plugin_source.has_operators for job in jobs)
    if only_judges or any(job.options.strict or job.options.budget for job in jobs):
        raise InputError("give --strict, --plugin and the budgets to the run of the export, which keeps none of them")
    out = out.resolve()
    with drafted_folder(out, replace=True) as root:
        writers: dict[Path, _Writer] = {}
        results: list[Result] = []
        for job in jobs:
            if job.folder not in writers:
                writers[job.folder] = _Writer(_new_folder(root, job.name), ExportedSuite({}, (), (), {}, {}, []))
            on_done(own := Results(writers[job.folder].add(job)))
            results += own
        suites = {writer.folder.name: writer.record for writer in writers.values()}
        export_manifest.write_manifest(root, Manifest(export_manifest.FORMAT_VERSION, __version__, flags, suites))
        check_destination(out)
    return Results(results)


def check_destination(out: Path, reports: Sequence[Path] = ()) -> None:
    """An earlier export is replaced as a whole, so it must hold nothing that somebody has added or changed."""
    check_folder("--export", out)
    if inside := [path for path in reports if Path(os.path.realpath(path)).is_relative_to(out.resolve())]:
        raise InputError(f"the report {inside[0]} would be lost when --export replaces {out}; write it elsewhere")
    if not (manifest := export_manifest.read_manifest(out)):
        if not all(map(is_litter, out.glob("*"))):
            raise InputError(f"{out} exists and is no export; give --export a new folder")
        return
    checksums = {(f"{name}/{file}", x) for name, suite in manifest.suites.items() for file, x in suite.files.items()}
    ours = {out / name for name, _ in checksums}
    for path in out.rglob("*"):
        is_folder = path.is_dir() and not path.is_symlink()
        if not (is_folder or path in ours or path == out / export_manifest.MANIFEST or is_litter(path)):
            raise InputError(f"{path} is not part of the earlier export; move it away, or give --export a new folder")
    check_replaceable("--export", sorted(ours), by_checksum("has been changed since it was exported", out, checksums))


def _new_folder(root: Path, name: str) -> Path:
    folder = root / (re.sub(r"^[./]+", "", name).replace("/", "-")[-200:] or "suite")
    while folder.exists():
        folder = folder.with_name(f"{folder.name}+")
    folder.mkdir()
    return folder


@dataclass
class _Writer:
    """Writes one suite into an export."""

    folder: Path
    record: ExportedSuite

    def add(self, job: Job) -> list[Result]:
        builds: dict[Path, Build] = {}
        try:
            suite = read_suite(job.folder)
            results = [job.check_whole(suite)] if job.is_whole(suite) else self._build(job, suite, builds)
        except Exception as error:
            suite, results = None, [job.fault("", "import", error)]
        if suite and not self.record.parts:
            self._copy_cases(suite)
        settled = {
            r.case: Settled(r.stage, r.exit_status, r.message, r.log, r.expectation == "refusal")
            for r in results
            if r.expectation != "skip"
        }
        toolchain = max(result.toolchain for result in results)
        switches = tuple(job.options.switches.get(switch.name) for switch in SWITCHES)
        settings = job.target.settings if isinstance(job.target, Target) else ""
        part = Part(job.target.name, job.variant, switches, toolchain, (*builds.values(),), settled, settings)
        self.record.parts.append(part)
        return [job.as_expected(suite, r) if suite and r.case and r.exit_status else r for r in results]

    def _build(self, job: Job, suite: Suite, builds: dict[Path, Build]) -> list[Result]:
        assert job.compiles_for
        results, checker = [], None
        for case in suite.cases:
            if not (result := job.skipped(suite, case.path.name)):
                checker = checker or self._open(job, suite, job.compiles_for)
                result = self._add_case(job, checker, case, builds)
            results.append(result)
        return results

    def _add_case(self, job: Job, checker: ModelChecker, case: Case, builds: dict[Path, Build]) -> Result:
        if isinstance(prepared := checker.prepare(case), Result):
            return prepared
        built, (inputs, _) = prepared
        try:
            levels = [level.name for level in built.target.levels] or [""]
            pins = {level: checker.pins(built, case, inputs.arrays, level) for level in levels}
        except InputError as error:
            return checker.trial.fault(case, "import", error)
        if (runner := built.products.runner) not in builds:
            builds[runner] = self._copy_build(built)
        for level, located in pins.items():
            if located:
                self._write(level_pins_file(builds[runner], case, level), encode_pins(located))
        result = job.result(case.path.name, "build", 0, expectation="skip", reason="exported, not run")
        return replace(result, toolchain=checker.trial.toolchain)

    def _open(self, job: Job, suite: Suite, target: Target) -> ModelChecker:
        checker, record = ModelChecker(job, suite, target), self.record
        tensors = checker.tensors
        record.inputs, record.outputs, record.steps = tuple(tensors.inputs), tuple(tensors.outputs), dict(tensors.steps)
        record.is_stateful = tensors.is_stateful
        record.declared = {
            name: (None if d.dtype is None else d.dtype.name, d.shape) for name, d in tensors.declared.items()
        }
        record.aliases = {
            key: tensors.full_name(key) for level in suite.settings.tolerance.levels for key in level.outputs
        }
        return checker

    def _copy_build(self, built: Built) -> Build:
        def described(ports: Iterable[Port]) -> tuple[export_manifest.Tensor, ...]:
            shapes = ((port, tuple(extent_text(n, dims) for n in port.node.shape)) for port in ports)
            return tuple((port.name, port.node.dtype.name, shape) for port, shape in shapes)

        dims = dims_of(built.graph)
        name = f"runner-{built.target.name}-{digest(built.products.runner)[:12]}"
        self._copy(built.products.runner, name)
        (self.folder / name).chmod(0o755)
        tensors = described(built.graph.inputs), described(built.graph.outputs)
        bound = {n: value.tobytes().hex() for n, value in built.graph.bound.items()}
        return Build(name, *tensors, built.offload, built.sizes, bound)

    def _copy_cases(self, suite: Suite) -> None:
        for path in (path for case in suite.cases for path in case.files):
            self._copy(path, str(path.relative_to(suite.folder)))
        if suite.settings_file.exists():
            self._copy(suite.settings_file, "suite.toml")
        if (suite.folder / TOLERANCES).exists():
            self._copy(suite.folder / TOLERANCES, TOLERANCES)

    def _write(self, name: str, content: bytes) -> None:
        write_whole(self.folder / name, content)
        self.record.files[name] = digest(self.folder / name)

    def _copy(self, source: Path, name: str) -> None:
        """Copies a file. One that cannot be read becomes empty, so that its case is still reported as an error."""
        (copy := self.folder / name).parent.mkdir(exist_ok=True)
        copy.touch()
        if source.is_file() and os.access(source, os.R_OK):
            shutil.copyfile(source, copy)
        self.record.files[name] = digest(copy)
