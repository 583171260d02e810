"""A ZipMap makes a map for each row of scores. crosskern gives the scores themselves, under the same name."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from crosskern.errors import InputError
from crosskern.ir.graph import Node

_LABELS_SHOWN = 8


def zip_map(x: Node, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Node:
    if (count := len(classlabels_int64s or classlabels_strings)) != x.shape[-1]:
        raise InputError(f"it has {count} labels for {x.shape[-1]} scores; export the model without its ZipMap")
    return x


def unzipped(graph: Any, path: Path) -> set[str]:
    """Names the tensors that the model declares as maps, and tells the user of those that are outputs."""
    makers = {}
    for node in graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap"):
            makers[node.output[0]] = node
        elif makers and node.op_type == "Identity" and node.input[0] in makers:
            makers[node.output[0]] = makers[node.input[0]]
    for output in graph.output:
        if (maker := makers.get(output.name)) is not None:
            labels = [x for entry in maker.attribute for x in (*entry.ints, *map(bytes.decode, entry.strings))]
            shown = ", ".join(map(repr, labels[:_LABELS_SHOWN])) + (", ..." if labels[_LABELS_SHOWN:] else "")
            _say_once(
                f"{path.name}: the output {output.name!r} is the tensor before its ZipMap, {maker.input[0]!r}, "
                f"with a column for each of the labels {shown}"
            )
    return set(makers)


@cache
def _say_once(note: str) -> None:
    logging.getLogger("crosskern").warning("note: %s", note)
