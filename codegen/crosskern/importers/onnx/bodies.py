"""The limit on ONNX's loops and recurrent layers, which are unrolled."""

MAX_STEPS = 1024  # of one loop, with those inside it: the time to compile grows with the square
