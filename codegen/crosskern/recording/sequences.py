"""Records cases that are sequences: the runtime keeps the model's state from each step to the next."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from crosskern.errors import GeneratedCodeError, InputError
from crosskern.inputs.feed import Feed
from crosskern.inputs.slots import OpenShapes
from crosskern.ir.dtypes import Array
from crosskern.recording.derivation import has_run_away
from crosskern.recording.reference import Drawn, Reference, check_repeats, differ, nudged, run_case
from crosskern.suites.ties import is_label

_CHECKED = 8  # steps that are run again: the first for chance, and the last for the state's effect
_SWAYED = (
    "rounding alone changes the labels in output {!r}, so correct code may fail; "
    "record fewer steps, or the scores before it with --output"
)


@dataclass
class Streams:
    """Draws the steps of a feed's cases. `twin` is a second instance of the runtime, for the nudged inputs."""

    feed: Feed
    shapes: OpenShapes
    reference: Reference
    twin: Reference
    may_shorten: bool  # the user has not said how long they are
    warn: Callable[[str, str], None]  # takes a case and its problem

    def steps(self, n: int) -> Iterator[Drawn]:
        first, last = list[Drawn](), deque[Drawn](maxlen=_CHECKED)
        for drawn in self._run(n):
            if len(first) < _CHECKED:
                first.append(drawn)
            last.append(drawn)
            yield drawn
        if len(first) == 1 or not self.reference.has_state:
            return
        if self.reference.may_draw:  # or chance in the state would pass for rounding, and widen the tolerance
            check_repeats(self.reference, first[-1].inputs, first[-1].outputs, [x.inputs for x in first[:-1]])
        if self.shapes.is_fixed and not any(map(self._remembers, reversed(last))):
            self.warn(
                f"case{n}", "the last steps give the same outputs after a reset, so they say nothing of the state"
            )

    def _run(self, n: int) -> Iterator[Drawn]:
        feed, case, inputs = self.feed, f"case{n}", self.feed.case(n)
        outputs = run_case(self.reference, feed, n, inputs)
        if outgrown := self.shapes.outgrown(self.reference.state_shapes):
            raise InputError(f"the first step of {case} {outgrown}; raise its bound with --dim")
        others = self._twin_outputs(inputs, 0)
        yield Drawn(inputs, outputs, others, False)
        for step in range(1, len(feed.spans[n])):
            inputs = feed.case(n, step=step, state=self.reference.state_shapes)
            try:
                outputs, problem = self.reference.step(inputs), ""
            except GeneratedCodeError as error:
                problem = f"is refused: {str(error).rstrip()}"
            others = others and self._twin_outputs(inputs, step)
            drawn = Drawn(inputs, outputs, others, False)
            if problem := problem or self.shapes.outgrown(self.reference.state_shapes):
                if not self.may_shorten:
                    raise InputError(f"step {step} of {case} {problem}\nRecord fewer with --steps, or widen --dim.")
                if step == 1:
                    self.warn(case, f"the sequence ends early, since its second step {problem}")
                return
            swayed = self._swayed_label(drawn)
            if self.may_shorten and step > 2 and (swayed or has_run_away(drawn)):
                self.warn(case, "the sequence ends early, since rounding errors grow in this model's state")
                return
            if swayed:
                self.warn(case, _SWAYED.format(swayed))
            yield drawn

    def _swayed_label(self, drawn: Drawn) -> str:
        """Names an output of labels or indices that the inputs' last bits have changed. No tolerance covers that."""
        outputs = zip(self.reference.outputs, drawn.outputs, drawn.nudged or drawn.outputs, strict=True)
        return next((name for name, y, other in outputs if is_label(y.dtype) and differ(y, other)), "")

    def _twin_outputs(self, inputs: Sequence[Array], step: int) -> list[Array] | None:
        if any(x.dtype.kind == "f" for x in inputs):
            with suppress(GeneratedCodeError):  # which says nothing of the real inputs
                return (self.twin.step if step else self.twin.run)(nudged(self.feed, inputs, step))
        return None

    def _remembers(self, drawn: Drawn) -> bool:
        with suppress(GeneratedCodeError):
            return any(map(differ, drawn.outputs, self.reference.run(drawn.inputs)))
        return True
