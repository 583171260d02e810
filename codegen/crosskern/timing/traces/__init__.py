"""Reads the traces of PyTorch's and torch_npu's profilers as profiles, without importing either package."""
