"""TensorFlow on one thread, running a frozen GraphDef, a SavedModel or a Keras model."""

from contextlib import suppress

import numpy as np
import tensorflow

from crosskern.ir.dtypes import Array
from crosskern.runtimes.base import Runtime, RuntimeRequest
from crosskern.runtimes.keras import keras_function
from crosskern.runtimes.tensorflow_graph import graph_function


class TensorFlow(Runtime):
    title = f"TensorFlow {tensorflow.__version__}"

    def __init__(self, request: RuntimeRequest) -> None:
        super().__init__(request)
        with suppress(RuntimeError):  # TensorFlow has already started in this process
            tensorflow.config.threading.set_intra_op_parallelism_threads(1)
            tensorflow.config.threading.set_inter_op_parallelism_threads(1)
        self._call = (graph_function if request.model.suffix.lower() == ".pb" else keras_function)(request)

    def run(self, *arrays: Array) -> list[Array]:
        return list(map(np.asarray, self._call(*arrays)))
