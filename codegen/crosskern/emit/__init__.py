"""Plans to the files of a self-contained CMake project."""

from crosskern.emit.folder import read_manifest, write_project
from crosskern.emit.names import default_name
from crosskern.emit.project import Project, generate

__all__ = ["Project", "default_name", "generate", "read_manifest", "write_project"]
