"""Supplies each case's inputs: the user's files where there are any, and seeded values elsewhere."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from crosskern.errors import InputError
from crosskern.importers import Selection
from crosskern.importers.binding import bound_values
from crosskern.inputs.pictures import Preparation
from crosskern.inputs.ranges import suggest
from crosskern.inputs.ranks import with_ranks
from crosskern.inputs.samples import DEFAULT_CASES, Recipe, parse_value, sample
from crosskern.inputs.slots import OpenShapes, Shapes, Slot, candidate_shapes, describe_choice, first_that_converts
from crosskern.inputs.sources import Given, gather, split_name
from crosskern.inputs.streams import gather_steps, spans_of
from crosskern.ir.dtypes import Array

_ATTEMPTS = 3  # shapes that the runtime is asked about, after one that crosskern can generate code for


@dataclass(frozen=True)
class Values:
    """The options that choose input values, as the user wrote them. Each text may start with `NAME=`."""

    files: Sequence[str] = ()
    ranges: Sequence[str] = ()
    special: Sequence[str] = ()
    count: int | None = None
    seed: int = 0
    preparation: Preparation = field(default_factory=Preparation)
    are_sequences: bool | None = None  # by default they are, if the model has a state
    steps: int | None = None


@dataclass(frozen=True)
class Feed:
    slots: Sequence[Slot]
    given: Mapping[str, Sequence[Given]]
    recipes: Mapping[str, Recipe]  # for the other inputs
    choice: int  # among the candidates for their shapes
    count: int
    seed: int
    preparation: Preparation
    notes: tuple[str, ...]
    bound: Mapping[str, Array]
    spans: Sequence[range] = ()  # if the cases are sequences, which of the given values are the steps of each
    open_shapes: OpenShapes | None = None  # for the seeded inputs

    def case(self, n: int, draw: int = 0, step: int = 0, state: Shapes | None = None) -> list[Array]:
        """The inputs of case `n`. The last case has the special values, and so has every second one before it.

        A later `step` of a sequence needs the shapes that the tied `state` has by then.
        """
        position = self.spans[n][step] if self.spans else n
        arrays = {name: values[position % len(values)].read() for name, values in self.given.items()} | dict(self.bound)
        known = {name: array.shape for name, array in arrays.items()}
        candidates = candidate_shapes(self.slots, known)
        shapes = candidates[min(self.choice, len(candidates) - 1)]
        if self.open_shapes:
            shapes |= self.open_shapes.of(n, known | (state or {}), shapes)
        has_special, recipes = (self.count - n) % 2 == 1, self.recipes
        if self.spans:  # a stream has no padding
            recipes = {name: Recipe(1, 1) if recipe.is_mask else recipe for name, recipe in recipes.items()}
        return [
            arrays[slot.name]
            if slot.name in arrays
            else sample(slot, shapes[slot.name], recipes[slot.name], self.seed, n, draw + step, has_special)
            for slot in self.slots
        ]

    def origin(self, name: str, n: int) -> str:
        if name in self.bound:
            return f"bound to {self.bound[name].tolist()}"
        if name not in self.given:
            return str(self.recipes[name])
        return self.given[name][(self.spans[n][0] if self.spans else n) % len(self.given[name])].origin

    def without_special(self) -> "Feed":
        return replace(self, recipes={name: replace(recipe, special=()) for name, recipe in self.recipes.items()})


def feeds(selection: Selection, slots: Sequence[Slot], values: Values) -> tuple[Iterator[list[Feed]], str]:
    """Returns the feeds to try for each choice of shapes, widest ranges first, and why no code can be generated.

    The reason is empty if code can be generated.
    """
    gathering = partial(gather, values.files, model=selection.model, preparation=values.preparation)
    given = gather_steps(gathering, slots) if values.are_sequences else gathering(slots)
    if values.preparation != Preparation() and not any(one.is_picture for each in given.values() for one in each):
        raise InputError("--resize, --scale, --mean, --std, --channels and --layout are for pictures; none was given")
    bound = bound_values(selection, {slot.name: slot.shape for slot in slots if not slot.is_open})
    if twice := [name for name in given if name in bound]:
        raise InputError(f"the input {twice[0]!r} is both bound and given in files; keep one")
    known = {name: each[0].read().shape for name, each in given.items()} | {name: x.shape for name, x in bound.items()}
    slots = with_ranks(selection, slots, known)
    free = [slot for slot in slots if slot.name not in bound]
    spans = spans_of(given, len(given) == len(free), values.count, values.steps) if values.are_sequences else []
    count = len(spans) or _count(values.count, given, free)
    seeded = [slot for slot in slots if slot.name not in known]
    candidates = candidate_shapes(slots, known)
    order, refusal = list(range(len(candidates))), ""
    try:
        best = candidates.index(first_that_converts(selection, candidates))
        order = order[best:][: 1 + _ATTEMPTS]
    except InputError as error:
        refusal = str(error)

    def alternatives(choice: int, shapes: Shapes) -> list[Feed]:
        options = _with_user_ranges(suggest(selection, seeded, shapes), selection, slots, values)
        levels = range(max(map(len, options.values()), default=1))
        recipes = [{name: each[min(level, len(each) - 1)] for name, each in options.items()} for level in levels]
        notes = tuple(describe_choice(seeded, shapes))
        rest = choice, count, values.seed, values.preparation, notes, bound, spans
        return [Feed(slots, given, each, *rest) for each in recipes]

    return (alternatives(choice, candidates[choice]) for choice in order), refusal


def _count(asked: int | None, given: Mapping[str, Sequence[Given]], slots: Sequence[Slot]) -> int:
    held = max(map(len, given.values()), default=0)
    if not slots:
        return asked or 1
    if asked and asked > held and (held > 1 or len(given) == len(slots)):
        raise InputError(f"the files hold {held} case(s), not {asked}; give more files, or leave --cases out")
    return asked or held or DEFAULT_CASES


def _with_user_ranges(
    options: dict[str, list[Recipe]], selection: Selection, slots: Sequence[Slot], values: Values
) -> dict[str, list[Recipe]]:
    for slot, text in _by_slot("--range", values.ranges, options, selection, slots):
        bounds = [parse_value(part, slot) for part in text.split(":")]
        if len(bounds) > 2 or not all(map(math.isfinite, bounds)) or bounds[0] > bounds[-1]:
            raise InputError(f"--range {text}: write LOW:HIGH with finite numbers, the lower first, or one VALUE")
        options[slot.name] = [Recipe(bounds[0], bounds[-1])]
    for slot, text in _by_slot("--special", values.special, options, selection, slots):
        special = tuple(parse_value(part, slot) for part in text.split(","))
        options[slot.name] = [replace(recipe, special=recipe.special + special) for recipe in options[slot.name]]
    return options


def _by_slot(
    flag: str, arguments: Sequence[str], seeded: Mapping[str, object], selection: Selection, slots: Sequence[Slot]
) -> Iterator[tuple[Slot, str]]:
    """Pairs each argument with its inputs. Unnamed ones come first, and apply to the seeded floats, or else to all."""
    free = [slot for slot in slots if slot.name in seeded]
    for named, text in sorted((split_name(a, slots, selection.model) for a in arguments), key=lambda x: bool(x[0])):
        if "=" in text:
            names = ", ".join(repr(slot.name) for slot in slots)
            raise InputError(f"{flag} {text}: there is no input {text.rpartition('=')[0]!r}; the inputs are {names}")
        if not free or (named and named.name not in seeded):
            raise InputError(f"{flag} {text} is for seeded values, but that input comes from files; leave it out")
        floats = [slot for slot in free if slot.kind == "f"]
        yield from ((slot, text) for slot in ([named] if named else floats or free))
