"""Checks that a graph is valid TOSA, including the parts that no output needs and those that crosskern lacks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from crosskern.importers.tosa.rules import NotConstant, demand, rule_for
from crosskern.importers.tosa.schema import SUPPORTED, Block, File, InvalidGraph, Operator, Tensor
from crosskern.importers.tosa.signatures import SIGNATURES, signature

_MAX_RANK = 6  # at level 8K, which Arm's tests assume


def check(file: File) -> None:
    """Raises InvalidGraph at the first rule that the file breaks."""
    calls = {name: [inner for op in block.operators for inner in op.blocks] for name, block in file.blocks.items()}
    _refuse_cycle(calls, "the block")
    variables = {name: x for name, x in file.main.tensors.items() if x.is_variable}
    for block in file.blocks.values():
        _check_wiring(replace(block, tensors=variables | dict(block.tensors)))
    for block in file.blocks.values():
        constants = {name for op in block.operators if op.name.startswith("CONST") for name in op.outputs}
        tensors = variables | dict(block.tensors)
        tensors = {name: x if name in constants else replace(x, data=x.data[:0]) for name, x in tensors.items()}
        for op in block.operators:
            try:
                _check_operator(op, [tensors[n] for n in op.inputs], [tensors[n] for n in op.outputs], file)
            except InvalidGraph as error:
                raise InvalidGraph(f"{op.title}: {error}") from None


def _refuse_cycle(needs: dict[str, list[str]], what: str) -> None:
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        raise InvalidGraph(f"{what} {error.args[1][0]!r} depends on itself") from None


def _check_wiring(block: Block) -> None:
    read = [*block.outputs, *(name for op in block.operators for name in op.inputs)]
    written = Counter([*block.inputs, *(name for op in block.operators for name in op.outputs)])
    for name in (*read, *written):
        demand(name and name in block.tensors, f"the block {block.name!r} does not declare the tensor {name!r}")
        x = block.tensors[name]
        demand(x.is_variable or written[name] == 1, f"the tensor {name!r} has {written[name]} sources, not one")
        least = 0 if x.type == "shape" else 1
        demand(min(x.shape, default=1) >= least, f"the tensor {name!r} is {x}, which holds nothing")
        demand(x.rank <= _MAX_RANK, f"the tensor {name!r} is {x}, with more than {_MAX_RANK} axes")
        demand(x.type != "shape" or x.rank == 1, f"the shape {name!r} is not a vector")
    needs = {name: list(op.inputs) for op in block.operators for name in op.outputs}
    _refuse_cycle({name: inputs for name, inputs in needs.items() if not block.tensors[name].is_variable}, "the tensor")


def _check_operator(op: Operator, operands: Sequence[Tensor], results: Sequence[Tensor], file: File) -> None:
    if op.blocks:
        _check_control(op, operands, results, file)
    if op.name not in SIGNATURES:
        return
    own = signature(op.name, [x.type for x in operands], [x.type for x in results])
    counts = [len(side) for side in SIGNATURES[op.name][0]]
    demand(
        [len(side) for side in own] == counts,
        f"it takes {counts[0]} operand(s) to {counts[1]} result(s), but has {_listed(operands)} to {_listed(results)}",
    )
    if all(x.type in SUPPORTED for x in (*operands[:1], *results)):
        demand(own in SIGNATURES[op.name], f"it is not defined from {_listed(operands)} to {_listed(results)}")
    if op.attributes.get("nan_mode") == "unknown":
        demand(operands[0].type.startswith("int"), "it has no NaN mode")
    with suppress(NotConstant):
        shape = rule_for(op.name)(*operands, out=results[0], **op.attributes)
        for result in results:
            demand(result.shape == shape, f"it gives the shape {list(shape)}, but {result.name!r} is {result}")


def _check_control(op: Operator, operands: Sequence[Tensor], results: Sequence[Tensor], file: File) -> None:
    sides: list[tuple[Sequence[Tensor], Sequence[Tensor]]] = []
    for name in op.blocks:
        demand(name in file.blocks, f"there is no block {name!r}")
        block = file.blocks[name]
        tensors = {**file.main.tensors, **block.tensors}
        sides.append(([tensors[n] for n in block.inputs], [tensors[n] for n in block.outputs]))
    if op.name == "COND_IF":
        condition, operands = operands[:1], operands[1:]
        pairs = [(outputs, results) for _, outputs in sides]
    else:
        condition = sides[0][1]
        pairs = [(sides[1][1], operands), (results, operands)]
    is_truth = [(x.type, x.size) for x in condition] == [("bool", 1)]
    demand(is_truth, f"its condition must be one bool, but is {_listed(condition)}")
    for given, wanted in (*pairs, *((inputs, operands) for inputs, _ in sides)):
        demand(_listed(given) == _listed(wanted), f"it passes on {_listed(given)} in place of {_listed(wanted)}")


def _listed(tensors: Sequence[Tensor]) -> str:
    return ", ".join(map(str, tensors)) or "nothing"
