"""Writes the files of recorded cases."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from crosskern.arrays import encode_array, storable
from crosskern.importers import Selection
from crosskern.inputs.feed import Feed
from crosskern.ir.dtypes import Array
from crosskern.recording.derivation import Derivation
from crosskern.recording.reference import Drawn, Reference, run_case
from crosskern.suites import layer_files
from crosskern.suites.step_files import StepFile, StepWriter
from crosskern.suites.ties import TIES, encode_ties
from crosskern.system.files import digest

Digests: TypeAlias = dict[str, str]  # by a file's path from its case's folder


class CaseWriter:
    def __init__(self, draft: Path, selection: Selection, derivation: Derivation) -> None:
        self._draft, self._selection, self._derivation = draft, selection, derivation
        self.problems = defaultdict[str, list[str]](list)  # the cases that have each
        self.lengths: list[int] = []  # of the sequences

    def note(self, case: str, problem: str) -> None:
        if case not in self.problems[problem][-1:]:
            self.problems[problem].append(case)

    def case(self, n: int, drawn: Drawn) -> tuple[str, Digests]:
        outputs, ties = self._derivation.add(case := f"case{n}", drawn)
        digests = _write(self._draft / case, self._files(case, drawn.inputs, outputs))
        if ties:
            (self._draft / case / TIES).write_bytes(encode_ties(ties))
            digests[TIES] = digest(self._draft / case / TIES)
        return case, digests

    def sequence(self, n: int, steps: Iterator[Drawn]) -> tuple[str, Digests]:
        measured = self._derivation.add_sequence(case := f"case{n}", steps)
        digests = _write_steps(self._draft / case, (self._files(case, x.inputs, x.outputs) for x in measured))
        self.lengths.append(StepFile(self._draft / case / next(iter(digests))).count)
        return case, digests

    def layers(self, n: int, files: Mapping[str, str], reference: Reference, feed: Feed) -> Digests:
        """Runs a case that has been written again, and adds the tensors that `files` maps the names of files to."""
        folder, names, tensors = self._draft / f"case{n}", [f"layers/{name}" for name in files], [*files.values()]
        paths = [next(folder.glob(f"input_{k}.*")) for k in range(len(self._selection.inputs))]
        if feed.spans:
            streams = [StepFile(path).steps() for path in paths]
            inputs = ([*map(next, streams)] for _ in range(self.lengths[n]))
            steps = (reference.step(x) if k else run_case(reference, feed, n, x, tensors) for k, x in enumerate(inputs))
            digests = _write_steps(folder, (dict(zip(names, values, strict=True)) for values in steps))
        else:
            values = run_case(reference, feed, n, [np.load(path) for path in paths], tensors)
            digests = _write(folder, dict(zip(names, values, strict=True)))
        written = {name.removeprefix("layers/"): tensor for name, tensor in zip(digests, tensors, strict=True)}
        (folder / layer_files.NAMES).write_bytes(layer_files.encode_names(written))
        return digests | {layer_files.NAMES: digest(folder / layer_files.NAMES)}

    def _files(self, case: str, inputs: Sequence[Array], outputs: Sequence[Array]) -> dict[str, Array]:
        for name, y in zip(self._selection.outputs, outputs, strict=True):
            if not np.isfinite(y).all():
                self.note(case, f"output {name!r} expects NaN or infinity, which tests little; check the inputs")
        roles = ("input", inputs), ("output", outputs)
        return {f"{role}_{k}.npy": array for role, arrays in roles for k, array in enumerate(arrays)}


def _write(folder: Path, arrays: Mapping[str, Array]) -> Digests:
    for name, array in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode_array(storable(array)))
    return {name: digest(folder / name) for name in arrays}


def _write_steps(folder: Path, steps: Iterable[Mapping[str, Array]]) -> Digests:
    writers: dict[str, StepWriter] = {}
    for arrays in steps:
        writers = writers or {name: StepWriter(folder / name) for name in arrays}
        for name, array in arrays.items():
            writers[name].add(array)
    paths = [writer.finish() for writer in writers.values()]
    return {path.relative_to(folder).as_posix(): digest(path) for path in paths}
