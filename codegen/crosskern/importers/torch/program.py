"""An exported program as a flat list of calls. The graphs inside wrappers and branches are spliced in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.torch.archive import Archive, Json, Stored, element_type
from crosskern.importers.torch.sizes import Constraints, Size, symbols_of, value_of
from crosskern.ir.dtypes import FLOAT16, FLOAT32, DType, Shape

# The arguments that follow a loop's graphs.
LOOPS = {
    "higher_order.while_loop": ("carried", "others"),
    "higher_order.scan": ("carried", "sequences", "others"),
    "higher_order.map_impl": ("sequences", "others"),
}
RENAMED = {"self": "x", "input": "x", "from": "start"}


@dataclass(frozen=True)
class Ref:
    """An argument that an input or an earlier call gives."""

    name: str
    is_tensor: bool = True  # or else a number


@dataclass(frozen=True)
class Meta:
    """The type and the memory layout that PyTorch recorded for a tensor while it traced."""

    dtype: DType
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    device: str

    @property
    def is_contiguous(self) -> bool:
        """Whether the strides are dense, both for small values of the symbols and for large ones."""
        symbols = symbols_of(" ".join(map(str, (*self.sizes, *self.strides))))
        for first in (3, 100_003):
            values = {symbol: first + n for n, symbol in enumerate(symbols)}
            try:
                sizes, strides = ([value_of(n, values) for n in part] for part in (self.sizes, self.strides))
            except (ArithmeticError, LookupError, ValueError):
                return False
            if any(sizes[a] != 1 and stride != math.prod(sizes[a + 1 :]) for a, stride in enumerate(strides)):
                return False
        return True


@dataclass(frozen=True)
class Branch:
    """Where a call lies: in the outermost graph, or in a branch of a `cond`."""

    scope: str = ""  # how the names in it start
    conditions: tuple[tuple[Ref | bool, bool], ...] = ()  # of each `cond` around it, with the value that leads to it


@dataclass(frozen=True)
class Call:
    name: str
    op: str  # without its overload, as in `aten.add_`
    arguments: Mapping[str, Any]
    outputs: tuple[str, ...]
    keywords: tuple[str, ...] = ()  # the arguments that were given by name
    branch: Branch = field(default_factory=Branch)
    only_asserts: bool = False  # it is an assertion, or gives a number that only assertions read
    bodies: tuple["Program", ...] = ()  # of a loop

    @property
    def refs(self) -> list[Ref]:
        return list(refs_in(list(self.arguments.values())))

    @property
    def conditions(self) -> list[Ref]:
        return list(refs_in([condition for condition, _ in self.branch.conditions]))


def refs_in(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    for item in value if isinstance(value, list) else ():
        yield from refs_in(item)


@dataclass
class Program:
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    weights: dict[str, Stored] = field(default_factory=dict)
    # What a functional graph returns for a weight that it changes.
    updates: dict[str, str] = field(default_factory=dict)
    example_shapes: dict[str, Shape] = field(default_factory=dict)  # of the inputs that it was traced with
    calls: list[Call] = field(default_factory=list)
    metas: dict[str, Meta] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    constraints: Constraints = field(init=False)


def parse(archive: Archive) -> Program:
    module, program = archive.program["graph_module"], Program()
    program.conditions += archive.program.get("guards_code", [])
    _splice(program, module["graph"], "", {}, Branch())
    constants, holders = {}, {}
    for kind, spec in map(_variant, module["signature"]["input_specs"]):
        if kind == "constant_input":
            constants[spec["name"]] = _argument(spec["value"], "", {})
        elif kind == "user_input":
            if not isinstance(ref := _argument(spec["arg"], "", {}), Ref):
                continue
            if not ref.is_tensor:
                raise InputError(f"its input {ref.name!r} is a dynamic number; export it as a constant or a tensor")
            program.inputs.append(ref.name)
            if (shape := _traced_shape(module["graph"]["tensor_values"][ref.name]["sizes"])) is not None:
                program.example_shapes[ref.name] = shape
        elif kind != "token":
            holders[spec[f"{kind}_name"]] = spec["arg"]["name"]
            program.weights[spec["arg"]["name"]] = archive.tensors[spec[f"{kind}_name"]]
    for position, (kind, spec) in enumerate(map(_variant, module["signature"]["output_specs"])):
        if kind in ("buffer_mutation", "parameter_mutation"):
            program.updates[holders[spec[kind.replace("mutation", "name")]]] = spec["arg"]["name"]
        elif kind == "user_output":
            if isinstance(value := _argument(spec["arg"], "", {}), Ref):
                program.outputs.append(value.name)
            elif isinstance(value, int | float):
                program.outputs.append(name := f"output.{position}")
                program.calls.append(Call(name, "number", {"x": value}, (name,)))
        elif kind not in ("user_input_mutation", "token"):
            raise InputError(f"it is a training graph, with a {kind}; export the model for inference")
    program.calls = _marked(program.calls, program.outputs)
    ranges = {name: (r["min_val"], r["max_val"]) for name, r in archive.program["range_constraints"].items()}
    sizes = {name: program.metas[name].sizes for name in program.inputs}
    program.constraints = Constraints(sizes, constants, ranges, program.conditions)
    return program


def _variant(union: Json) -> tuple[str, Json]:
    ((kind, value),) = union.items()
    return kind, value


def _size(union: Json) -> Size:
    kind, value = _variant(union)
    return str(value["expr_str"]) if kind == "as_expr" else int(value)


def _traced_shape(sizes: Sequence[Json]) -> Shape | None:
    hints = [size["as_expr"].get("hint") or {} if "as_expr" in size else size for size in sizes]
    return tuple(int(hint["as_int"]) for hint in hints) if all("as_int" in hint for hint in hints) else None


def _argument(union: Json, scope: str, given: Mapping[str, Any]) -> Any:
    """Decodes an argument. `given` has the values of an inner graph's inputs."""

    def named(name: str, is_tensor: bool = True) -> Any:
        return given[name] if name in given else Ref(scope + name, is_tensor)

    kind, value = _variant(union)
    match kind.removeprefix("as_"):
        case "none":
            return None
        case "name":
            return named(value, is_tensor=False)
        case "tensor" | "custom_obj":
            return named(value["name"])
        case "tensors":
            return [named(item["name"]) for item in value]
        case "sym_int" | "sym_float" | "sym_bool" | "optional_tensor":
            return _argument(value, scope, given)
        case "sym_ints" | "sym_floats" | "sym_bools" | "optional_tensors":
            return [_argument(item, scope, given) for item in value]
        case "float":  # infinities and NaN are text
            return float(value)
        case "floats":
            return [float(item) for item in value]
        case "complex":
            return complex(float(value["real"]), float(value["imag"]))
        case "scalar_type":
            return element_type(value)
    return value


