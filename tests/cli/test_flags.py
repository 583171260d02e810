"""One idea has one flag, spelled and explained alike in every command."""

import re
from collections import defaultdict

import pytest

from crosskern.cli.help import is_argument
from tests.support.commands import COMMANDS, flags_of
from tests.support.models import crosskern
from tests.support.recording import command

USES = defaultdict(dict)  # by flag and command
for _name, _command in COMMANDS.items():
    for _option in _command.params:
        if not is_argument(_option):
            USES[_option.opts[-1]][_name] = _option

# The commands whose flag may read differently from the others', and why.
_OWN_WORDS = {
    "--target": set(COMMANDS),  # it lists what the command takes
    "--out": set(COMMANDS),  # it names what the command writes
    "--csv": set(COMMANDS),  # likewise
    "--case": set(COMMANDS),  # each has its own default
    "--name": {"verify"},  # there it is of a library
    "--output": {"verify", "evaluate"},
    "--against": {"evaluate"},  # there it is a model, and for `debug` a reference
    "--plugin": {"generate", "run", "record", "bench", "profile", "evaluate"},  # these use no methods of comparison
    "--max-incorrect": {"fuzz"},  # no value may be wrong by default
}
_OWN_RULES = "ops"  # its tolerances, methods and hooks are those of its tables' format
_FAMILIES = [
    "--hard-quantize --threshold-skipping --fuse-qdq --winograd --optimize --threads",
    "--board --board-wait",
    "--rtol --atol --max-incorrect",
    "--max-ulps --min-cosine --max-norm-error --precision --top-k --max-error",
    "--input --bind",
    "--junit --json",
]


@pytest.mark.parametrize("flag", [flag for flag, uses in USES.items() if len(uses) > 1])
def test_a_shared_flag_is_the_same_everywhere(flag):
    uses = USES[flag]
    assert len({(*option.opts, *option.secondary_opts, option.is_flag) for option in uses.values()}) == 1
    if flag not in ("--target", "--out", "--against"):
        assert len({option.metavar or "NUMBER" for option in uses.values()}) == 1
    alike = [option for name, option in uses.items() if name not in {_OWN_RULES, *_OWN_WORDS.get(flag, ())}]
    assert len({(option.help, option.default, option.multiple) for option in alike}) <= 1


def test_the_short_flags():
    short = {tuple(option.opts) for uses in USES.values() for option in uses.values() if len(option.opts) > 1}
    assert short == {("-t", "--target"), ("-o", "--out"), ("-j", "--jobs"), ("-v", "--verbose")}


@pytest.mark.parametrize("family", _FAMILIES)
def test_a_command_has_all_of_a_family_or_none(family):
    assert len({frozenset(USES[flag]) for flag in family.split()}) == 1


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_is_explained(name):
    for one in COMMANDS[name].params:
        assert re.fullmatch(r".+\.(  \[(default: .+|required)\])?", one.help), one.opts
        if is_argument(one):
            assert one.metavar.endswith("...") == (one.nargs == -1) and one.metavar.startswith("[") != one.required
        else:
            is_single = one.help.startswith("One ")  # a list only so that a second is refused
            assert one.multiple == (is_single or "Repeatable." in one.help or (one.metavar or "").endswith("..."))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_every_flag_and_no_python(name):
    text = command(name, "--help")
    spelled = re.sub(r"--\[no-\](\S+)", r"--\1 --no-\1", text)
    assert flags_of(name) <= set(re.findall(r"-[-a-z0-9]+", spelled))
    assert not re.search(r"[{}]|<(str|int|float|path|list)|x>=|None|\d\.0\]", text)


def test_help_groups_the_flags():
    assert re.search(r"Pictures:\n +--resize .* --layout ", command("record", "-h"), re.DOTALL)
    assert re.search(r"Budgets:\n +--max-time-ms MS .*Running:.* --timeout SECONDS", command("verify", "-h"), re.DOTALL)
    assert "Usage: crosskern run MODEL [X.npy]... [OPTIONS]" in crosskern("run", "-h")


def test_the_list_of_commands_cuts_no_line_short():
    lines = command("--help").partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == list(COMMANDS) and not any(line.endswith("...") for line in lines)


@pytest.mark.parametrize("name", COMMANDS)
def test_bad_usage_is_status_2(name):
    assert "--no-such-flag" in crosskern(name, "--no-such-flag", status=2)
