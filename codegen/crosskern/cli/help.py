"""The layout of a command's `--help`: the usual notation for arguments, and shared options under their own headings."""

from typing import Any

from typer.core import TyperCommand

from crosskern.options.declaration import spelled

_HEADINGS = (
    "Arguments",
    "Options",
    "Reports",
    "Comparison",
    "Budgets",
    "Thresholds",
    "Open dimensions and state",
    "Pictures",
    "The generator's switches",
    "Running",
)


class Command(TyperCommand):
    """Typer keeps the types of contexts, formatters and parameters private."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(one.metavar) for one in self.params if is_argument(one)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in _HEADINGS}
        parameters: list[Any] = self.get_params(ctx)
        for one in parameters:
            heading = "Arguments" if is_argument(one) else getattr(one, "rich_help_panel", None) or "Options"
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
    flags = ", ".join(sorted(parameter.opts, key=len))
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or 'NUMBER'}"


def _description(parameter: Any) -> str:
    """A default that is None in the code is told in the option's own text."""
    default = parameter.default
    if parameter.required and not is_argument(parameter):
        return f"{parameter.help}  [required]"
    if default is None or default is False:
        return str(parameter.help)
    return f"{parameter.help}  [default: {spelled(default)}]"
