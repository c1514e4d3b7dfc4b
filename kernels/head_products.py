"""The products by head around attention's wide and narrow parts. cuBLAS is the kernel.

`lines` are `[N, H C]`, a weight is `[H C, K]`, and a part is `[H, N, K]`.
"""

import torch
from torch import Tensor

from ..core.precision import cast


def by_head(lines: Tensor, heads: int) -> Tensor:
    """A `[H, N, C]` view."""
    size, channels = lines.shape[0], lines.shape[1] // heads
    return lines.as_strided((heads, size, channels), (channels, lines.stride()[0], 1))


def weight_by_head(weight: Tensor, heads: int) -> Tensor:
    """A `[H, C, K]` view."""
    return weight.view(heads, weight.shape[0] // heads, weight.shape[1])


def to_part(lines: Tensor, weight: Tensor) -> Tensor:
    """`part^h = W_h^T lines^h`, from both by head."""
    return torch.bmm(lines, weight, out=lines.new_empty(*lines.shape[:2], weight.shape[2]))


def batch_product_into(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    """As `product_into`, in the dtype of `b`."""
    a = cast(a, b.dtype)
    if out.dtype is not a.dtype:
        narrow = torch.bmm(a, b, out=a.new_empty(out.shape))
        out.add_(narrow) if adds else out.copy_(narrow)
    elif adds:
        torch.baddbmm(out, a, b, out=out)
    else:
        torch.bmm(a, b, out=out)
