"""TensorFlow, running a frozen GraphDef."""

from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from crosskern.ir.dtypes import Array
from crosskern.runners.peer import Peer


class TensorFlow(Peer):
    module, extra = "tensorflow", "tensorflow"

    def _load(self, runtime: Any, path: Path) -> None:
        v1 = runtime.compat.v1
        self.title = f"TensorFlow {runtime.__version__}"
        with v1.Graph().as_default() as graph:
            feeds = {x.name: v1.placeholder(x.dtype, x.shape) for x in self.inputs}
            fetches = v1.import_graph_def(
                v1.GraphDef.FromString(path.read_bytes()), feeds, [y.name for y in self.outputs]
            )
        # With -1, operators run on the caller's thread.
        config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
        self._session = v1.Session(graph=graph, config=config)
        self._call = self._session.make_callable(fetches, list(feeds.values()))

    def run(self, *arrays: ArrayLike) -> list[Array]:
        return list(self._call(*arrays))

    def close(self) -> None:
        self._session.close()
