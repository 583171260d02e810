"""Saves an `ExportedProgram` from memory to a file. This module does not import PyTorch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.selection import select
from crosskern.importers.torch import CONVERTERS, read
from crosskern.system.scratch import Scratch


@contextmanager
def saved(program: Any) -> Iterator[Path]:
    """Gives the path of a temporary .pt2. The object is trusted, so PyTorch decomposes what has no converter."""
    torch = sys.modules.get("torch")  # whoever has such an object has imported it
    if not (torch and isinstance(program, torch.export.ExportedProgram)):
        advice = "; give torch.export.export(model, inputs)" if torch and isinstance(program, torch.nn.Module) else ""
        raise InputError(f"a model is a path or a torch.export.ExportedProgram, not a {type(program).__name__}{advice}")
    with Scratch() as folder:
        path = folder / "program.pt2"
        try:
            torch.export.save(program, path)
            if _lacks_converters(path):
                table = torch.export.default_decompositions()
                for op in [op for op in table if _listed_name(op) in CONVERTERS]:
                    del table[op]
                torch.export.save(program.run_decompositions(table), path)
            if _lacks_converters(path):  # for an overload of an operator that was kept
                torch.export.save(program.run_decompositions(), path)
        except (InputError, OSError):
            raise
        except Exception as error:  # PyTorch's errors have no base class of their own
            raise InputError(f"PyTorch cannot save or decompose the program: {error}") from error
        yield path


def _listed_name(op: Any) -> str:
    return str(op.name()).partition(".")[0].replace("::", ".").removeprefix("aten.")


def _lacks_converters(path: Path) -> bool:
    model = read(path)
    return bool(model and model.outputs and any(layer.unsupported for layer in select(model).layers))
