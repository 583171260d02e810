"""A public sentence encoder, against ONNX Runtime."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import crosskern
from tests.support.graphs import assert_matches
from tests.support.slow import slow


@slow
def test_minilm():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 48))
    inputs = {"input_ids": ids, "attention_mask": np.int64(np.arange(48) < [[48], [31]]), "token_type_ids": ids % 2}
    with crosskern.compile(path, dims={"batch_size": (1, 4), "sequence_length": (1, 256)}) as network:
        assert_matches(*network.run(*inputs.values()), *onnxruntime.InferenceSession(path).run(None, inputs))
