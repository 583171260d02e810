"""One interface over torch_npu's profiler and PyTorch's own. docs/pytorch-devices.md describes it."""
