"""Loads a GraphDef or a SavedModel as a TensorFlow function.

A graph can hold operators that write files, use the network or call Python. So TensorFlow is given a new graph, which
has only the nodes and functions that must run, and each is checked as it is copied there.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.python.framework import op_def_registry

from crosskern.errors import InputError
from crosskern.importers.tensorflow.layers import full_name
from crosskern.importers.tensorflow.saved_model import served_graph
from crosskern.ir.traversal import postorder
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.tensorflow_operators import is_contained

v1 = tensorflow.compat.v1

# The operators by which a SavedModel reads its own files. Each has the position of its path among its inputs, and a
# pattern for the part of that path which is replaced by this one, in the model's folder. `\C` is any byte.
_OWN_FILES = {
    "RestoreV2": (0, rb"^\C*$", "variables/variables"),
    **dict.fromkeys(("InitializeTableFromTextFile", "InitializeTableFromTextFileV2"), (1, rb"^(\C*/)?", "assets/")),
}


def graph_function(request: RuntimeRequest) -> Callable[..., Any]:
    if served := served_graph(request.model):
        meta, folder = v1.MetaGraphDef.FromString(served.SerializeToString()), request.model.parent.absolute()
    else:
        meta, folder = v1.MetaGraphDef(graph_def=v1.GraphDef.FromString(request.model.read_bytes())), None
    starts = list(filter(None, (meta.saver_def.restore_op_name, _initialiser(meta))))
    fed = {x.name: f"crosskern/input_{n}:0" for n, x in enumerate(request.inputs)}
    fetches = [fed.get(name, name) for name in request.outputs]
    part = _needed_part(meta.graph_def, [*request.outputs, *starts], fed, folder)
    for x in request.inputs:
        placeholder = part.node.add(name=_owner(fed[x.name]), op="Placeholder")
        placeholder.attr["dtype"].type = tensorflow.as_dtype(x.dtype).as_datatype_enum
        placeholder.attr["shape"].shape.CopyFrom(tensorflow.TensorShape(x.shape).as_proto())
    with v1.Graph().as_default() as graph:
        v1.import_graph_def(part, name="")
    # With -1, operators run on the caller's thread.
    settings = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
    session, kept = v1.Session(graph=graph, config=settings), {node.name for node in part.node}
    paths = {name: path for name, path in _paths(meta) if _owner(name) in kept}
    for start in starts:
        session.run(start, paths)
    return session.make_callable(fetches, list(fed.values()))  # type: ignore[no-any-return]


def _initialiser(meta: Any) -> str:
    """The node that fills a SavedModel's tables, if it has one."""
    names = [x.name for x in meta.signature_def["__saved_model_init_op"].outputs.values()]
    for collection in ("saved_model_main_op", "legacy_init_op"):
        names += meta.collection_def[collection].node_list.value
    return str(names[0]) if names else ""


def _paths(meta: Any) -> Iterator[tuple[str, str]]:
    """The file names that a SavedModel's loader feeds. The nodes that `_confine` adds put the folders in."""
    yield meta.saver_def.filename_tensor_name, ""
    packed = meta.collection_def["saved_model_assets"].any_list.value
    for asset in meta.asset_file_def or [AssetFileDef.FromString(item.value) for item in packed]:
        yield asset.tensor_info.name, asset.filename


def _owner(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def _needed_part(graph: Any, wanted: Sequence[str], fed: Mapping[str, str], folder: Path | None) -> Any:
    """Copies what the wanted tensors need. `fed` maps inputs to placeholders. Only a SavedModel has a `folder`."""
    nodes = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}

    def source(tensor: str) -> str:
        if not tensor.startswith("^"):
            return fed.get(full_name(tensor), tensor)
        return f"^{_owner(fed.get(full_name(tensor[1:]), tensor))}"

    def producers(tensors: Sequence[str]) -> list[str]:
        return [name for name in map(_owner, map(source, tensors)) if name in nodes]

    def callees(callers: Sequence[Any]) -> list[str]:
        names = [name for node in callers for name in _functions_among(node.attr)]
        if lacking := [name for name in names if name not in functions]:
            raise InputError(f"it calls the function {lacking[0]!r}, which it does not have; export it again")
        return [*names, *(node.op for node in callers if node.op in functions)]

    part = v1.GraphDef(versions=graph.versions)
    part.node.extend(nodes[name] for name in postorder(producers(wanted), lambda name: producers(nodes[name].input)))
    for node in part.node:
        node.input[:] = [source(tensor) for tensor in node.input]
    for name in postorder(callees(part.node), lambda name: callees(functions[name].node_def)):
        part.library.function.append(functions[name])
    _confine(part.node, "{}:0", functions, folder)
    for function in part.library.function:
        _confine(function.node_def, "{}:output:0", functions, folder)
    return part


def _functions_among(attributes: Any) -> Iterator[str]:
    for value in attributes.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield from filter(None, [function.name])
            yield from _functions_among(function.attr)


def _confine(nodes: Any, tensor_form: str, functions: Mapping[str, Any], folder: Path | None) -> None:
    """Refuses what could reach outside, and makes a node that reads one of the model's own files read only those."""
    for node in list(nodes):
        # The nodes that it should lie beside may have been left out, and there is only one device.
        node.attr.pop("_class", None)
        node.ClearField("device")
        if node.op in _OWN_FILES and folder:
            position, pattern, start = _OWN_FILES[node.op]
            path = nodes.add(name=f"{node.name}/own_file", op="StaticRegexReplace", input=[node.input[position]])
            path.attr["pattern"].s, path.attr["replace_global"].b = pattern, False
            path.attr["rewrite"].s = os.fsencode(f"{folder}/{start}").replace(b"\\", b"\\\\")
            node.input[position] = tensor_form.format(path.name)
        elif not is_contained(node) and (node.op not in functions or op_def_registry.get(node.op)):
            raise InputError(
                f"its node {node.name!r} ({node.op}) could run code or reach files or the network, "
                "and so is never run; cut it off with --input or --output, or export the model without it"
            )
