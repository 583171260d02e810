"""The layout of a command's `--help`: the usual notation for arguments, and shared options under their own headings."""

from typing import Any

from typer.core import TyperCommand

_HEADINGS = {
    "Reports": "--junit --json --html --csv --trace",
    "Comparison": "--method --rtol --atol --max-incorrect --max-steps --max-ulps --min-cosine --max-norm-error "
    "--precision --top-k --max-error --strict",
    "Budgets": "--max-time-ms --max-arena --max-size --require-offload",
    "Pictures": "--resize --scale --mean --std --channels --layout",
    "The generator's switches": "--hard-quantize --threshold-skipping --fuse-qdq --winograd --optimize --threads",
    "Running": "--runner-option --board --boards --board-wait --timeout",
}
_HEADING_OF = {flag: heading for heading, flags in _HEADINGS.items() for flag in flags.split()}


class Command(TyperCommand):
    """Typer keeps the types of contexts, formatters and parameters private."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(one.metavar) for one in self.params if is_argument(one)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *_HEADINGS)}
        for one in self.get_params(ctx):
            heading = "Arguments" if is_argument(one) else _HEADING_OF.get(one.opts[-1], "Options")
            sections[heading].append((_spelling(one), _description(one)))
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _spelling(parameter: Any) -> str:
    if is_argument(parameter):
        return str(parameter.metavar)
    if parameter.secondary_opts:
        return str(parameter.secondary_opts[0].replace("--no-", "--[no-]"))
    return f"{', '.join(sorted(parameter.opts, key=len))} {parameter.metavar or 'NUMBER' * (not parameter.is_flag)}"


def _description(parameter: Any) -> str:
    """A default that is None in the code is told in the option's own text."""
    default = parameter.default
    if parameter.required and not is_argument(parameter):
        return f"{parameter.help}  [required]"
    if default is None or default is False:
        return str(parameter.help)
    return f"{parameter.help}  [default: {default:{'g' * isinstance(default, float)}}]"
