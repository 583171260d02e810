"""A runtime in a child process."""

import pickle
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo, as_inputs
from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError
from crosskern.importers import Selection
from crosskern.ir.dtypes import Array
from crosskern.runners.base import Runner
from crosskern.runners.local import Child
from crosskern.runtimes import host
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.targets import DEFAULT_TIMEOUT


class RuntimeRunner(Runner):
    """`outputs` is empty until the first run: only that tells their types."""

    def __init__(
        self,
        target: RuntimeTarget,
        selection: Selection,
        inputs: Sequence[TensorInfo],
        timeout: float = DEFAULT_TIMEOUT,
        bound: Mapping[int, Array] | None = None,
    ) -> None:
        target.check_format(selection.model.path)
        if target.lack:
            raise EnvironmentFailure(target.lack)
        self._bound, self._turn = bound or {}, threading.Lock()
        # With -c, as with -m, a file in the working folder could stand in for a package. This path is ours.
        start = f"import sys, runpy; sys.path = {sys.path!r}; runpy.run_module({host.__name__!r}, run_name='__main__')"
        self._channel = Child([sys.executable, "-c", start], timeout, target.name, keeps_folder=True)
        try:
            try:
                self._ask(target, is_model=False)
            except GeneratedCodeError as error:
                raise EnvironmentFailure(f"{error} while it was imported; reinstall it", error.log) from None
            self.load(selection, inputs)
        except BaseException:
            self.close()
            raise

    def load(self, selection: Selection, inputs: Sequence[TensorInfo]) -> None:
        """In place of the model that it has, which saves importing the runtime again."""
        self.inputs, self.outputs, self._selection, self._has_run = tuple(inputs), (), selection, False
        request = RuntimeRequest(model=selection.model.path, inputs=self.inputs, outputs=selection.outputs, options={})
        self.title, self.is_emulated = self._ask(request)

    def _ask(self, message: object, is_model: bool = True) -> Any:
        self._channel.send(host.frame(message))
        self._channel.start_clock(is_model)
        answer = pickle.loads(self._channel.receive(*host.LENGTH.unpack(self._channel.receive(host.LENGTH.size))))
        if isinstance(answer, CrosskernError):
            answer.log = self._channel.log() + answer.log
            raise answer
        return answer

    def run(self, *arrays: ArrayLike) -> list[Array]:
        with self._turn:
            self._has_run = True
            outputs: list[Array] = self._ask([np.array(array) for array in as_inputs(self.inputs, arrays, self._bound)])
        names = self._selection.outputs
        self.outputs = tuple(TensorInfo(name, y.dtype, y.shape) for name, y in zip(names, outputs, strict=True))
        return outputs

    def reset(self) -> None:
        with self._turn:
            if self._has_run and self._selection.model.states:
                self._ask(None)
            self._has_run = False

    def close(self) -> None:
        self._channel.close()


def input_infos(selection: Selection, arrays: Sequence[Array]) -> list[TensorInfo]:
    """What the file says of each input, with the gaps filled from its array. No layer need be one that we support."""
    infos = []
    for name, array in zip(selection.inputs, arrays, strict=True):
        declared, dtype, shape = selection.model.declared.get(name), array.dtype, array.shape
        if declared and declared.dtype is not None:
            dtype = declared.dtype
        if declared and declared.shape is not None:
            given = shape if len(shape) == len(declared.shape) else [1] * len(declared.shape)
            shape = tuple(n if isinstance(n, int) else m for n, m in zip(declared.shape, given, strict=True))
        infos.append(TensorInfo(name, dtype, shape))
    return infos
