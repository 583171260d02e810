"""The generate and build commands."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.errors import InputError
from crosskern.options import FIXED, OPERATORS, SIZING, SWITCHES, TARGET_FILE, Options, given
from crosskern.targets import NAMED


@takes(OPERATORS, *SIZING, *SWITCHES, *TARGET_FILE)
def generate(
    model: options.Model,
    out: options.Folder,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The prefix of the C interface.  [default: the model's stem]")
    ] = None,
    targets: options.Targets = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    bindings: options.Bind = None,
    **values: Any,
) -> None:
    """Write a self-contained C++ project for a model."""
    from crosskern import emit
    from crosskern.build.target_file import read_target_file
    from crosskern.compiler import compile_model
    from crosskern.ir.seeds import seed_of
    from crosskern.network import generated_targets
    from crosskern.plugins import read_plugin
    from crosskern.reports.footprint import footprint
    from crosskern.reports.terminal import show
    from crosskern.runners.base import tensor_infos

    emit.check_destination(out)
    own = read_target_file(values.get("target_file"))
    chosen, switches = generated_targets(targets, to_run=False, own=own), Options(**given(SWITCHES, values))
    name = emit.default_name(model) if name is None else name
    pins, bound = options.parse_inputs(inputs), options.parse_bindings(bindings)
    sizing, plugin = FIXED.overridden(values), read_plugin(values.get("plugin"))
    graph, project = compile_model(model, chosen, switches, name, pins, outputs or (), bound, sizing, plugin)
    emit.write_project(project, out)
    show(f"Generated {project.name} for {', '.join(target.name for target in chosen)} in {out}")
    for role, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for position, (tensor, port) in enumerate(zip(tensor_infos(ports), ports, strict=True)):
            show(f"  {role} {position}: {tensor}" + ("" if port.bound is None else f", bound to {port.bound.tolist()}"))
    for position, size in enumerate(emit.dims_of(graph)):
        role = "given by the caller" if position < len(graph.given) else "written by a run"
        show(f"  dimension {position}: {str(size)!r} from {size.low} to {size.high}, {role}")
    if seed_of(graph):
        show(f"  it draws random numbers, from a seed in its state: see {project.name}_seed in the header")
    for plan in project.plans:
        if plan.target.is_microcontroller and plan.target.name in (targets or own):  # and not just as part of `all`
            show(footprint(graph, project, plan))
    show(f"Build it with plain CMake, or with: crosskern build {shlex.quote(str(out))}")


@takes(*TARGET_FILE)
def build(
    folder: Annotated[Path, Argument(metavar="DIR", help="A generated project.")],
    targets: Annotated[
        list[str] | None,
        options.target_option("A target that it has code for, native or all. Repeatable.", "every one that it has"),
    ] = None,
    **values: Any,
) -> None:
    """Build a generated project into DIR/build/TARGET."""
    from crosskern.build.cmake import Products, build_in_place
    from crosskern.build.host import compiler, native_among, resolve_targets
    from crosskern.build.target_file import change_since, read_target_file
    from crosskern.emit import check_whole, read_manifest
    from crosskern.network import generated_targets
    from crosskern.reports.terminal import show

    manifest = read_manifest(folder)
    if not manifest["targets"]:
        raise InputError(
            f"{folder} is a project in Blueoil's layout; build it there with `make build ARCH=... TYPE=...`"
        )
    own = read_target_file(values.get("target_file"))
    if unknown := [name for name in manifest["targets"] if name not in (*NAMED, *own)]:
        raise InputError(f"{folder} has code for {unknown[0]}; give the --target-file that has it, or use plain CMake")
    generated = resolve_targets(manifest["targets"], own=own)
    installed = [target for target in generated if compiler(target).is_found] or generated
    meanings = {"all": installed, "native": [native_among(manifest["targets"])]}
    names = [n for name in targets or () for n in ([t.name for t in meanings[name]] if name in meanings else [name])]
    chosen = generated_targets(names, own=own) if names else generated
    if missing := [target.name for target in chosen if target not in generated]:
        raise InputError(
            f"{folder} has code for {', '.join(manifest['targets'])}; generate it again with -t {missing[0]}"
        )
    check_whole(folder, [target.name for target in generated if target not in chosen])
    for target in chosen:
        if change := change_since(manifest["targets"][target.name].get("settings", ""), target):
            raise InputError(f"{folder} {change}; generate it again")
        products = Products(folder / "build" / target.name, manifest["name"])
        build_in_place(folder, products, target)
        show("\n  ".join([f"Built {target.name}:", *map(str, products.built)]))
