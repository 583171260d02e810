"""The doctor command."""

from typer import Exit

from crosskern.cli import options
from crosskern.errors import CrosskernError, EnvironmentFailure
from crosskern.targets import TARGETS, Target
from crosskern.version import __version__


def doctor(targets: options.Targets = None) -> None:
    """Show what is installed, what is missing, and how to install it.

    Each toolchain is tried on a tiny model. The exit status is 3 if a target named with -t does not work, or by
    default if the native one does not.
    """
    from crosskern.build import host
    from crosskern.build.cache import cache_folder
    from crosskern.build.cmake import CMAKE, NINJA
    from crosskern.reports.terminal import show, show_table
    from crosskern.reports.text import shortened
    from crosskern.runners.runtimes.registry import RuntimeTarget, runtimes

    required = host.resolve_targets(targets or ["native"], to_run=False)
    faults = {target: _try(target) for target in (required if targets else TARGETS.values())}
    show(f"crosskern {__version__}, {host.version((CMAKE,))}, ninja {host.version((NINJA,))}")
    show(f"The build cache is {cache_folder()}")
    rows = []
    for target, fault in faults.items():
        tools = [host.compiler(target), host.emulator(target)]
        versions = ["natively" if not t else host.version(t.command) if t.is_found else "missing" for t in tools]
        rows.append([target.name, "not working" if fault else "ready", *versions])
    show_table(["target", "state", "compiler", "runs"], rows)
    for target, fault in faults.items():
        missing = [t for t in (host.compiler(target), host.emulator(target)) if t and not t.is_found]
        for tool in missing:
            show(f"{target.name} needs {tool.command[0]}; {tool.mend}")
        if fault and not missing:
            show(f"{target.name}: {fault}\n{shortened(fault.log)}".rstrip())
    for runtime in map(RuntimeTarget, runtimes()):
        needs_device = runtime.implied.get("device", "cpu") != "cpu"
        caveat = "; only a run tells whether it finds its device" * needs_device
        show(runtime.lack or f"The runtime {runtime.name} is installed{caveat}")
    raise Exit(EnvironmentFailure.exit_status if any(faults[target] for target in required) else 0)


def _try(target: Target) -> CrosskernError | None:
    from crosskern.ir.dtypes import FLOAT32
    from crosskern.ir.graph import Graph, Port
    from crosskern.network import build
    from crosskern.ops.basic import apply, placeholder

    x = placeholder([2], FLOAT32)
    try:
        with build(Graph((Port("x", x),), (Port("y", apply("multiply", x, x)),)), target).start() as runner:
            (squares,) = runner.run([2, -3])
    except CrosskernError as error:
        return error
    return None if squares.tolist() == [4, 9] else EnvironmentFailure(f"it squared [2, -3] to {squares.tolist()}")
