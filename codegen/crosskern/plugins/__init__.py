"""The user's own code: plug-in files, and the custom operators that they and installed packages register."""

from crosskern.plugins.files import Plugin, load, operators_in_force, read_plugin
from crosskern.plugins.operators import Format, Operator
from crosskern.plugins.sources import CSource

__all__ = ["CSource", "Format", "Operator", "Plugin", "load", "operators_in_force", "read_plugin"]
