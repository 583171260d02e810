"""Words the refusal of a model: every problem on a short line, and then the options that get round them."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

from crosskern.errors import Cause, Interface, NotSupported, Refusal
from crosskern.importers.attempts import Attempt, shape_text
from crosskern.importers.bodies import MissingConverter
from crosskern.importers.conversion import InvalidLayer, Problem, static_problems
from crosskern.importers.custom import is_custom, registered_names
from crosskern.importers.cuts import Options, cut_after, cut_before, input_options
from crosskern.importers.model import Declared, Layer
from crosskern.importers.selection import Inputs
from crosskern.ops.basic import NotKnown

# These bound a message, however large the model is.
_MAX_NAME = 48  # characters of a layer's name
_MAX_LINE = 360  # characters of a line that gives a reason
_MAX_LINES = 30  # in one list
_MAX_REASONS = 3  # for one operator
_MAX_OPTIONS = 20_000  # characters; they are never shortened, since they must work when pasted
_WIDTH = 100  # at which options are wrapped

# By the start of an operator's name. The first that fits is given.
_ADVICE = {
    ("com.microsoft.nchwc.", "com.microsoft.NhwcFusedConv", "com.ms.internal.nhwc."): (
        "ONNX Runtime's highest level of optimisation has laid the weights out for one processor, in a way that the\n"
        "file does not record. Use the original model, or optimise that again with graph_optimization_level set to\n"
        "GraphOptimizationLevel.ORT_ENABLE_EXTENDED."
    ),
    ("com.microsoft.",): (
        "The com.microsoft operators are ONNX Runtime's own. If one of its tools put these in, use the model from\n"
        "before that step."
    ),
}
_CUSTOM_ADVICE = (
    "A custom operator can be registered with crosskern.operator, as a few lines of NumPy or as a C function.\n"
    "Name its file with {}; docs/custom-operators.md has examples."
)


class NeedsBinding(Refusal):
    """Binding `inputs` would mend a layer, since their values decide a shape."""

    inputs: Sequence[str] = ()


def refusal(failed: Attempt, pins: Inputs) -> Refusal:
    """The error for an attempt that failed, with the first problem's error as its cause."""
    conversion = failed.conversion
    problems = _distinct([*conversion.problems, *static_problems(conversion.skipped, conversion.tensors)])
    problems.sort(key=lambda problem: _kind(problem) != "operator")
    cuts: dict[str, Options | None] = {}
    if any(_kind(problem) != "operands" and not problem.bindable for problem in problems):
        refused = {problem.layers[0] for problem in problems if problem.layers and not problem.bindable}
        cuts = {"before": cut_before(failed, refused, pins), "after": cut_after(failed, refused, pins)}
    wordings = {interface: _message(failed, problems, cuts, interface) for interface in get_args(Interface)}
    causes = [Cause(problem.layers[-1].op if problem.layers else "", _kind(problem)) for problem in problems]
    error = Refusal(wordings["command"], causes, wordings)
    # Only the first layer's, since the later ones may need less once these are bound.
    if bindable := next((problem.bindable for problem in problems if problem.bindable), ()):
        error = NeedsBinding(wordings["command"], causes, wordings)
        error.inputs = bindable
    error.__cause__ = problems[0].error if problems else None
    return error


def _kind(problem: Problem) -> Literal["operator", "setting", "not constant", "operands"]:
    match problem.error:
        case MissingConverter():
            return "operator"
        case NotSupported():
            return "setting"
        case NotKnown():
            return "not constant"
    return "operands"


def _distinct(problems: Iterable[Problem]) -> list[Problem]:
    """Converting and inspecting a layer may find the same problem."""
    found: dict[object, Problem] = {}
    for problem in problems:
        found.setdefault((*((layer.name, layer.op) for layer in problem.layers), str(problem.error)), problem)
    return list(found.values())


