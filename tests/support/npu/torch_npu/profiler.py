"""The profiler of tests/support/ascend.py. A step in which the device ran anything gets its made-up kernels."""

import sys

import torch_npu

from tests.support.ascend import stand_in

_state, _modules = stand_in()
globals().update(_modules[".profiler"])
torch_npu.npu.Event = _state.Event
sys.modules["torch_npu.npu"] = torch_npu.npu
torch_npu.watchers.append(lambda: setattr(_state, "worked", True))
