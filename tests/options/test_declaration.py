"""An option that is declared once reaches every interface, and is checked alike in each."""

import inspect
import re
import shlex

import numpy as np
import pytest

import crosskern
from crosskern.options import (
    BUDGET,
    JUDGING,
    LIBRARY,
    RUNNING,
    SWITCHES,
    TOLERANCE,
    WORKERS,
    command_line,
    given,
    parsed,
)
from crosskern.pytest_plugin.options import PLUGIN
from crosskern.suites.settings import read_settings
from tests.support.commands import COMMANDS, flags_of
from tests.support.models import ROOT


def each(*options):
    return pytest.mark.parametrize("option", options, ids=lambda option: option.name)


def other_value(option):
    """A good value that is not the default."""
    if option.kind is bool:
        return not option.default
    return option.choices[-1] if option.choices else "exact" if option.kind is str else option.kind(option.least + 1)


def toml(value):
    return str(value).lower() if isinstance(value, bool) else repr(value)


@each(*SWITCHES, *TOLERANCE, *BUDGET, *JUDGING, *RUNNING)
def test_verify_takes_it_everywhere(option, pytestconfig):
    assert option.flags[-1] in flags_of("verify")
    assert option.name in inspect.signature(crosskern.verify).parameters
    assert pytestconfig.getoption(option.flags[-1].replace("--", "--crosskern-")) is None
    assert not pytestconfig.getini(f"crosskern_{option.name}")


@each(*SWITCHES, *TOLERANCE, *BUDGET, *JUDGING, *RUNNING, *LIBRARY, *WORKERS, *PLUGIN)
def test_the_manual_describes_it(option):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flag = option.flags[-1].removeprefix("--")
    assert re.search(rf"(--(no-|crosskern-)?{flag}|`{option.name})\b", manual)


@each(*SWITCHES)
def test_a_switch_reaches_every_way_to_compile(option, tmp_path):
    for command in ("generate", "run", "debug", "fuzz", "reduce", "bench", "profile"):
        assert option.flags[-1] in flags_of(command)
    assert inspect.signature(crosskern.compile).parameters[option.name].default == option.default
    value, path = other_value(option), tmp_path / "suite.toml"
    path.write_text(f'{option.name} = {toml(value)}\nskip.all = {{reason = "x", when.{option.name} = {toml(value)}}}')
    settings = read_settings(path)
    assert getattr(settings.options(), option.name) == value and settings.skip["all"].covers("a", settings.options())
    path.write_text(f"matrix.{option.name} = [{toml(value)}]")
    assert list(read_settings(path).variants({}).values()) == [{option.name: value}]


@each(*SWITCHES, *TOLERANCE, *BUDGET)
def test_a_value_survives_a_command_line(option):
    values = {option.name: other_value(option)}
    words = shlex.split(shlex.join(command_line([option], values)))
    assert COMMANDS["verify"].make_context("verify", ["suite", *words]).params[option.name] == values[option.name]


@pytest.mark.parametrize(
    ("name", "value", "table", "advice"),
    [
        ("threads", 65, "", "give a whole number from 1 to 64"),
        ("optimize", "fast", "", "choose speed or size"),
        ("rtol", -1.0, "tolerance.", "give a number from 0 up"),
        ("atol", np.inf, "tolerance.", "give a number from 0 up"),
        ("min_cosine", np.nan, "tolerance.", "give a number from -1 to 1"),
        ("method", "plugin:a b", "tolerance.", "top-k or plugin:FUNCTION"),
        ("max_time_ms", 0.0, "budget.", "give a number above 0"),
    ],
)
def test_a_bad_value_gets_the_same_advice_everywhere(name, value, table, advice, tmp_path):
    with pytest.raises(crosskern.InputError, match=f"{name} cannot be .*{advice}"):
        crosskern.verify(tmp_path, **{name: value})
    (tmp_path / "suite.toml").write_text(f"{table}{name} = {toml(value)}")
    with pytest.raises(crosskern.InputError, match=f"{name} = .*{advice}"):
        read_settings(tmp_path / "suite.toml")


@pytest.mark.parametrize("values", [{"winograd": "false"}, {"threads": True}, {"threads": 2.0}, {"rtol": "0.1"}])
def test_a_value_of_another_type_is_not_guessed_at(values):
    with pytest.raises(crosskern.InputError, match="cannot be"):
        given((*SWITCHES, *TOLERANCE), values)


def test_numpy_scalars_and_texts():
    assert given(TOLERANCE, {"rtol": np.array(0.5), "top_k": np.int64(3), "atol": None}) == {"rtol": 0.5, "top_k": 3}
    assert parsed(SWITCHES, {"optimize": "size", "threads": "2"}) == {"optimize": "size", "threads": 2}


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="'winogard'"):
        crosskern.verify(".", winogard=False)
    with pytest.raises(TypeError, match="'rtoll'"):
        crosskern.testing.assert_matches([1], [1], rtoll=1)
