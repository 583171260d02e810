"""Every option, declared once. The command line, suite.toml, Python and pytest all take theirs from here.

An option is a field of a dataclass, made with `option`. Nothing here imports NumPy or pydantic, which keeps `--help`
and the pytest plugin quick; `tables`, which is for suite.toml, is the exception.
"""

from crosskern.options.budget import BUDGET, Budget
from crosskern.options.declaration import Given, Group, Option, command_line, given, only, parsed, reworded
from crosskern.options.keywords import keywords
from crosskern.options.running import (
    BOARD,
    JUDGING,
    LIBRARY,
    OPERATORS,
    RUNNING,
    TARGET_FILE,
    WORKERS,
    Judging,
    Library,
    Running,
    Workers,
)
from crosskern.options.sizing import FIXED, SIZING, Sizing
from crosskern.options.switches import DEFAULTS, SWITCHES, Options
from crosskern.options.tolerance import TOLERANCE, ToleranceOptions

__all__ = [
    "BOARD",
    "BUDGET",
    "DEFAULTS",
    "FIXED",
    "JUDGING",
    "LIBRARY",
    "OPERATORS",
    "RUNNING",
    "SIZING",
    "SWITCHES",
    "TARGET_FILE",
    "TOLERANCE",
    "WORKERS",
    "Budget",
    "Given",
    "Group",
    "Judging",
    "Library",
    "Option",
    "Options",
    "Running",
    "Sizing",
    "ToleranceOptions",
    "Workers",
    "command_line",
    "given",
    "keywords",
    "only",
    "parsed",
    "reworded",
]
