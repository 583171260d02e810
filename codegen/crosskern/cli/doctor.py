"""The doctor command."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.cli.reporting import Verbose
from crosskern.errors import CrosskernError, EnvironmentFailure
from crosskern.options import TARGET_FILE
from crosskern.options.running import DEFAULT_BOARD_WAIT
from crosskern.targets import NAMED, TARGETS, Target
from crosskern.version import __version__

if TYPE_CHECKING:
    from crosskern.build.host import Tool


@takes(*TARGET_FILE)
def doctor(
    targets: Annotated[
        list[str] | None, options.target_option("A target or a runtime to try. Repeatable.", "every target")
    ] = None,
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Show what is installed, what is missing, and how to install it.

    Each toolchain is tried on a tiny model. A runtime named with -t is imported, and a PyTorch device is tried. The
    exit status is 3 if a target named with -t does not work, or by default if the native one does not.
    """
    from crosskern.build import host
    from crosskern.build.cache import cache_folder
    from crosskern.build.cmake import CMAKE, NINJA
    from crosskern.build.target_file import read_target_file
    from crosskern.network import choose_targets
    from crosskern.reports.terminal import show, show_wrapped
    from crosskern.runtimes.registry import runtimes

    own = read_target_file(values.get("target_file"), DEFAULT_BOARD_WAIT)
    targets = targets or [*own]
    named = [name for name in targets if name in runtimes()]
    generated = [name for name in targets or ["native"] if name not in named]
    if unknown := [name for name in generated if name not in ("native", "all", *NAMED, *own)]:
        choose_targets(unknown, None, {}, own)  # it refuses them, and lists the runtimes too
    required = host.resolve_targets(generated, to_run=False, own=own) if generated else []
    faults = {target: _try(target) for target in (required if targets else TARGETS.values())}
    cmake, ninja = host.version((CMAKE,)), f"ninja {host.version((NINJA,))}"
    show_wrapped(", ".join([f"crosskern {__version__}", _brief(cmake, verbose), _brief(ninja, verbose)]))
    show(f"The build cache is {cache_folder()}")
    states = _show_targets(faults, verbose)
    # Having torch_npu says nothing about CANN or the device, and whoever installed it wants to know.
    tried = named if targets else ["torch:npu"]
    working = _show_runtimes([name for name in runtimes() if generated and name not in tried], tried)
    states += ["ready" if name in working else "not working" for name in dict.fromkeys(named)]
    is_broken = any(faults[target] for target in required) or any(name not in working for name in named)
    counts = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
    show(f"Targets: {counts}", "bold red" if is_broken else "green")
    raise Exit(EnvironmentFailure.exit_status if is_broken else 0)


def _show_targets(faults: Mapping[Target, CrosskernError | None], verbose: bool) -> list[str]:
    """Prints the table of targets and how to mend each one that failed. Returns their states."""
    from crosskern.build import host
    from crosskern.reports.tables import show_table
    from crosskern.reports.terminal import show
    from crosskern.reports.text import shortened

    rows, advice = [], []
    for target, fault in faults.items():
        compiler, emulator = host.compiler(target), host.emulator(target)
        missing = [tool for tool in (compiler, emulator) if tool and not tool.is_found]
        advice += [f"{target.name} needs {tool.need or tool.command[0]}; {tool.mend}" for tool in missing]
        if not fault:
            state = "ready"
        elif emulator and not emulator.command and compiler.is_found:
            state = "build only"
        elif missing:
            state = "not installed"
        else:
            state = "not working"
            advice.append(f"{target.name}: {fault}\n{fault.log if verbose else shortened(fault.log)}".rstrip())
        custom = target.custom
        builds = custom.toolchain.name if custom and custom.toolchain else _title(compiler, verbose)
        runs = (custom.serial or Path(custom.emulator[0]).name) if custom and custom.runs_its_own_way else ""
        if target.has_device:
            runs = "kernels on the CPU" if host.is_emulated(target) else "kernels on the device"
        rows.append([target.name, state, builds, runs or _title(emulator, verbose, words=1)])
    if rows:
        show_table(["target", "state", "compiler", "runs"], rows, prose=["compiler", "runs"])
    for line in advice:
        show(line)
    return [row[1] for row in rows]


def _show_runtimes(listed: Sequence[str], tried: Sequence[str]) -> set[str]:
    """Says which of the `listed` runtimes are installed, and starts the `tried` ones. Returns those that work."""
    from crosskern.reports.terminal import show, show_wrapped
    from crosskern.runtimes.probe import probe
    from crosskern.runtimes.registry import RuntimeTarget

    runtimes = [RuntimeTarget(name) for name in listed]
    if installed := [runtime.name for runtime in runtimes if not runtime.missing_package]:
        show_wrapped(f"Installed runtimes: {', '.join(installed)}")
    for runtime in runtimes:
        if runtime.missing_package:
            show(runtime.missing_package)
        elif runtime.implied.get("device", "cpu") != "cpu":
            show(f"To try the device of {runtime.name}: crosskern doctor -t {runtime.name}")
    problems = {name: probe(RuntimeTarget(name)) for name in dict.fromkeys(tried)}
    for name, problem in problems.items():
        show(problem or f"The runtime {name} is ready")
    return {name for name, problem in problems.items() if not problem}


def _title(tool: "Tool | None", verbose: bool, words: int | None = None) -> str:
    """Describes a compiler or an emulator in the table. None is the emulator of a target that needs none."""
    from crosskern.build import host

    if not tool:
        return "natively"
    if not tool.command:
        return "on another processor"
    if not tool.is_found:
        return "too old" if tool.need else "missing"
    return _brief(host.version(tool.command[:words]), verbose)


def _brief(version: str, verbose: bool) -> str:
    """Cuts a tool's own line down to its name and number, as in "c++ 12.2.0"."""
    number = re.search(r"\d+(\.\d+)+", re.sub(r"^\S+|\(.*?\)", "", version))
    if verbose or not number:
        return version
    name = re.split(r" \(| version | \d", version)[0]
    return f"{name} {number[0]}"


def _try(target: Target) -> CrosskernError | None:
    """Builds and runs a tiny model, and returns what went wrong."""
    from crosskern.build.host import check_runnable
    from crosskern.ir.dtypes import FLOAT32
    from crosskern.ir.graph import Graph, Port
    from crosskern.network import build
    from crosskern.ops.basic import apply, placeholder

    x = placeholder([2], FLOAT32)
    try:
        check_runnable(target)
        with build(Graph((Port("x", x),), (Port("y", apply("multiply", x, x)),)), target).start() as runner:
            (squares,) = runner.run([2, -3])
    except CrosskernError as error:
        return error
    return None if squares.tolist() == [4, 9] else EnvironmentFailure(f"it squared [2, -3] to {squares.tolist()}")
