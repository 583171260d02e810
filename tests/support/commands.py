"""The tree of commands, as the parser has it."""

from typer.main import get_command

from crosskern.cli import app
from crosskern.cli.help import is_argument

COMMANDS = get_command(app).commands


def flags_of(name):
    options = [one for one in COMMANDS[name].params if not is_argument(one)]
    return {"-h", "--help", *(flag for one in options for flag in (*one.opts, *one.secondary_opts))}
