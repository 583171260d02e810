"""Reads the parameters of aclnn calls from their C headers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PROTOTYPE = re.compile(r"\b(aclnn\w+)GetWorkspaceSize\s*\(([^;{}]*)\)\s*;")
_NOISE = re.compile(r"\b(const|struct|volatile)\b|\bstd::|\[\[.*?\]\]")
_LAST = ["uint64_t*", "aclOpExecutor**"]  # the size of the workspace and the executor, which every call returns


@dataclass(frozen=True)
class Parameter:
    type: str  # without `const`, as in `aclTensor*`
    name: str


@dataclass(frozen=True)
class Prototype:
    """The first phase of a call, without its last two parameters."""

    name: str
    parameters: tuple[Parameter, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{p.type} {p.name}' for p in self.parameters)})"


def read_prototypes(headers: Iterable[Path]) -> dict[str, Prototype]:
    """By name. The first declaration of a name counts. Comments may be in any encoding."""
    found: dict[str, Prototype] = {}
    for header in headers:
        for name, declared in _PROTOTYPE.findall(_COMMENT.sub(" ", header.read_text("latin-1"))):
            parameters = [_parameter(text) for text in declared.split(",")]
            if [p.type for p in parameters[-2:]] == _LAST:
                found.setdefault(name, Prototype(name, tuple(parameters[:-2])))
    return found


def _parameter(text: str) -> Parameter:
    words = re.findall(r"[\w:]+|\S", _NOISE.sub(" ", text.partition("=")[0]))
    name = words.pop() if len(words) > 1 and words[-1].isidentifier() else ""
    return Parameter(" ".join(words).replace(" *", "*"), name)