def _splice(program: Program, graph: Json, scope: str, given: Mapping[str, Any], branch: Branch) -> list[Any]:
    """Adds the graph's calls, with `scope` before each name, and gives its results."""
    for name, meta in graph["tensor_values"].items():
        sizes, strides = (tuple(map(_size, meta[key])) for key in ("sizes", "strides"))
        offset, device = _size(meta["storage_offset"]), str(meta["device"])
        program.metas[scope + name] = Meta(element_type(meta["dtype"]), sizes, strides, offset, device)
    for number, node in enumerate(graph["nodes"]):
        target = node["target"]
        values = [_argument(item["arg"], scope, given) for item in node["inputs"]]
        if target.startswith("torch.ops.higher_order.auto_functionalized"):  # around a custom operator that writes
            target = values[0]
        op = ".".join(target.split(".")[2:4]) if target.startswith("torch.ops.") else target
        results = _flat([_argument(item, scope, {}) for item in node["outputs"]])
        outputs = tuple(ref.name if isinstance(ref, Ref) else "" for ref in results)
        name = scope + (node.get("name") or f"node_{number}")
        if op == "aten._assert_scalar" and not branch.scope and (formula := _on_shapes(graph, values[0], scope)):
            program.conditions.append(formula)
        elif op == "higher_order.cond":
            condition, *bodies, operands = values
            sides = [
                Branch(f"{name}/{side}/", (*branch.conditions, (condition, side == "true")))
                for side in ("true", "false")
            ]
            ends = [_inline(program, body, operands, x.scope, x) for body, x in zip(bodies, sides, strict=True)]
            for output, *pair in zip(outputs, *ends, strict=True):
                program.calls.append(Call(output, "cond", {"condition": condition, "results": pair}, (output,)))
        elif op in LOOPS:
            count = len(values) - len(LOOPS[op])
            bodies = [_body(body, f"{name}/{n}/") for n, body in enumerate(values[:count])]
            arguments = dict(zip(LOOPS[op], values[count:], strict=True))
            program.calls.append(Call(name, op, arguments, outputs, (), branch, bodies=tuple(bodies)))
        elif op == "higher_order.out_dtype":
            arguments = {"operator": values[0], "dtype": values[1], "operands": values[2:]}
            program.calls.append(Call(name, op, arguments, outputs, (), branch))
        elif (start := _body_position(op, values)) is not None:
            ends = _inline(program, values[start], values[start + 1 :], f"{name}/", branch)
            for output, end in zip(outputs, ends, strict=False):
                if output:
                    inner = "aten.alias" if isinstance(end, Ref) and end.is_tensor else "number"
                    program.calls.append(Call(output, inner, {"x": end}, (output,), (), branch))
        else:
            names = [item["name"] or str(n) for n, item in enumerate(node["inputs"])]
            if sum(RENAMED.get(own, own) == "x" for own in names) < 2:  # a custom operator may have several
                names = [RENAMED.get(own, own) for own in names]
            keywords = tuple(key for key, item in zip(names, node["inputs"], strict=True) if item.get("kind") == 2)
            program.calls.append(Call(name, op, dict(zip(names, values, strict=True)), outputs, keywords, branch))
        if op == "quantized_decomposed.choose_qparams_per_token":  # traced as float64 and int64, which it never gives
            dtype = source if (source := program.metas[values[0].name].dtype) != FLOAT16 else FLOAT32
            program.metas |= {x: replace(program.metas[x], dtype=dtype) for x in outputs if x in program.metas}
    return [_argument(item, scope, given) for item in graph["outputs"]]


