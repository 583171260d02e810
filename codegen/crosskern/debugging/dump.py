"""Writes the layers' values, in the source model's layout and types."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.files import check_layers, write_layers
from crosskern.debugging.findings import DIVERGENT, LayerFinding
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.system.outputs import check_folder, is_same

_UNREACHED = ("not reached", "crashed")
_PARTS = ("actual", "recomputed", "reference")


@dataclass(frozen=True)
class Dump:
    """Writes `folder/CASE/actual` and `reference`, and `recomputed` for the layers that the build never stores."""

    folder: Path
    names: Sequence[str] = ()  # of layers or tensors; by default all
    only_failures: bool = False

    def check(self, suite: Path) -> None:
        """Refuses a folder in which dumping a case of this suite would destroy anything but an earlier dump."""
        check_folder("--dump", self.folder)
        for case in (path.name for path in suite.glob("*") if (self.folder / path.name).is_dir()):
            for folder in (self.folder / case / part for part in _PARTS):
                if is_same(folder, suite / case / "layers"):
                    raise InputError(f"{folder} holds the case's own layers; give --dump another folder")
                check_layers(folder)

    def named(self, layers: LayerMap) -> set[str]:
        """Returns the tensors that `names` choose, and refuses a name that the model lacks."""
        tensors, chosen = layers.tensors.values(), set()
        for name in self.names:
            full = layers.selection.model.full_name(name)
            if not (found := {t.name for t in tensors if name == t.layer.layer or full == t.name}):
                close = difflib.get_close_matches(name, list(dict.fromkeys(t.layer.layer for t in tensors)))
                hint = f"did you mean {' or '.join(map(repr, close))}?" if close else "--csv lists them"
                raise InputError(f"there is no layer {name!r} to dump; {hint}")
            chosen |= found
        return chosen

    def write(
        self,
        case: str,
        layers: LayerMap,
        findings: Mapping[str, LayerFinding],
        actual: Mapping[str, Array],
        reference: Mapping[str, Array],
    ) -> None:
        wanted = self.named(layers)
        if self.only_failures:
            wanted |= {name for name, finding in findings.items() if finding.verdict in DIVERGENT}
        elif not self.names:
            wanted = set(findings)
        reached = [findings[name] for name in wanted & actual.keys() if findings[name].verdict not in _UNREACHED]
        stored = {f.tensor: actual[f.tensor] for f in reached if f.is_stored}
        recomputed = {f.tensor: actual[f.tensor] for f in reached if not f.is_stored}
        expected = {name: reference[name] for name in wanted if name in reference}
        for part, values in zip(_PARTS, (stored, recomputed, expected), strict=True):
            write_layers(self.folder / case / part, list(findings), values)
