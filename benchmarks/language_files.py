"""Writes ONNX files of SmolLM2 and Whisper, from the weights that their makers publish on Hugging Face."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
BLOCK, POSITIONS = 32, 2048


class Writer:
    def __init__(self):
        self.nodes, self.constants = [], []

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __call__(self, op, *operands, results=None, **attributes):
        name = f"{op}_{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(op, inputs, results or [name], name, **attributes))
        return (results or [name])[0]


def four_bits(matrix):
    """Symmetric blocks, in which the weight of the largest magnitude gets the lowest code."""
    blocks = matrix.reshape(len(matrix), -1, BLOCK)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1) / np.float32(-8)
    codes = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)) + 8, 0, 15).astype(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales[..., 0]


def write_smollm2(path):
    """In the form that ONNX Runtime runs best: with its own operators, and one float table for both ends."""
    from safetensors.torch import load_file

    config = json.loads(Path(hf_hub_download(SMOLLM2, "config.json")).read_text())
    weights = {k: v.float().numpy() for k, v in load_file(hf_hub_download(SMOLLM2, "model.safetensors")).items()}
    layers, heads, groups = (config[f"num_{key}"] for key in ("hidden_layers", "attention_heads", "key_value_heads"))
    features, epsilon = config["hidden_size"] // heads, config["rms_norm_eps"]
    write, microsoft = Writer(), {"domain": "com.microsoft"}

    def linear(x, name):
        outputs, depth = (matrix := weights[f"{name}.weight"]).shape
        return write("MatMulNBits", x, *four_bits(matrix), K=depth, N=outputs, bits=4, block_size=BLOCK, **microsoft)

    def added_and_normalised(x, skip, name):
        results, scale = [f"{name}.result", "", "", f"{name}.sum"], weights[f"{name}.weight"]
        write("SkipSimplifiedLayerNormalization", x, skip, scale, results=results, epsilon=epsilon, **microsoft)
        return results[3], results[0]

    angles = np.arange(POSITIONS)[:, None] * config["rope_theta"] ** (-np.arange(0, features, 2) / features)
    rotary = [write.constant(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    last = write("Sub", write("ReduceSum", "attention_mask", [1], keepdims=0), 1)
    total = write("Gather", write("Shape", "attention_mask"), 1)
    lengths = [write("Cast", x, to=TensorProto.INT32) for x in (last, total)]
    x = write("Gather", table := write.constant(weights["model.embed_tokens.weight"]), "input_ids")
    y = write("SimplifiedLayerNormalization", x, weights["model.layers.0.input_layernorm.weight"], epsilon=epsilon)
    caches = [[f"{n}.key", f"{n}.value"] for n in range(layers)]
    for n, names in enumerate(caches):
        layer = f"model.layers.{n}"
        operands = *(linear(y, f"{layer}.self_attn.{role}_proj") for role in "qkv"), *(f"past.{x}" for x in names)
        results, counts = (
            [f"{layer}.heads", *(f"present.{x}" for x in names)],
            {"num_heads": heads, "kv_num_heads": groups},
        )
        y = write(
            "GroupQueryAttention", *operands, *lengths, *rotary, results=results, do_rotary=1, **counts, **microsoft
        )
        x, y = added_and_normalised(x, linear(y, f"{layer}.self_attn.o_proj"), f"{layer}.post_attention_layernorm")
        gate = linear(y, f"{layer}.mlp.gate_proj")
        y = write("Mul", write("Mul", gate, write("Sigmoid", gate)), linear(y, f"{layer}.mlp.up_proj"))
        norm = f"model.layers.{n + 1}.input_layernorm" if n + 1 < layers else "model.norm"
        x, y = added_and_normalised(x, linear(y, f"{layer}.mlp.down_proj"), norm)
    write("MatMul", y, write("Transpose", table), results=["logits"])

    tensor, names = helper.make_tensor_value_info, [name for pair in caches for name in pair]
    inputs = [
        tensor("input_ids", TensorProto.INT64, [1, "tokens"]),
        tensor("attention_mask", TensorProto.INT64, [1, "total"]),
        *(tensor(f"past.{name}", TensorProto.FLOAT, [1, groups, "past", features]) for name in names),
    ]
    outputs = [tensor(name, TensorProto.FLOAT, None) for name in ("logits", *(f"present.{name}" for name in names))]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(write.nodes, "smollm2", inputs, outputs, write.constants)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)


def write_whisper(encoder_path, decoder_path):
    """Exports Transformers' modules. The encoder also gives the keys and values that the decoder attends to."""
    import torch
    from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration

    whisper = WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    layers, heads = whisper.model.decoder.layers, whisper.config.decoder_attention_heads
    names = [f"{n}.{role}" for n in range(len(layers)) for role in ("key", "value")]

    def cache(tensors):
        held = DynamicCache()
        for n in range(len(layers)):
            held.update(*tensors[2 * n : 2 * n + 2], n)
        return held

    def encode(features):
        x = whisper.model.encoder(features).last_hidden_state
        projections = (p for layer in layers for p in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj))
        return tuple(project(x).unflatten(2, (heads, -1)).transpose(1, 2) for project in projections)

    def decode(ids, *tensors):
        both = EncoderDecoderCache(cache(tensors[len(names) :]), cache(tensors[: len(names)]))
        unread = torch.zeros(1, 1, whisper.config.d_model)
        x = whisper.model.decoder(ids, encoder_hidden_states=unread, past_key_values=both).last_hidden_state
        return whisper.proj_out(x), *(x for held in both.self_attention_cache.layers for x in (held.keys, held.values))

    def export(function, arguments, path, **ports):
        module = torch.nn.Module()
        module.whisper, module.forward = whisper, function
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(module.eval(), arguments, path, opset_version=17, dynamo=False, **ports)

    audio, past, present = ([f"{prefix}.{name}" for name in names] for prefix in ("audio", "past", "present"))
    features = torch.zeros(1, whisper.config.num_mel_bins, 3000)
    export(encode, (features,), encoder_path, input_names=["features"], output_names=audio)
    shapes = [(1, heads, length, whisper.config.d_model // heads) for length in (1500, 3) for _ in names]
    export(
        decode,
        (torch.ones(1, 2, dtype=torch.int64), *map(torch.zeros, shapes)),
        decoder_path,
        input_names=["input_ids", *audio, *past],
        output_names=["logits", *present],
        dynamic_axes={"input_ids": {1: "tokens"}} | {name: {2: "past"} for name in past},
    )
