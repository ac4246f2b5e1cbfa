import inspect
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from poolsmith.torch import functional
from tests.torch.cases import CASES, IDS, THOROUGH, arguments, first

F = torch.nn.functional
every_case = pytest.mark.parametrize(("name", "keywords"), CASES, ids=IDS)


@pytest.mark.parametrize("name", [n for n in functional.__all__ if not n.startswith("roi")])
def test_signatures_are_pytorchs(name):
    ours, theirs = getattr(functional, name), getattr(F, name)
    assert pickle.loads(pickle.dumps(ours)) is ours
    parameters = inspect.signature(ours).parameters.values()
    if inspect.isbuiltin(theirs):
        listed = ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)
        assert f"{name}({listed})" in theirs.__doc__
    else:
        wanted = inspect.signature(getattr(F, f"{name}_with_indices", theirs)).parameters.values()
        assert [(p.name, p.default) for p in parameters] == [(p.name, p.default) for p in wanted]


@every_case
@pytest.mark.parametrize("planes", [(2, 3), (3,)], ids=["batched", "unbatched"])
def test_values_and_gradients(name, keywords, planes, launched):
    x, rest = arguments(name, keywords, planes=planes)
    ours, theirs = getattr(functional, name), getattr(F, name)
    assert_close(ours(x, **rest), theirs(x, **rest))
    assert len(launched) == 1
    x.requires_grad_()
    # A sum's gradient is one number with strides of 0.
    assert_close(*(torch.autograd.grad(first(f(x, **rest)).sum(), x) for f in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "keywords"), [case for case in CASES if "2d" in case[0]])
def test_other_float_types(name, keywords, dtype, launched):
    x, rest = arguments(name, keywords, dtype)
    tolerance = 8 * torch.finfo(dtype).eps
    found, wanted = (getattr(pools, name)(x, **rest) for pools in (functional, F))
    assert_close(first(found), first(wanted), rtol=tolerance, atol=tolerance)
    assert launched


@pytest.mark.parametrize(("name", "keywords"), [case for case in CASES if "1d" not in case[0]])
def test_channels_last_is_kept(name, keywords):
    x, rest = arguments(name, keywords)
    order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    x = x.contiguous(memory_format=order).requires_grad_()
    y, wanted = (first(getattr(pools, name)(x, **rest)) for pools in (functional, F))
    (grad,) = torch.autograd.grad(y.sum(), x)
    assert_close((y, grad), (wanted, *torch.autograd.grad(wanted.sum(), x)))
    assert y.is_contiguous(memory_format=order)
    assert grad.is_contiguous(memory_format=order) or name.startswith("max_unpool")


def test_views_are_read_in_place():
    base = torch.randn(2, 4, 12, 12)
    for x in (base[:, 1:, 1::2, 3:], base.mT, base[:1].expand(3, -1, -1, -1), base[0].mT):
        with torch.profiler.profile() as profile:
            y = functional.max_pool2d(x, 3, 2)
        assert not {event.name for event in profile.events()} & {"aten::copy_", "aten::clone"}
        assert y.is_contiguous()
        assert_close(y, F.max_pool2d(x, 3, 2))


def test_a_lazily_negated_view_is_read_with_its_sign():
    x = torch.randn(1, 2, 4, 4, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_close(functional.max_pool2d(x, 2), F.max_pool2d(x, 2))


def test_inputs_and_outputs_stay_resizable():
    x = torch.randn(1, 2, 4, 4)
    y = functional.max_pool2d(x, 2)
    assert x.resize_(100).shape == y.resize_(100).shape


def test_nan_infinity_and_ties_pick_pytorchs_cells():
    choices = torch.tensor([0, 0, 1, 1, -math.inf, -math.inf, math.inf, math.nan])
    x = choices[torch.randint(8, (2, 3, 9, 9), generator=torch.Generator().manual_seed(0))]
    for name in ("max_pool2d", "adaptive_max_pool2d"):
        found, wanted = (getattr(p, name)(x, 2, return_indices=True) for p in (functional, F))
        assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, -1])
