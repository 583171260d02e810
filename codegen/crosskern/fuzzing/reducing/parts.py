"""Represents a model file as layers that can be left out. crosskern need not support their operators."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from crosskern.ir.dtypes import Array


@dataclass(frozen=True, eq=False)
class Part:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    position: int  # in the file


# A file of just these parts, with inputs like these arrays and with these outputs.
Writer: TypeAlias = Callable[[Sequence[Part], Mapping[str, Array], Sequence[str]], bytes]


@dataclass(frozen=True)
class Cut:
    parts: tuple[Part, ...]  # with those that make its constants
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class ModelParts:
    parts: Sequence[Part]  # operands first
    inputs: Sequence[str]
    outputs: Sequence[str]

    @cached_property
    def layers(self) -> list[Part]:
        """The parts that the outputs need and that depend on the inputs. The others only make constants."""
        varying, found = set(self.inputs), []
        for part in self._needed(self.parts, self.outputs, self.inputs):
            if varying.intersection(part.inputs):
                varying.update(part.outputs)
                found.append(part)
        return found

    def cut(self, kept: Collection[Part]) -> Cut:
        """Keeps only these layers. Results of the others become inputs, and what only the others read is output."""
        others = set(self.layers) - set(kept)
        read, made = dict.fromkeys(x for part in kept for x in part.inputs), [y for part in kept for y in part.outputs]
        given = {*self.inputs, *(y for part in others for y in part.outputs)}
        handed_on = {x for part in others for x in part.inputs} - read.keys()
        outputs = tuple(y for y in made if y in handed_on or y in self.outputs)
        parts = self._needed([part for part in self.parts if part not in others], outputs, given)
        return Cut(parts, tuple(x for x in read if x in given), outputs)

    @staticmethod
    def _needed(parts: Sequence[Part], outputs: Sequence[str], given: Collection[str]) -> tuple[Part, ...]:
        """Returns the parts that the outputs depend on. A part with no results sets a variable, so it stays."""
        wanted, found = set(outputs), []
        for part in reversed(parts):
            if any(y in wanted and y not in given for y in part.outputs) or not part.outputs:
                wanted.update(part.inputs)
                found.append(part)
        return tuple(found[::-1])
