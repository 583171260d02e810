"""From a model to a C++ project."""

from crosskern.compiler.pipeline import compile_graph, compile_model

__all__ = ["compile_graph", "compile_model"]