def test_lp_gradients_at_zero_and_below(p):
    x = torch.tensor(
        [[0.0, 0, 1, -1, 0, 2, -3, 1, math.nan, 1, math.inf, 1, 4]], requires_grad=True
    )
    results = []
    for pools in (functional, F):
        y = pools.lp_pool1d(x, p, 2, ceil_mode=True)
        plain = pools.lp_pool1d(x.detach(), p, 2, ceil_mode=True)
        results.append((plain, y, torch.autograd.grad(y.sum(), x)))
    assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_infinite_norm_is_the_extreme_magnitude(sign, launched):
    x = torch.tensor([[[0.0, 0, 1, -1, 2], [0, 0, -3, 3, -math.inf]]], requires_grad=True)
    found = functional.lp_pool2d(x, sign * math.inf, 2, ceil_mode=True)
    wanted = sign * F.max_pool2d(sign * x.abs(), 2, ceil_mode=True)
    assert launched
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (found, wanted)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "norm"), [("avg_pool3d", ()), ("lp_pool3d", (2,))])
def test_half_volumes_which_pytorch_refuses(name, norm, dtype):
    x = torch.rand(2, 3, 6, 5, 7, generator=torch.Generator().manual_seed(0)).to(dtype)
    results = []
    for pools, volume in ((functional, x), (F, x.float())):
        y = getattr(pools, name)(volume.requires_grad_(), *norm, (3, 2, 2), 1)
        results.append([t.to(dtype) for t in (y, *torch.autograd.grad(y.sum(), volume))])
    assert_close(*results, rtol=4 * torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize("rank", [2, 3])
def test_one_seed_gives_pytorchs_fractional_windows(rank):
    x, results = torch.randn(2, 3, *(11,) * rank), []
    for pools in (functional, F):
        torch.manual_seed(1)
        pool = getattr(pools, f"fractional_max_pool{rank}d")
        results.append((pool(x, 2, output_ratio=(0.6,) * rank, return_indices=True), torch.rand(1)))
    assert_close(*results)


def test_subclasses_and_quantised_tensors_go_to_pytorch(launched):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(1, 2, 4, 4)
    assert type(functional.max_pool2d(x.as_subclass(Tagged), 2)) is Tagged
    assert functional.max_pool2d(torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), 2).is_quantized
    assert not launched


@pytest.mark.parametrize("index", [-1, 16])
def test_an_index_out_of_range_raises_pytorchs_error(index):
    with pytest.raises(RuntimeError, match="invalid max index"):
        functional.max_unpool2d(torch.ones(1, 1, 2, 2), torch.full((1, 1, 2, 2), index), 2)


def _odd_call(rng):
    """A good call, with its input or an argument or two changed to something odd."""
    name, keywords = rng.choice(CASES)
    dtypes = [torch.int64, torch.uint8, torch.bool, torch.float16, torch.complex64]
    x, rest = arguments(name, keywords)
    odd_inputs = [x.to(rng.choice(dtypes)), x[0, 0], x[None], x[:0], x[:, :0], x[..., :1], None]
    rank, rest = int(name[-2]), dict(rest)
    values = [0, -1, 1, 2, 5, 50, 2.0, True, None, "2", (), [2], (2,) * rank, (1,) * 4, np.int8(2)]
    keys = list(inspect.signature(getattr(functional, name)).parameters)[1:]
    for key in rng.sample(keys, rng.randint(0, min(2, len(keys)))):
        rest[key] = rng.choice(values)
    return name, rng.choice(odd_inputs) if rng.random() < 0.25 else x, rest


def _answer(function, x, rest):
    torch.manual_seed(0)
    try:
        return function(x, **rest)
    except Exception as error:
        return type(error)


def test_odd_input_gets_pytorchs_answer_or_its_exception_type():
    rng, calls, refused = random.Random(0), 500 if THOROUGH else 120, 0
    for _ in range(calls):
        name, x, rest = _odd_call(rng)
        found, wanted = (_answer(getattr(pools, name), x, rest) for pools in (functional, F))
        if wanted is NotImplementedError and torch.is_tensor(found) and x.dtype == torch.float16:
            wanted = _answer(getattr(F, name), x.float(), rest).half()  # we serve more types
        if isinstance(wanted, type) or isinstance(found, type):
            refused += 1
            assert found is wanted, (name, rest)
        else:
            loose = {"rtol": 0.01, "atol": 0.01} if x.dtype == torch.float16 else {}
            assert_close(found, wanted, equal_nan=True, msg=f"{name} {rest}", **loose)
    assert 0.2 < refused / calls < 0.8
