"""TensorFlow on one thread, running a frozen GraphDef, a SavedModel or a Keras model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import tensorflow

from crosskern.importers.tensorflow.saved_model import served_graph
from crosskern.ir.dtypes import Array
from crosskern.runners.runtimes.base import Runtime, RuntimeRequest
from crosskern.runners.runtimes.keras import keras_function


class TensorFlow(Runtime):
    title = f"TensorFlow {tensorflow.__version__}"

    def __init__(self, request: RuntimeRequest) -> None:
        super().__init__(request)
        with suppress(RuntimeError):  # TensorFlow has already started in this process
            tensorflow.config.threading.set_intra_op_parallelism_threads(1)
            tensorflow.config.threading.set_inter_op_parallelism_threads(1)
        self._call = (_graph_function if request.model.suffix.lower() == ".pb" else keras_function)(request)

    def run(self, *arrays: Array) -> list[Array]:
        return list(map(np.asarray, self._call(*arrays)))


def _graph_function(request: RuntimeRequest) -> Callable[..., Any]:
    v1 = tensorflow.compat.v1
    if meta := served_graph(request.model):
        with (graph := v1.Graph()).as_default():
            v1.saved_model.load(session := _session(graph), meta.meta_info_def.tags, str(request.model.parent))
        return partial(_run, session, request)
    with v1.Graph().as_default() as graph:
        feeds = {x.name: v1.placeholder(x.dtype, x.shape) for x in request.inputs}
        definition = v1.GraphDef.FromString(request.model.read_bytes())
        fetches = v1.import_graph_def(definition, feeds, list(request.outputs))
    fetches = [feeds.get(name, fetch) for name, fetch in zip(request.outputs, fetches, strict=True)]
    return _session(graph).make_callable(fetches, list(feeds.values()))  # type: ignore[no-any-return]


def _run(session: Any, request: RuntimeRequest, *arrays: Array) -> Any:
    return session.run(list(request.outputs), {x.name: array for x, array in zip(request.inputs, arrays, strict=True)})


def _session(graph: Any) -> Any:
    v1 = tensorflow.compat.v1
    # With -1, operators run on the caller's thread.
    return v1.Session(
        graph=graph, config=v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
    )
