"""Records cases that are sequences: the runtime keeps the model's state from each step to the next."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from crosskern.errors import GeneratedCodeError, InputError
from crosskern.inputs.feed import Feed
from crosskern.inputs.slots import OpenShapes
from crosskern.ir.dtypes import Array
from crosskern.recording.derivation import has_run_away
from crosskern.recording.reference import Drawn, Reference, differ, nudged, run_case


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
        feed, case, inputs = self.feed, f"case{n}", self.feed.case(n)
        outputs = run_case(self.reference, feed, n, inputs)
        if outgrown := self.shapes.outgrown(self.reference.state_shapes):
            raise InputError(f"the first step of {case} {outgrown}; raise its bound with --dim")
        others = self._twin_outputs(inputs, 0)
        yield (last := Drawn(inputs, outputs, others, False))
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
            if self.may_shorten and step > 1 and has_run_away(drawn):
                self.warn(case, "the sequence ends early, since rounding errors grow in this model's state")
                break
            yield (last := drawn)
        if len(feed.spans[n]) > 1 and self.reference.has_state and self.shapes.is_fixed and not self._remembers(last):
            self.warn(case, "the last step gives the same outputs after a reset, so it says nothing of the state")

    def _twin_outputs(self, inputs: Sequence[Array], step: int) -> list[Array] | None:
        if any(x.dtype.kind == "f" for x in inputs):
            with suppress(GeneratedCodeError):  # which says nothing of the real inputs
                return (self.twin.step if step else self.twin.run)(nudged(self.feed, inputs, step))
        return None

    def _remembers(self, last: Drawn) -> bool:
        with suppress(GeneratedCodeError):
            return any(map(differ, last.outputs, self.reference.run(last.inputs)))
        return True