def _message(
    failed: Attempt, problems: Sequence[Problem], cuts: Mapping[str, Options | None], interface: Interface
) -> str:
    operators = [problem for problem in problems if _kind(problem) == "operator"]
    others = [problem for problem in problems if _kind(problem) != "operator"]
    sections = {
        "unsupported operators": _operator_lines(operators),
        "layers that cannot be converted": _reason_lines(others, interface),
        "inputs that cannot be used": _limited(list(dict.fromkeys(map(str, failed.input_errors))), "inputs"),
        "inputs that need a shape": _dynamic_lines(failed.dynamic),
    }
    sections = {heading: lines for heading, lines in sections.items() if lines}
    path, lines = failed.conversion.selection.model.path, []
    if not operators and sum(map(len, sections.values())) == 1:
        ((line,),) = sections.values()
        lines.append(f"{path}: {line}")
    else:
        for heading, items in sections.items():
            lines.append(f"It also has {heading}:" if lines else f"{path} has {heading}:")
            lines += [f"  {item}" for item in items]
    if len(failed.dynamic) == 1:
        lines[-1] += f"; pin it{_pinning(failed, interface)}"
    elif failed.dynamic:
        lines.append(f"Pin them{_pinning(failed, interface)}")
    names = [problem.layers[-1].op for problem in operators]
    lines += [text for starts, text in _ADVICE.items() if any(name.startswith(starts) for name in names)][:1]
    if any(is_custom(path, name) for name in names):
        lines.append(_CUSTOM_ADVICE.format("plugin=FILE" if interface == "python" else "--plugin FILE"))
        if registered := registered_names(failed.conversion.selection.model):  # one may be misspelt
            lines.append(_shortened(f"These are registered for this format: {', '.join(registered)}.", _MAX_LINE))
    if cuts:
        lines += _cut_lines(cuts, interface)
    suggested = [Options(input_options(failed, failed.dynamic)), *filter(None, cuts.values())]
    if interface != "suite" and any(None in options.inputs.values() for options in suggested):
        lines.append("The model does not say how many axes that tensor has. Write its extents in place of SHAPE.")
    return "\n".join(lines)


def _operator_lines(problems: Sequence[Problem]) -> list[str]:
    by_operator: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        by_operator[problem.layers[-1].op].append(problem)
    lines = []
    for op, group in sorted(by_operator.items()):
        examples = [_place(problem.layers) for problem in group[:2]]
        if len(group) > len(examples):
            examples.append("...")
        lines.append(f"{op}: {', '.join(examples)} ({_counted(len(group), 'layer')})")
    return _limited(lines, "operators")


def _reason_lines(problems: Sequence[Problem], interface: Interface) -> list[str]:
    by_operator: dict[str, dict[str, list[Problem]]] = defaultdict(lambda: defaultdict(list))
    for problem in problems:
        by_operator[problem.layers[-1].op if problem.layers else ""][_reason(problem, interface)].append(problem)
    lines = []
    for op, by_reason in by_operator.items():
        groups = list(by_reason.values())
        for group in groups[:_MAX_REASONS]:
            count = f" ({len(group)} layers)" if len(group) > 1 else ""
            lines.append(_described(group[0], interface) + count)
        if rest := sum(map(len, groups[_MAX_REASONS:])):
            lines.append(f"{op or 'outputs'}: {rest} more, for other reasons")
    return _limited(lines, "reasons")


def _dynamic_lines(dynamic: Mapping[str, Declared]) -> list[str]:
    by_shape: dict[str, list[str]] = defaultdict(list)
    for name, declared in dynamic.items():
        text = "unknown" if declared.shape is None else f"{shape_text(declared.shape)}, which is dynamic"
        by_shape[text].append(_quoted(name))
    lines = []
    for text, (first, *others) in by_shape.items():
        rest = f" and {others[0] if len(others) == 1 else f'{len(others)} more'}" if others else ""
        lines.append(f"the shape of input {first}{rest} is {text}")
    return _limited(lines, "shapes")


def _pinning(failed: Attempt, interface: Interface) -> str:
    """The rest of a sentence that starts with "Pin them"."""
    if interface == "suite":
        return " by adding a case, whose arrays give the shapes"
    options = Options(input_options(failed, failed.dynamic))
    text = f", for example with{_spelled(options, interface)}"
    if misfits := failed.conversion.misfits:
        text += "\nNo sizes that were tried suit the model, so put in those that it was made for. With these,\n  "
        text += _shortened(_described(misfits[0], interface), _MAX_LINE)
    shapes = (x.shape or () for x in failed.dynamic.values())
    if not failed.dynamic.keys().isdisjoint(failed.conversion.selection.state):
        text += "\nA state that grows needs the bounds of its dimension instead, from 0."
    if names := [n for shape in shapes for n in shape if isinstance(n, str) and n.isidentifier()]:
        example = f"dims={{{names[-1]!r}: (1, 256)}}" if interface == "python" else f"--dim {names[-1]}=1..256"
        text += f"\nOne build can also serve every size within bounds, as with {example}."
    return text


