"""A public sentence encoder, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import crosskern
from tests.support.graphs import assert_matches
from tests.support.slow import slow


@slow
@pytest.mark.parametrize("is_fused", [False, True])
def test_minilm(is_fused, tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 48))
    inputs = {"input_ids": ids, "attention_mask": np.int64(np.arange(48) < [[48], [31]]), "token_type_ids": ids % 2}
    if is_fused:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(path, "bert", opt_level=2).save_model_to_file(path := str(tmp_path / "fused.onnx"))
        assert {"Attention", "EmbedLayerNormalization"} <= {layer.op_type for layer in onnx.load(path).graph.node}
    with crosskern.compile(path, dims={"batch_size": (1, 4), "sequence_length": (1, 256)}) as network:
        assert_matches(*network.run(*inputs.values()), *onnxruntime.InferenceSession(path).run(None, inputs))
