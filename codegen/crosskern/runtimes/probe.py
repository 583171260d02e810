"""Checks that a runtime works on this machine. It uses a worker process, since a vendor's library may crash or hang."""

import sys
from contextlib import closing
from functools import partial

from crosskern.options.running import DEFAULT_TIMEOUT
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.system.workers import Worker, WorkerLost, describe_exit


def probe(target: RuntimeTarget) -> str:
    """Imports the runtime, and gives its device a little work. Returns what is wrong, if anything."""
    if target.missing_package:
        return target.missing_package
    with closing(Worker(has_log=True)) as worker:
        try:
            problem = worker.call(partial(_problem, target), DEFAULT_TIMEOUT)
        except WorkerLost as error:
            cause = error if error.status is None else f"it crashed ({describe_exit(error.status)})"
            problem = f"{cause}\n{error.log[-2000:]}".rstrip()
    return problem and f"{target.name}: {problem}"


def _problem(target: RuntimeTarget) -> str:
    try:
        if target.is_aclnn:
            return _aclnn_problem(target.implied["device"])
        target.load()
        if name := target.implied.get("device"):
            from crosskern.runtimes.torch import open_device

            x = sys.modules["torch"].tensor([2.0, -3.0], device=open_device(name))
            if (squares := (x * x).tolist()) != [4, 9]:
                return f"it squared [2, -3] to {squares}"
    except Exception as error:  # runtimes have no common base class for their errors
        return str(error) or repr(error)
    return ""


def _aclnn_problem(name: str) -> str:
    from crosskern.runtimes.acl.call import new_call
    from crosskern.runtimes.acl.library import open_device, unload_cann

    try:
        with new_call(cann := open_device(name).cann) as call:
            is_faulty = call.is_overrun(call.allocate(1))
        if is_faulty:
            return "its memory does not keep what is written to it"
        return "" if any(map(cann.operator, sorted(cann.names()))) else f"no header in {cann.home} declares a call"
    finally:
        unload_cann()
