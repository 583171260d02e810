"""Quantises ONNX models, and spoils the scales of one layer of an ONNX or TFLite model."""

import logging
from functools import partial

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import numpy_helper
from onnxruntime import quantization

from crosskern.fuzzing.writers.tflite import packed

_OPS = schema.BuiltinOperator
_WEIGHTED = _OPS.CONV_2D, _OPS.DEPTHWISE_CONV_2D, _OPS.FULLY_CONNECTED
_UNSCALED = _OPS.AVERAGE_POOL_2D, _OPS.MAX_POOL_2D, _OPS.RESHAPE, _OPS.PAD


def quantised_by_onnxruntime(source, path, feeds, form="QDQ", **options):
    """`form` is QDQ, QOperator or dynamic."""

    class Samples(quantization.CalibrationDataReader):
        get_next = staticmethod(partial(next, iter(feeds), None))

    model = onnx.load(source)
    if any(not opset.domain and opset.version < 13 for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, 13)
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(model, path, **options)
        else:
            quantization.quantize_static(model, path, Samples(), quantization.QuantFormat[form], **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


class TfliteScales:
    """Each method gives the bytes of the model with one layer changed."""

    def __init__(self, path):
        self._content = path.read_bytes()
        model, graph = self._opened()
        names = {graph.tensors[op.outputs[0]].name.decode(): _code(model, op) for op in graph.operators}
        self.weighted = [name for name, code in names.items() if code in _WEIGHTED]
        self.layers = [name for name, code in names.items() if code in (*_WEIGHTED, _OPS.ADD)]

    def output(self, name, factor):
        """Multiplies the result's scale, and mends what depends on it, as a quantiser would."""
        model, graph = self._opened()
        changed = {self._operator(graph, name).outputs[0]}
        for op in graph.operators:
            if op.inputs[0] in changed and _code(model, op) in _UNSCALED:
                changed.add(op.outputs[0])
            elif op.inputs[0] in changed and _code(model, op) in _WEIGHTED:
                _requantise(model, graph.tensors[op.inputs[2]], factor, np.int32)
        for number in changed:
            _rescale(graph.tensors[number], factor)
        return packed(model)

    def output_alone(self, name, factor):
        """Multiplies the result's scale, and changes nothing else."""
        model, graph = self._opened()
        _rescale(graph.tensors[self._operator(graph, name).outputs[0]], factor)
        return packed(model)

    def weights(self, name, factor):
        model, graph = self._opened()
        for number, dtype in zip(self._operator(graph, name).inputs[1:], (np.int8, np.int32), strict=True):
            _requantise(model, graph.tensors[number], factor, dtype)
        return packed(model)

    def _opened(self):
        model = schema.ModelT.InitFromPackedBuf(self._content)
        return model, model.subgraphs[0]

    def _operator(self, graph, name):
        return next(op for op in graph.operators if graph.tensors[op.outputs[0]].name.decode() == name)


def _code(model, op):
    stored = model.operatorCodes[op.opcodeIndex]
    return max(stored.builtinCode, stored.deprecatedBuiltinCode)


def _rescale(tensor, factor):
    tensor.quantization.scale = tensor.quantization.scale * np.float32(factor)


def _requantise(model, tensor, factor, dtype):
    _rescale(tensor, factor)
    buffer = model.buffers[tensor.buffer]
    buffer.data = _divided(np.frombuffer(buffer.data.tobytes(), dtype), factor).view(np.uint8)


def _divided(codes, factor):
    return np.clip(np.rint(codes / factor), np.iinfo(codes.dtype).min, np.iinfo(codes.dtype).max).astype(codes.dtype)


class OnnxScales:
    """The same for the convolutions of a QDQ or QOperator model, whose weights have a zero point of 0."""

    def __init__(self, path):
        self._path = path
        nodes = onnx.load(path).graph.node
        self._producers = {name: node for node in nodes for name in node.output}
        quantisers = {node.input[0]: node.input[1] for node in nodes if node.op_type == "QuantizeLinear"}
        self._layers = {}  # the names of the weights, their scale, the result's scale and the bias
        for node in nodes:
            name = node.name or node.output[0]
            if node.op_type == "QLinearConv":
                self._layers[name] = (*node.input[3:5], node.input[6], node.input[8:])
            elif node.op_type == "Conv" and node.output[0] in quantisers:
                self._layers[name] = (*self._producers[node.input[1]].input[:2], quantisers[node.output[0]], [])
        self.layers = self.weighted = [*self._layers]

    def output(self, name, factor):
        model, scale = onnx.load(self._path), self._layers[name][2]
        readers = (node for node in model.graph.node if node.op_type == "QLinearConv" and node.input[1] == scale)
        return self._changed(model, factor, scale, [bias for node in readers for bias in node.input[8:]])

    def weights(self, name, factor):
        codes, scale, _, bias = self._layers[name]
        return self._changed(onnx.load(self._path), factor, scale, [codes, *bias])

    def _changed(self, model, factor, scale, codes):
        for tensor in model.graph.initializer:
            if tensor.name in (scale, *codes):
                old = numpy_helper.to_array(tensor)
                new = old * np.float32(factor) if tensor.name == scale else _divided(old, factor)
                tensor.CopyFrom(numpy_helper.from_array(np.asarray(new), tensor.name))
        return model.SerializeToString()
