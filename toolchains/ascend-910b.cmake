# The host's side of Ascend 910B, with its default compiler. src/ascend-910b/kernels.cmake builds the kernels.
