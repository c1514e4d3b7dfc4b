"""Each op in plain PyTorch: what it means, and what runs on devices without kernels.

The modules hold the arithmetic. The package's attributes of the same names are the public ops,
with their checks, pinned to it.
"""
