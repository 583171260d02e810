"""Whether a runtime works here, found out in a child process, since a vendor's library may crash or hang."""

import os
import pickle
import sys
from contextlib import closing

from crosskern.errors import CrosskernError, EnvironmentFailure
from crosskern.runners.local import Child
from crosskern.runtimes.host import LENGTH, frame
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.targets import DEFAULT_TIMEOUT


def probe(target: RuntimeTarget) -> str:
    """What is wrong, if anything. The runtime is imported, and a PyTorch device is given a sum to do."""
    if target.lack:
        return target.lack
    start = f"import sys; sys.path = {sys.path!r}; from {__name__} import _answer; _answer({target.name!r})"
    with closing(Child([sys.executable, "-c", start], DEFAULT_TIMEOUT, "it", keeps_folder=True)) as child:
        child.start_clock(is_model=False)
        try:
            fault = pickle.loads(child.receive(*LENGTH.unpack(child.receive(LENGTH.size))))
        except CrosskernError as error:
            fault = f"{str(error).partition(';')[0]}\n{error.log[-2000:]}".rstrip()  # its advice is for models
    return fault and f"{target.name}: {fault}"


def _answer(name: str) -> None:
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)
        try:
            _try(RuntimeTarget(name))
            reply.write(frame(""))
        except Exception as error:  # runtimes have no base classes of their own
            reply.write(frame(str(error) or repr(error)))


def _try(target: RuntimeTarget) -> None:
    target.load()
    if name := target.implied.get("device"):
        from crosskern.runtimes.torch import open_device

        x = sys.modules["torch"].tensor([2.0, -3.0], device=open_device(name))
        if (squares := (x * x).tolist()) != [4, 9]:
            raise EnvironmentFailure(f"it squared [2, -3] to {squares}")
