"""TFLite models for tests, and LiteRT's reference kernels to run them."""

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from crosskern.fuzzing.writers.tflite import Op, Tensor, fixed, inputs_of, serialise

__all__ = ["Op", "Tensor", "fixed", "given", "inputs_of", "run_reference", "serialise"]


def given(values, dtype=None, **more):
    return fixed(values, dtype or values.dtype.name, is_input=True, **more)


def run_reference(content, *runs):
    """The outputs of each run, for its inputs, of one fresh interpreter."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    for port, array in zip(interpreter.get_input_details(), runs[0], strict=True):
        interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    results = []
    for arrays in runs:
        for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        results.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return results
