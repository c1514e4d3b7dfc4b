"""What each op means: its inputs, their shapes, and its arithmetic in plain PyTorch.

This is also what runs on devices without kernels. The package's attributes `edge_mlp`,
`segment_attention` and so on are the public ops, with their checks, pinned to it.

An op's inputs are a named tuple: floating tensors, then `Ids`, then options. `shapes()` gives the
shape that each floating tensor must have if it is not None.
"""
