"""Arm's converters write blocks that read the tensors around them. Here those become operands."""

from dataclasses import replace
from functools import cache

from crosskern.importers.tosa.schema import Block, File, Operator, Tensor


def closed(file: File) -> File:
    """With only the blocks that can run, of which none may run itself. What is not declared is left as it is."""
    blocks: dict[str, Block] = {}

    @cache
    def free(name: str) -> frozenset[str]:
        block = file.blocks[name]
        inner = (x for op in block.operators for other in op.blocks if other in file.blocks for x in free(other))
        return frozenset({*block.outputs, *inner, *(x for op in block.operators for x in op.inputs)} - {*block.tensors})

    def close(block: Block) -> Block:
        tensors = dict(block.tensors)
        operators = [passing(op, tensors) if {*op.blocks} <= file.blocks.keys() else op for op in block.operators]
        blocks[block.name] = replace(block, operators=tuple(operators), tensors=tensors)
        return blocks[block.name]

    def passing(op: Operator, tensors: dict[str, Tensor]) -> Operator:
        """A loop carries them from step to step. One that an inner block hides goes by another name there."""
        names = sorted({x for inner in op.blocks for x in free(inner) if x in tensors and not tensors[x].is_variable})
        attributes, suffix = dict(op.attributes), f" in {op.title}" * bool(names)
        for key in (key for key in attributes if key.endswith("_graph")):
            inner = file.blocks[attributes[key]]
            added = {name + suffix * (name in inner.tensors): tensors[name] for name in names}
            outputs = (*inner.outputs, *(added if key == "body_graph" else ()))
            attributes[key] = name = inner.name + suffix
            if name not in blocks:
                close(Block(name, inner.operators, {**inner.tensors, **added}, (*inner.inputs, *added), outputs))
        ends = {name + suffix: replace(tensors[name], name=name + suffix) for name in names if op.name == "WHILE_LOOP"}
        tensors.update(ends)
        return Operator(op.name, (*op.inputs, *names), (*op.outputs, *ends), attributes)

    return File(file.version, close(file.main), blocks)
