"""Commands in this process, which saves a start of Python for each."""

import io
from contextlib import redirect_stdout

import numpy as np

from crosskern.cli import app


def command(*arguments):
    """What it prints. Its errors are raised."""
    with redirect_stdout(io.StringIO()) as output:
        assert not app(list(map(str, arguments)), standalone_mode=False)
    return output.getvalue()


def arrays(suite, name):
    """That file of each case."""
    return [np.load(path) for path in sorted(suite.glob(f"case*/{name}.npy"))]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
