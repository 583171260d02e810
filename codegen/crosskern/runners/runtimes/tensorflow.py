"""TensorFlow on one thread, running a frozen GraphDef."""

import tensorflow

from crosskern.ir.dtypes import Array
from crosskern.runners.runtimes.base import Runtime, RuntimeRequest


class TensorFlow(Runtime):
    title = f"TensorFlow {tensorflow.__version__}"

    def __init__(self, request: RuntimeRequest) -> None:
        super().__init__(request)
        v1 = tensorflow.compat.v1
        with v1.Graph().as_default() as graph:
            feeds = {x.name: v1.placeholder(x.dtype, x.shape) for x in request.inputs}
            definition = v1.GraphDef.FromString(request.model.read_bytes())
            fetches = v1.import_graph_def(definition, feeds, list(request.outputs))
        fetches = [feeds.get(name, fetch) for name, fetch in zip(request.outputs, fetches, strict=True)]
        # With -1, operators run on the caller's thread.
        config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
        self._call = v1.Session(graph=graph, config=config).make_callable(fetches, list(feeds.values()))

    def run(self, *arrays: Array) -> list[Array]:
        return list(self._call(*arrays))
