"""The doctor command."""

from typing import Annotated

from typer import Exit

from crosskern.cli import options
from crosskern.errors import CrosskernError, EnvironmentFailure
from crosskern.targets import TARGETS, Target
from crosskern.version import __version__


def doctor(
    targets: Annotated[
        list[str] | None, options.target_option("A target or a runtime to try. Repeatable.", "every target")
    ] = None,
) -> None:
    """Show what is installed, what is missing, and how to install it.

    Each toolchain is tried on a tiny model. A runtime named with -t is imported, and a PyTorch device is tried. The
    exit status is 3 if a target named with -t does not work, or by default if the native one does not.
    """
    from crosskern.build import host
    from crosskern.build.cache import cache_folder
    from crosskern.build.cmake import CMAKE, NINJA
    from crosskern.network import choose_targets
    from crosskern.reports.tables import show_table
    from crosskern.reports.terminal import show
    from crosskern.reports.text import shortened
    from crosskern.runtimes.probe import probe
    from crosskern.runtimes.registry import RuntimeTarget, runtimes

    named = [name for name in targets or () if name in runtimes()]
    generated = [name for name in targets or ["native"] if name not in named]
    if unknown := [name for name in generated if name not in ("native", "all", *TARGETS)]:
        choose_targets(unknown, None, {})  # it refuses them, and lists the runtimes too
    required = host.resolve_targets(generated, to_run=False) if generated else []
    faults = {target: _try(target) for target in (required if targets else TARGETS.values())}
    show(f"crosskern {__version__}, {host.version((CMAKE,))}, ninja {host.version((NINJA,))}")
    show(f"The build cache is {cache_folder()}")
    rows = []
    for target, fault in faults.items():
        tools = [host.compiler(target), host.emulator(target)]
        versions = ["natively" if not t else host.version(t.command) if t.is_found else "missing" for t in tools]
        state = "ready" if not fault else "not installed" if "missing" in versions else "not working"
        rows.append([target.name, state, *versions])
    if rows:
        show_table(["target", "state", "compiler", "runs"], rows)
    for target, fault in faults.items():
        missing = [t for t in (host.compiler(target), host.emulator(target)) if t and not t.is_found]
        for tool in missing:
            show(f"{target.name} needs {tool.command[0]}; {tool.mend}")
        if fault and not missing:
            show(f"{target.name}: {fault}\n{shortened(fault.log)}".rstrip())
    is_broken = any(faults[target] for target in required)
    for runtime in map(RuntimeTarget, dict.fromkeys([*(runtimes() if generated else ()), *named])):
        # Installing torch_npu says nothing of CANN or the device, and whoever did wants to know.
        if runtime.name in named or (runtime.name == "torch:npu" and not targets):
            show((problem := probe(runtime)) or f"The runtime {runtime.name} is ready")
            is_broken |= bool(problem) and runtime.name in named
        else:
            caveat = f"; `doctor -t {runtime.name}` tries its device" * (runtime.implied.get("device", "cpu") != "cpu")
            show(runtime.lack or f"The runtime {runtime.name} is installed{caveat}")
    raise Exit(EnvironmentFailure.exit_status if is_broken else 0)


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
