"""Each op's allocations, order of steps and autograd, written once above the two kernel backends.

`op.py` says what an op is.
"""
