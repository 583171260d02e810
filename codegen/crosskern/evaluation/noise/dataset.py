"""Ranks a model's layers on the samples of a data set."""

from crosskern.errors import InputError
from crosskern.evaluation.noise.findings import Noise
from crosskern.evaluation.noise.pairs import DifferentNetworks
from crosskern.evaluation.noise.ranking import rank_layers
from crosskern.evaluation.subject import Subject
from crosskern.inputs.dataset import Block, fixed_batch, packed
from crosskern.ir.dtypes import Array


def noise_on_dataset(subject: Subject, other: Subject) -> tuple[Noise | None, str]:
    """Returns the ranking, or else a note that says why there is none. It refuses two different networks."""
    dataset, batch = subject.dataset, subject.dataset.batch
    takes_any_batch = all(not slot.shape or isinstance(slot.shape[0], str) for slot in other.slots)
    if fixed_batch(other.selection, other.slots) != batch and not takes_any_batch:
        return None, "layers: not compared, since the models take batches of different sizes"

    def read(run: int) -> list[Array]:
        """Real values stay as they are, so that the rounding of a quantised input is measured too."""
        start, stop = run * batch, min((run + 1) * batch, len(dataset))
        block = Block(start, [column.read(start, stop)[0] for column in dataset.columns])
        forms = zip(subject.slots, block.arrays, dataset.inputs(block), strict=True)
        stacks = [given if slot.scale and given.dtype.kind == "f" else typed for slot, given, typed in forms]
        return [stack[0, ...] for stack in packed(stacks, subject.slots)]

    try:
        return rank_layers(subject.selection, other.selection, -(-len(dataset) // batch), read), ""
    except DifferentNetworks:
        raise
    except InputError as error:  # such as an operator that only the model's own runtime has
        return None, f"layers: not compared: {str(error).splitlines()[0]}"