def _body(body: Json, scope: str) -> Program:
    program = Program()
    inputs = (_argument(item, scope, {}) for item in body["graph"]["inputs"])
    program.inputs = [ref.name if isinstance(ref, Ref) else "" for ref in inputs]
    for position, end in enumerate(_flat(_splice(program, body["graph"], scope, {}, Branch(scope)))):
        program.outputs.append(name := f"{scope}output.{position}")
        inner = "aten.alias" if isinstance(end, Ref) and end.is_tensor else "number"
        program.calls.append(Call(name, inner, {"x": end}, (name,)))
    program.calls = _marked(program.calls, program.outputs)
    return program


def _on_shapes(graph: Json, condition: Any, scope: str) -> str:
    """The formula of a condition that follows from the inputs' shapes, whose symbols are s0, s1 and so on."""
    stated = graph["sym_bool_values"].get(condition.name.removeprefix(scope)) if isinstance(condition, Ref) else None
    formula = _size(stated) if stated else None
    return formula if isinstance(formula, str) and all(x.startswith("s") for x in symbols_of(formula)) else ""


def _marked(calls: Sequence[Call], results: Sequence[str]) -> list[Call]:
    """Sets `only_asserts` on the calls that give a number that nothing but assertions read."""
    needed, marked = set(results), []
    for call in reversed(calls):
        only_asserts = (
            needed.isdisjoint(call.outputs)
            and not (any(call.outputs) and call.op.startswith("aten."))
            and not call.bodies
        )
        if not only_asserts:
            needed.update(ref.name for ref in call.refs)
        marked.append(replace(call, only_asserts=only_asserts))
    return marked[::-1]


def _body_position(op: str, values: Sequence[Any]) -> int | None:
    """Finds the graph among the arguments of a wrapper that changes no value, as an active autocast would."""
    if op == "higher_order.wrap_with_autocast" and not values[2]:
        return 4
    return 1 if op == "higher_order.wrap_with_set_grad_enabled" else None


def _inline(program: Program, body: Json, operands: Sequence[Any], scope: str, branch: Branch) -> list[Any]:
    inputs = [_argument(item, "", {}) for item in body["graph"]["inputs"]]
    given = {ref.name: value for ref, value in zip(inputs, operands, strict=True) if isinstance(ref, Ref)}
    return _splice(program, body["graph"], scope, given, branch)


def _flat(values: Sequence[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]
