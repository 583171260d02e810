"""Blueoil's generator: `run(...)`, or `python -m crosskern.compat.dlk.generate_project`."""

import argparse
import os
import sys
from pathlib import Path

from crosskern.compat.dlk.graph import load_network
from crosskern.compat.dlk.project import blueoil_project
from crosskern.emit import check_destination, write_project
from crosskern.errors import InputError, classify
from crosskern.options.switches import Options
from crosskern.reports.terminal import show

__all__ = ["run"]


def run(
    input_path: str | os.PathLike[str],
    dest_dir_path: str | os.PathLike[str],
    project_name: str,
    activate_hard_quantization: bool,
    threshold_skipping: bool = False,
    debug: bool = False,
    cache_dma: bool = False,
    *,
    num_pe: int | None = None,
    use_tvm: bool = False,
    use_onnx: bool = False,
    use_divide_by_255: bool = False,
) -> None:
    """Write `<dest_dir_path>/<project_name>.prj`. With `debug`, its products save every layer's output as they run.

    `cache_dma` and the arguments after it have no effect.
    """
    check_destination(folder := _folder(dest_dir_path, project_name))
    options = Options(hard_quantize=bool(activate_hard_quantization), threshold_skipping=bool(threshold_skipping))
    write_project(blueoil_project(load_network(Path(input_path), debug), options, debug), folder)


def _folder(destination: str | os.PathLike[str], name: str) -> Path:
    if not name or "/" in name or "\0" in name:
        raise InputError(f"{name!r} cannot name a project; give a file name, without a folder")
    if Path(destination).exists() and not Path(destination).is_dir():
        raise InputError(f"{destination} is a file; give a folder for the project to go into")
    return Path(destination, f"{name}.prj")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m crosskern.compat.dlk.generate_project", description="Write a project with Blueoil's interface."
    )
    for short, long, name, metavar, text in (
        ("-i", "--input_path", "input_path", "MODEL", "the model, with one float32 input and output"),
        ("-o", "--output_path", "dest_dir_path", "DIR", "the folder that gets NAME.prj"),
        ("-p", "--project_name", "project_name", "NAME", "the project's name"),
    ):
        parser.add_argument(short, long, dest=name, metavar=metavar, required=True, help=text)
    for short, long, text in (
        ("-hq", "--activate_hard_quantization", "run layers with binary weights in packed integers"),
        ("-ts", "--threshold_skipping", "follow those layers with integer thresholds"),
        ("-dbg", "--debug", "save every layer's output at each run"),
        ("-cache", "--cache_dma", "has no effect"),
    ):
        parser.add_argument(short, long, action="store_true", help=text)
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    try:
        run(**vars(arguments))
    except Exception as caught:
        error = classify(caught)
        show(f"{error.log.rstrip()}\nerror: {error}".lstrip(), stderr=True)
        sys.exit(error.exit_status)
    show(f"Generated {_folder(arguments.dest_dir_path, arguments.project_name)}")


if __name__ == "__main__":
    main()
