"""Runs the reference runtime, and chooses inputs on which its outputs make a fair test."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from crosskern.arrays import TensorInfo
from crosskern.errors import GeneratedCodeError, InputError
from crosskern.importers import Selection
from crosskern.inputs.feed import Feed
from crosskern.inputs.ranges import plain_op
from crosskern.inputs.slots import Slot
from crosskern.inputs.uneven import uneven_cases
from crosskern.ir.dtypes import Array, Shape
from crosskern.runtimes.child import RuntimeRunner
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.sensitivity import chance

_PROBED = 4  # cases, to choose shapes and ranges by
_DRAWS = 6  # for one case
_DISTINCT = 16  # cases: beyond so many, equal outputs are to be expected
_MARGIN, _SHARE = 5e-5, 5e-4  # half the default tolerance, and half its share of values
_UNEVEN_MARGIN = 2e-5  # for every value
_RANKING = re.compile("topk|argm|sort|suppression|detection")  # by `plain_op`
_DRAWING = re.compile("rand|bernoulli|multinomial|dropout|geometric")  # likewise, those that may agree by luck


@dataclass(frozen=True)
class Drawn:
    inputs: list[Array]
    outputs: list[Array]
    nudged: list[Array] | None  # the outputs once the inputs' last bits have changed
    is_unstable: bool  # rounding alone comes near to failing it at the default tolerance


class Reference:
    """The reference runtime. It is restarted whenever the input shapes or the wanted outputs change."""

    def __init__(self, target: RuntimeTarget, selection: Selection, timeout: float) -> None:
        self._target, self._selection, self._timeout = target, selection, timeout
        self._runner: RuntimeRunner | None = None
        self._loaded: object = None
        self.title, self.is_emulated, self.outputs = target.name, False, selection.outputs
        self.has_state = bool(selection.updates)
        self.may_draw = any(_DRAWING.search(plain_op(layer)) for layer in selection.layers)
        self.ranks_values = any(_RANKING.search(plain_op(layer)) for layer in selection.layers)

    @property
    def state_shapes(self) -> dict[str, Shape]:
        """Those of the tied states, after the last run."""
        return {name: x.shape for name, x in self._runner.state.items()} if self._runner else {}

    def run(self, arrays: Sequence[Array], outputs: Sequence[str] = ()) -> list[Array]:
        """Runs the model from a reset."""
        selection = replace(self._selection, outputs=tuple(outputs or self._selection.outputs))
        inputs = infos(selection.inputs, arrays)
        if not self._runner or self._loaded != (inputs, selection.outputs):
            self.close()
            self._runner = RuntimeRunner(self._target, selection, inputs, self._timeout)
            self._loaded = inputs, selection.outputs
            self.title, self.is_emulated = self._runner.title or self.title, self._runner.is_emulated
        return self.step(arrays, is_first=True)

    def step(self, arrays: Sequence[Array], is_first: bool = False) -> list[Array]:
        """Runs the model again, from the state that the last run left."""
        assert self._runner
        try:
            if is_first:
                self._runner.reset()
            return self._runner.run(*arrays)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.close()


def infos(names: Sequence[str], arrays: Sequence[Array]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(name, x.dtype, x.shape) for name, x in zip(names, arrays, strict=True))


def run_case(
    reference: Reference, feed: Feed, case: int, inputs: Sequence[Array], outputs: Sequence[str] = ()
) -> list[Array]:
    """Runs one case. If the runtime fails, the inputs are blamed, since no generated code is involved."""
    try:
        return reference.run(inputs, outputs)
    except GeneratedCodeError as error:
        origins = [
            f"\n  {slot.name!r} {[*x.shape]}: {feed.origin(slot.name, case)}"
            for slot, x in zip(feed.slots, inputs, strict=True)
        ]
        raise InputError(
            f"{str(error).rstrip()}\nThe inputs of case{case} were:{''.join(origins)}\n"
            "Give shapes with --input, values with --range, or files that the model takes."
        ) from None


def choose_feed(candidates: Iterator[list[Feed]], reference: Reference) -> Feed:
    """Picks the first shapes that run, and for them the first values that give finite outputs, or else any outputs."""
    errors, fallback = [], None
    for alternatives in candidates:
        running = []
        for feed in alternatives:
            plain = feed.without_special()
            try:
                outputs = [
                    y for n in range(min(feed.count, _PROBED)) for y in run_case(reference, plain, n, plain.case(n))
                ]
            except InputError as error:
                errors.append(error)
                continue
            if not any(y.size for y in outputs):
                fallback = fallback or feed
            elif all(np.isfinite(y).all() for y in outputs):
                return feed
            else:
                running.append(feed)
        if running:
            return running[0]
    if not fallback:
        raise errors[0]
    return fallback


def draw_cases(reference: Reference, feed: Feed) -> Iterator[Drawn]:
    """Yields each case. Seeded values are drawn again if they are unstable or repeat an earlier case's outputs.

    Only the runtime is consulted, so the choice of inputs cannot avoid a fault in the generated code.
    """
    seen: set[bytes] = set()

    def content(drawn: Drawn) -> bytes:
        return hashlib.sha256(b"".join(y.tobytes() for y in drawn.outputs)).digest()

    def flaws(drawn: Drawn) -> tuple[bool, bool]:
        return drawn.is_unstable, content(drawn) in seen

    can_vary = any(recipe.low < recipe.high for recipe in feed.recipes.values())
    for n in range(feed.count):
        attempts = [*islice((drawn for drawn in _fair_uneven_cases(reference, feed, n) if not any(flaws(drawn))), 1)]
        for draw in range(_DRAWS if can_vary else 1):
            if attempts and not any(flaws(attempts[-1])):
                break
            outputs = run_case(reference, feed, n, inputs := feed.case(n, draw))
            attempts.append(_check_stability(reference, feed, inputs, outputs))
        yield (best := min(attempts, key=flaws))
        can_vary = can_vary and not any(flaws(best))  # or the model is like that, and more runs are wasted
        seen = seen | {content(best)} if n + 1 < _DISTINCT else set()


def _fair_uneven_cases(reference: Reference, feed: Feed, n: int) -> Iterator[Drawn]:
    """Yields the uneven cases that give finite outputs. Being optional, they must be stable by a wider margin."""
    for inputs in uneven_cases(feed, n):
        with suppress(GeneratedCodeError):
            outputs = reference.run(inputs)
            if all(np.isfinite(y).all() for y in outputs):
                yield _check_stability(reference, feed, inputs, outputs, is_uneven=True)


def _check_stability(
    reference: Reference, feed: Feed, inputs: list[Array], outputs: list[Array], is_uneven: bool = False
) -> Drawn:
    """Tests a case's stability. Changing the inputs' last bits changes later roundings, as other correct code would."""
    margin, share = (_UNEVEN_MARGIN, 0) if is_uneven else (_MARGIN, _SHARE)
    if not any(x.dtype.kind == "f" for x in inputs):
        return Drawn(inputs, outputs, None, False)
    try:  # a region of zeros makes ties, which rounding may break either way
        others = reference.run(nudged(feed, inputs, 0, moves_zeros=is_uneven and reference.ranks_values))
    except GeneratedCodeError:  # which says nothing of the real inputs
        return Drawn(inputs, outputs, None, False)
    if is_unstable := any(differ(y, other, margin, share) for y, other in zip(outputs, others, strict=True)):
        check_repeats(reference, inputs, outputs)  # or chance would pass for rounding, and widen the tolerance
    return Drawn(inputs, outputs, others, is_unstable)


def nudged(feed: Feed, inputs: Sequence[Array], seed: int, moves_zeros: bool = False) -> list[Array]:
    """The inputs with the last bit of each float changed."""
    random = np.random.default_rng(seed)

    def one(slot: Slot, x: Array) -> Array:
        if x.dtype.kind != "f" or slot.name in feed.bound:
            return x
        towards = np.where(random.random(x.shape) < 0.5, -np.inf, np.inf).astype(x.dtype)
        moved = np.where(x == np.rint(x), x, np.nextafter(x, towards))  # whole numbers may be counts or indices
        return np.where(x == 0, np.sign(towards) * np.finfo(x.dtype).eps, moved) if moves_zeros else moved

    with np.errstate(all="ignore"):
        return [*map(one, feed.slots, inputs)]


def check_repeats(
    reference: Reference, inputs: Sequence[Array], outputs: Sequence[Array], earlier: Sequence[Sequence[Array]] = ()
) -> list[str]:
    """Runs a case again. Returns the outputs that change a little, and refuses one that no other run could match.

    For a step of a sequence, `earlier` has the inputs of the steps before it.
    """
    changed: dict[str, None] = {}
    for _ in range(chance.repeats(outputs) if reference.may_draw else 1):
        for step, arrays in enumerate((*earlier, inputs)):
            repeated = reference.step(arrays) if step else reference.run(arrays)
        for name, y, again in zip(reference.outputs, outputs, repeated, strict=True):
            if differ(y, again):
                raise InputError(
                    f"the output {name!r} is random: {reference.title} gives other values each time for the same "
                    f"inputs, so no code could pass this suite. {chance.ADVICE}"
                )
            if not np.array_equal(y, again, equal_nan=True):
                changed[name] = None
    return [*changed]


def differ(y: Array, other: Array, margin: float = _MARGIN, share: float = _SHARE) -> bool:
    with np.errstate(all="ignore"):
        return y.shape != other.shape or bool((~np.isclose(other, y, margin, margin, True)).sum() > share * y.size)