def _cut_lines(cuts: Mapping[str, Options | None], interface: Interface) -> list[str]:
    found = {side: options for side, options in cuts.items() if options}
    if not found:
        return ["Replace those layers in the model: no single cut of the graph before or after them was found to work."]
    lines = ["Cut them off, or replace them in the model."]
    return lines + [f"  To keep what comes {side} them:{_spelled(found[side], interface)}" for side in found]


def _spelled(options: Options, interface: Interface) -> str:
    """The options in an interface's syntax: after a space if they are short, and otherwise on lines of their own."""
    words = _SYNTAXES[interface](options)
    if sum(map(len, words)) > _MAX_OPTIONS:
        return f" options for {_counted(len(options.inputs) + len(options.outputs), 'tensor')}, too long to be shown"
    if len(text := " ".join(words)) <= _WIDTH // 2 and "\n" not in words:
        return f" {text}"
    rows = [""]
    for word in words:
        if word == "\n" or (rows[-1] and len(rows[-1]) + len(word) > _WIDTH):
            rows.append("")
        if word != "\n":
            rows[-1] += f" {word}"
    return (" \\" if interface == "command" else "").join(f"\n   {row}" for row in rows)


def _as_flags(options: Options) -> list[str]:
    shapes = {name: "SHAPE" if shape is None else "x".join(map(str, shape)) for name, shape in options.inputs.items()}
    inputs = [_flag("--input", f"{name}={shape}") for name, shape in shapes.items()]
    return [*inputs, *(_flag("--output", name) for name in options.outputs)]


def _flag(flag: str, value: str) -> str:
    return f"{flag} {shlex.quote(str(value))}"


def _as_settings(options: Options) -> list[str]:
    """A suite takes its shapes from its cases."""
    inputs = _bracketed("inputs = [", [json.dumps(str(name), ensure_ascii=False) for name in options.inputs], "]")
    outputs = _bracketed("outputs = [", [json.dumps(str(name), ensure_ascii=False) for name in options.outputs], "]")
    return [*inputs, "\n", *outputs] if inputs and outputs else inputs or outputs


def _as_keywords(options: Options) -> list[str]:
    shapes = [f"{name!r}: {'SHAPE' if shape is None else shape}" for name, shape in options.inputs.items()]
    inputs = _bracketed("inputs={", shapes, "}," if options.outputs else "}")
    return [*inputs, *_bracketed("outputs=[", list(map(repr, options.outputs)), "]")]


def _bracketed(opening: str, items: Sequence[str], closing: str) -> list[str]:
    """The words of a list with commas; none if it is empty."""
    if not items:
        return []
    words = [*(f"{item}," for item in items[:-1]), items[-1] + closing]
    return [opening + words[0], *words[1:]]


_SYNTAXES = {"command": _as_flags, "suite": _as_settings, "python": _as_keywords}


def _described(problem: Problem, interface: Interface) -> str:
    titles = [f"node {_quoted(layer.name)} ({layer.op})" for layer in problem.layers]
    if len(titles) > 3:
        titles[1:-1] = ["..."]
    if isinstance(problem.error, InvalidLayer):
        return f"{': '.join(titles)} {problem.error}"
    return ": ".join([*titles, _reason(problem, interface)])


def _reason(problem: Problem, interface: Interface) -> str:
    if not (names := problem.bindable):
        return str(problem.error)
    flags = " ".join(_flag("--bind", f"{name}=VALUE") for name in names)
    keyword = f"bind={{{', '.join(f'{name!r}: VALUE' for name in names)}}}"
    means = {"command": flags, "python": keyword, "suite": "a case that gives the values"}[interface]
    return f"{problem.error}; fix {'them' if names[1:] else 'that'} with {means}"


def _place(layers: Sequence[Layer]) -> str:
    name = _quoted(layers[-1].name)
    return f"{name} in {_quoted(layers[0].name)}" if len(layers) > 1 else name


def _limited(lines: Sequence[str], noun: str) -> list[str]:
    shown = [_shortened(line, _MAX_LINE) for line in lines[:_MAX_LINES]]
    return [*shown, f"and {len(lines) - len(shown)} more {noun}"] if len(lines) > len(shown) else shown


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _quoted(name: str) -> str:
    return repr(_shortened(str(name), _MAX_NAME))  # protobuf gives bytes for a name that is not UTF-8


def _shortened(text: str, length: int) -> str:
    half = (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]}...{text[-half:]}"
