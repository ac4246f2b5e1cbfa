"""`roi_align` and `roi_pool` on tensors, without torchvision."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import poolsmith as ps
from poolsmith.torch import functional as F
from tests.dialects.frameworks.test_regions import RECORDED, arrays_of
from tests.vendors.boxes import random_boxes

both = pytest.mark.parametrize("pool", [F.roi_align, F.roi_pool])
X = torch.randn(2, 3, 6, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
BOXES = torch.from_numpy(random_boxes(np.random.default_rng(0), 6, X.shape))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_values_and_gradients_are_torchvisions(layout):
    for case in RECORDED:
        x, boxes, y, grad, dx = map(torch.from_numpy, arrays_of(case))
        x = x.clone(memory_format=layout).requires_grad_()
        found = getattr(F, case["name"])(x, boxes, **case["attributes"])
        assert_close((found, *torch.autograd.grad(found, x, grad)), (y, dx))
        assert found.is_contiguous(memory_format=layout) or x[0, 0].numel() == 1


@both
def test_second_derivatives(pool):
    inputs = X.clone().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: pool(x, BOXES, 2), inputs, fast_mode=True)


@both
def test_a_list_holds_each_images_boxes(pool):
    rows = BOXES[BOXES[:, 0].argsort()]
    listed = [rows[rows[:, 0] == image, 1:] for image in range(2)]
    assert_close(pool(X, listed, (2, 3)), pool(X, rows, (2, 3)))
    half = pool(X.bfloat16(), rows.bfloat16(), 2)
    assert_close(half, pool(X.bfloat16().float(), rows.bfloat16().float(), 2).bfloat16())


@both
def test_no_boxes(pool):
    x = X.clone().requires_grad_()
    y = pool(x, [BOXES[:0, 1:]], 2)
    assert y.shape == (0, 3, 2, 2)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 0 * X)


@both
@pytest.mark.parametrize("backend", ["poolsmith", "aot_eager"])
def test_compiles_whole(pool, backend):
    def step(function):
        y = function(x := X.clone().requires_grad_(), BOXES, (2, 3), 0.5)
        return y, torch.autograd.grad(y, x, y)

    torch.compiler.reset()
    assert_close(step(torch.compile(pool, fullgraph=True, backend=backend)), step(pool))


@both
def test_refusals(pool):
    for arguments, message in [
        ((X, BOXES * torch.nan, 2), "corners must be numbers"),
        ((X[:1], BOXES, 2), "batch index"),
        ((X, BOXES[:, 1:], 2), "each needs a row"),
        ((X, [BOXES], 2), "a list of boxes"),
        ((X, BOXES.numpy(), 2), "must be a tensor"),
        ((X.numpy(), BOXES, 2), "input is a ndarray"),
        ((X, BOXES, 0), "output_size=0"),
        ((X.long(), BOXES, 2), "float type"),
    ]:
        with pytest.raises(ps.PoolingError, match=message):
            pool(*arguments)


@both
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused_and_not_zero(pool):
    with pytest.raises(ps.PoolingError, match=f"{pool.__name__} is not offered by forward-mode"):
        torch.func.jvp(lambda x: pool(x, BOXES, 2), (X,), (X,))
    one = torch.ones((), dtype=X.dtype)  # a map without a tangent is a constant
    assert_close(*torch.func.jvp(lambda gain: gain * pool(X, BOXES, 2), (one,), (one,)))


@both
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_size_may_be_an_array(pool, kind):
    assert_close(pool(X, BOXES, kind([2, 3])), pool(X, BOXES, (2, 3)))
