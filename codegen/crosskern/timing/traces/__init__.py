"""What PyTorch's and torch_npu's profilers wrote, as profiles. Reading it needs neither."""
