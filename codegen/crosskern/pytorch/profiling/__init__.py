"""One interface over torch_npu's profiler and PyTorch's own. docs/profile.md describes it."""
