"""The product by type, against a weight copied for each line."""

from functools import partial

import pytest
import torch
from cases import assert_close, on

import resrgat_fast as rf


def as_written(x, weight, types):
    dense = weight if weight.ndim == 3 else torch.stack([torch.block_diag(*w) for w in weight])
    return torch.bmm(x.unsqueeze(1), dense[types]).squeeze(1)


def with_gradients(product, x, weight, types):
    out = product(x, weight, types)
    d_x, d_weight = torch.autograd.grad(out.sin().sum(), (x, weight))
    return {"out": out, "x": d_x, "weight": d_weight}


def inputs(lines, shape, device, dtype=torch.float64):
    """One large type, small ones in between, and two that never occur."""
    types = torch.tensor([1, 3, 3, 3, 3, 3, 4])[torch.randint(7, (lines,))]
    tensors = torch.randn(lines, torch.Size(shape[:-1]).numel()), torch.randn(6, *shape) / 4
    return *(t.to(device, dtype).requires_grad_() for t in tensors), types.to(device)


@pytest.mark.parametrize("shape", [(70, 67), (3, 5, 18)], ids=["dense", "blocks"])
def test_the_product_as_written(backend, shape):
    found = inputs(40 if backend.interpreted else 700, shape, backend.device)
    assert_close(with_gradients(rf.typed_product, *found), with_gradients(as_written, *found), 1e-9)


@on("triton")
def test_a_weights_gradient_in_pieces(backend, splits):
    found = inputs(70, (2, 3, 4), backend.device)
    assert_close(with_gradients(rf.typed_product, *found), with_gradients(as_written, *found), 1e-9)
    assert max(splits) > 0


def test_nan_stays_in_its_type_and_block(backend):
    x, weight, types = inputs(20, (2, 3, 3), backend.device)
    weight.data[1, 0, 0, 0] = x.data[5, 4] = torch.nan
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[types == 1, 0] = expected[5, 3:] = True
    assert torch.equal(rf.typed_product(x, weight, types).isnan(), expected)


@pytest.mark.no_kernel
def test_refusals(backend):
    x, weight, types = inputs(9, (4, 5), backend.device)
    for arguments, message in [
        ((x, weight, types + 3), r"types holds the type \d, which is outside \[0, 6\)"),
        ((x, weight, types[:8]), r"types must have shape \[9\], got \[8\]"),
        ((x, weight, types.double()), "types must hold integers"),
        ((x, weight.mT, types), r"weight must have shape \[T, 4, D\].* got \[6, 5, 4\]"),
        ((x, weight[0], types), r"weight must have shape .* got \[4, 5\]"),
        ((x, weight.float(), types), "weight has dtype torch.float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            rf.typed_product(*arguments)


@pytest.mark.simulated
@on("triton")
def test_tf32_is_used_only_where_it_is_allowed(backend, request):
    found = inputs(40, (32, 32), backend.device, torch.float32)
    exact = with_gradients(rf.typed_product, *found)
    assert_close(exact, with_gradients(as_written, *found), 1e-5)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    rough = with_gradients(rf.typed_product, *found)
    assert_close(rough, exact, 2e-2)
    assert not any(map(torch.equal, rough.values(), exact.values()))
