"""Runs the graph of a `.pt2` by calling PyTorch's operators one after another.

`torch.export.load` unpickles, evaluates text, loads libraries and writes the file's names into Python source, so it
never sees the file. Here a name is only ever a key, and a node can call nothing but what `torch_operators` gives. The
graph is read from its JSON without the importer's help, so that PyTorch stays an independent reference.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch._export.serde import serialize as codes

from crosskern.errors import InputError
from crosskern.importers.torch.archive import Archive, Json
from crosskern.runtimes.torch_fallbacks import run_watched
from crosskern.runtimes.torch_operators import operator_named

_POSITIONAL, _KEYWORD = 1, 2  # how a node gives an argument
_ENUMERATIONS = {
    "layout": codes._SERIALIZE_TO_TORCH_LAYOUT,
    "memory_format": codes._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    "scalar_type": codes._SERIALIZE_TO_TORCH_DTYPE,
}


@dataclass(frozen=True)
class _Name:
    """An argument that an input or an earlier node gives."""

    text: str


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]
    reads: frozenset[str]
    outputs: list[str | None]

    @cached_property
    def _variable(self) -> list[int]:
        """The arguments that are not constant. Only these cost time in a run, which a benchmark would count."""
        return [position for position, argument in enumerate(self.arguments) if any(_names([argument]))]

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Any]:
        arguments = self.arguments.copy()
        for position in self._variable:
            arguments[position] = _filled(arguments[position], values)
        keywords = {key: _filled(value, values) for key, value in self.keywords.items()}
        results = _leaves(self.function(*arguments, **keywords))
        return {name: result for name, result in zip(self.outputs, results, strict=False) if name}


class ExportedGraph:
    """A graph that is called with a value for each input, like one of PyTorch's graph modules."""

    def __init__(self, graph: Json, device: Any) -> None:
        self._device = device
        self.inputs = _names([self._argument(item) for item in graph["inputs"]])
        self._steps = [self._step(node) for node in graph["nodes"]]
        self._results = [self._argument(item) for item in graph["outputs"]]
        self._is_single = graph.get("is_single_tensor_return", False)
        self.outputs = [x.text if isinstance(x, _Name) else None for x in self._results]
        self.names = {*self.inputs, *(name for step in self._steps for name in step.outputs)}
        self._last_read_by: list[list[str]] = [[] for _ in self._steps]
        last = {name: number for number, step in enumerate(self._steps) for name in step.reads}
        for name in last.keys() - set(_names(self._results)):
            self._last_read_by[last[name]].append(name)

    def __call__(self, *inputs: Any) -> Any:
        values = {name: value for name, value in zip(self.inputs, inputs, strict=True) if name}
        for step, finished in zip(self._steps, self._last_read_by, strict=True):
            values |= step(values)
            for name in finished:
                del values[name]
        results = _filled(self._results, values)
        return results[0] if self._is_single else tuple(results)

    def constant_outputs(self) -> dict[int, Any]:
        return {position: x for position, x in enumerate(self._results) if not isinstance(x, _Name)}

    def walk(self, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yields each value that can be computed from `given`, as soon as it exists. Given values are kept."""
        values = dict(given)
        yield from given.items()
        for step in self._steps:
            if step.reads <= values.keys() and not _are_all_given(step.outputs, given):
                results = {name: value for name, value in step(values).items() if name not in given}
                values |= results
                yield from results.items()

    def _step(self, node: Json) -> _Step:
        function, arguments, keywords = operator_named(node["target"]), [], {}
        unstated = _KEYWORD if isinstance(function, torch._ops.OpOverload) else _POSITIONAL
        for item in node["inputs"]:
            value = self._device if item["name"] == "device" else self._argument(item["arg"])
            if (item.get("kind") or unstated) == _POSITIONAL:
                arguments.append(value)
            elif item["name"].isidentifier():  # an operator that traces its body writes these into Python source
                keywords[item["name"]] = value
            else:
                raise InputError(f"{item['name']!r} is not the name of an argument; export the model again")
        reads = frozenset(filter(None, _names([*arguments, *keywords.values()])))
        if self._device.type != "cpu":
            function = partial(_on_device_only, node["target"].removeprefix("torch.ops."), function)
        return _Step(function, arguments, keywords, reads, _names([self._argument(item) for item in node["outputs"]]))

    def _argument(self, union: Json) -> Any:
        ((kind, value),) = union.items()
        match kind := kind.removeprefix("as_"):
            case "none":
                return None
            case "bool" | "bools" | "int" | "ints" | "int_lists" | "string" | "strings":
                return value
            case "float" | "floats" | "float_lists":
                return _each(float, value)  # infinities and NaN are text
            case "complex":
                return complex(float(value["real"]), float(value["imag"]))
            case "name":
                return _Name(value)
            case "tensor" | "tensors" | "nested_tensors":
                return _each(lambda tensor: _Name(tensor["name"]), value)
            case "sym_int" | "sym_ints" | "sym_float" | "sym_floats" | "sym_bool" | "sym_bools":
                return _each(self._argument, value)
            case "optional_tensor" | "optional_tensors":
                return _each(self._argument, value)
            case "string_to_argument":
                return {key: self._argument(item) for key, item in value.items()}
            case "layout" | "memory_format" | "scalar_type":
                return _ENUMERATIONS[kind][value]
            case "device":
                return self._device
            case "graph":
                return ExportedGraph(value["graph"], self._device)
            case "operator":
                return operator_named(value)
        raise InputError(f"it has an argument of the kind {kind}, which is not loaded; export it with plain tensors")


def _on_device_only(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result, fallback = run_watched(name, [arguments, keywords], lambda: function(*arguments, **keywords))
    if fallback:
        raise InputError(
            f"{name} ran on the CPU and not on the device: {fallback}. "
            "Replace it in the model, or cut it off with --input or --output"
        )
    return result


def stored_tensors(archive: Archive, device: Any) -> dict[str, Any]:
    """The parameters, buffers and constants, by their names in the graph. They share memory as they did."""
    storages: dict[str, Any] = {}
    tensors = {}
    for union in archive.program["graph_module"]["signature"]["input_specs"]:
        ((kind, spec),) = union.items()
        if kind in ("user_input", "constant_input", "token"):
            continue
        stored = archive.tensors[spec[f"{kind}_name"]]
        if stored.fault:
            raise InputError(stored.fault)
        if stored.record not in storages:
            data = bytearray(archive.records[stored.record]) or bytearray(1)  # PyTorch takes no empty buffer
            storages[stored.record] = torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True).untyped_storage()
        sizes, strides = ([n["as_int"] for n in stored.meta[key]] for key in ("sizes", "strides"))
        tensor = torch.empty(0, dtype=_ENUMERATIONS["scalar_type"][stored.meta["dtype"]], device=device)
        tensor.set_(storages[stored.record], stored.meta["storage_offset"]["as_int"], sizes, strides)
        # Some operators choose their kernel by this flag, and with it their last bits.
        tensors[spec["arg"]["name"]] = tensor.requires_grad_(stored.meta["requires_grad"])
    return tensors


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    return [_each(function, item) for item in value] if isinstance(value, list) else function(value)


def _filled(value: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_filled(item, values) for item in value]
    return values[value.text] if isinstance(value, _Name) else value


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]


def _names(values: list[Any]) -> list[str | None]:
    """The names of the leaves, with None for each constant."""
    return [x.text if isinstance(x, _Name) else None for x in _leaves(values)]


def _are_all_given(outputs: list[str | None], given: Collection[str]) -> bool:
    return any(outputs) and all(name in given for name in filter(None, outputs))
