"""A PyTorch device named npu, for child processes: a process can never be rid of it. See `torch_npu` beside this."""

import os
from pathlib import Path


def npu_environment(*faults):
    """The variables to add for a child, in which `import torch_npu` then gives the stand-in with these faults."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "PLANTED_FAULTS": ",".join(faults)}
