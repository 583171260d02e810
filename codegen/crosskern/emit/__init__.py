"""Renders plans as the files of a self-contained CMake project."""

from crosskern.emit.folder import check_destination, check_whole, read_manifest, write_project
from crosskern.emit.levels import join_levels
from crosskern.emit.manifest import dims_of
from crosskern.emit.names import check_name, default_name
from crosskern.emit.offload import Offload, StepOffload, offload
from crosskern.emit.project import Project, emit_project

__all__ = [
    "Offload",
    "Project",
    "StepOffload",
    "check_destination",
    "check_name",
    "check_whole",
    "default_name",
    "dims_of",
    "emit_project",
    "join_levels",
    "offload",
    "read_manifest",
    "write_project",
]
