"""What PyTorch, JAX, Dask and NumPy expect of code that takes their arrays."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import poolsmith as ps
from poolsmith import ndimage
from poolsmith.torch import functional
from tests.kernels.processes import script_output

POOL = ps.parse("max_pool(2)")
SEVENS = torch.full((4, 4), 7.0)


@pytest.mark.parametrize(
    "write",
    [
        lambda out: POOL(SEVENS, out=out),
        lambda out: POOL.reference(SEVENS, out=out),
        lambda out: POOL(SEVENS, return_indices=True, out=(out, torch.zeros(2, 2).long())),
        lambda out: POOL.backward(torch.ones(1, 1), torch.ones(2, 2), out=out[:]),
        lambda out: ndimage.maximum_filter(np.full((2, 2), 7, "f"), 3, output=out),
    ],
)
def test_autograd_learns_that_out_was_written(write):
    weight, saved = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (weight * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_be_an_inference_tensor():
    with torch.inference_mode():
        assert POOL(SEVENS, out=torch.zeros(2, 2)).tolist() == [[7, 7]] * 2


def test_a_negated_view_is_read_but_is_no_out():
    negated = torch.complex(SEVENS, SEVENS).conj().imag
    assert POOL(negated).tolist() == [[-7, -7]] * 2
    with pytest.raises(ps.PoolingError, match="negated"):
        POOL(SEVENS, out=negated[:2, :2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_can_still_be_resized(dtype):
    x, out = torch.ones(4, dtype=dtype), torch.zeros(2, dtype=dtype)
    assert POOL(x, out=out).tolist() == [1, 1]
    assert (len(x.resize_(100)), len(out.resize_(100))) == (100, 100)


@pytest.mark.filterwarnings("ignore")
def test_what_pytorch_would_lose_is_refused_by_name():
    with forward_ad.dual_level(), pytest.raises(ps.PoolingError, match="tangent"):
        POOL(forward_ad.make_dual(SEVENS, SEVENS))
    with pytest.raises(ps.PoolingError, match="tangent"):
        torch.func.jvp(POOL, (SEVENS,), (SEVENS,))
    with pytest.raises(ps.PoolingError, match=r"torch\.jit is tracing"):
        torch.jit.trace(lambda x: POOL(x) + 1, SEVENS)
    for pre_dispatch in (False, True):
        with pytest.raises(ps.PoolingError, match="make_fx is tracing"):
            make_fx(lambda x: POOL(x) + 1, pre_dispatch=pre_dispatch)(SEVENS)
    with pytest.raises(ps.PoolingError, match="cannot be pooled"):
        torch.vmap(POOL)(SEVENS)


@pytest.mark.parametrize("start", [0, 1])
def test_a_view_of_no_memory_is_refused(start):
    with pytest.raises(ps.PoolingError, match="no memory"):
        torch.func.functionalize(lambda x: POOL((x + 1)[start:]))(SEVENS)
    view = torch.ones(2, 4, 64, 64)[start:]
    view.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(ps.PoolingError, match="no memory"):
        POOL(view)
    with pytest.raises(RuntimeError, match="freed"):
        functional.max_pool2d(view, 2)


def test_a_tensor_that_jax_is_tracing_is_refused_by_name():
    script = """
        import jax, numpy as np, poolsmith as ps
        for transform in (jax.jit, jax.grad, jax.vmap):
            try:
                transform(lambda x: ps.max_pool(x, 2).sum())(np.ones((2, 4), "f"))
            except ps.PoolingError as error:
                print(str(error)[:16])
    """
    assert script_output(script, JAX_PLATFORMS="cpu").splitlines() == ["JAX is tracing x"] * 3


@pytest.mark.parametrize("device", [3, 11])
def test_pinned_memory_is_the_cpus(device):
    class Pinned:
        __dlpack__ = staticmethod(np.arange(4.0).__dlpack__)

        def __dlpack_device__(self):
            return device, 0

    assert POOL(Pinned()).tolist() == [1, 3]


def test_dasks_query_planning_is_refused_by_name():
    script = """
        import dask.array as da, poolsmith as ps
        try:
            ps.max_pool(da.ones((8, 8), chunks=4), 2)
        except ps.PoolingError as error:
            print(error)
    """
    assert "query planning" in script_output(script, DASK_ARRAY__QUERY_PLANNING="True")


@pytest.mark.parametrize(("code", "side"), [("f4", 18), (">f4", 18), ("f4", 518)])
def test_a_results_dtype_has_nothing_from_an_earlier_call(code, side):
    POOL(np.zeros((side, 22 * side), np.dtype(code, metadata={"unit": "K"})))
    dtype = POOL(np.zeros((side, 22 * side), code)).dtype
    assert (dtype, dtype.metadata) == (np.dtype(code), None)
