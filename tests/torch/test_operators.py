"""The registered operators: PyTorch's checks of them, and its features on top of them."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

from poolsmith import PoolingError, kernels
from poolsmith.core.cache import BoundedCache
from poolsmith.torch import functional
from poolsmith.torch._ops import families
from tests.torch.cases import CASES, IDS, Recorded, arguments, first, slow

F = torch.nn.functional
every_case = pytest.mark.parametrize(("name", "keywords"), CASES, ids=IDS)


@every_case
@pytest.mark.parametrize("watcher", [nullcontext, Recorded], ids=["direct", "dispatched"])
def test_first_and_second_derivatives(name, keywords, watcher):
    x, rest = arguments(name, keywords, torch.float64, planes=(1, 2))

    def call(x):
        return first(getattr(functional, name)(x, **rest))

    with watcher():
        assert gradcheck(call, x.requires_grad_(), fast_mode=True)
        assert gradgradcheck(call, x, fast_mode=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(("name", "keywords"), [case for case in CASES if "2d" in case[0]])
def test_batched_gradients(name, keywords):
    x, rest = arguments(name, keywords, torch.float64, planes=(1, 2))

    def jacobian(pools):
        pool = getattr(pools, name)
        return torch.autograd.functional.jacobian(
            lambda x: first(pool(x, **rest)), x, vectorize=True
        )

    assert_close(jacobian(functional), jacobian(F))


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_an_output_may_be_changed_in_place(name):
    x = torch.randn(1, 2, 6, 6, requires_grad=True)
    results = [getattr(pools, name)(x, 2).relu_().sum() for pools in (functional, F)]
    assert_close(*(torch.autograd.grad(y, x) for y in results))


@slow
def test_opcheck_passes_on_every_operator():
    samples = {}
    for name, keywords in CASES:
        if name.endswith("2d"):
            x, rest = arguments(name, keywords)
            x = x.contiguous(memory_format=torch.channels_last)
            with Recorded() as recorded:
                getattr(functional, name)(x, **rest)
                y = first(getattr(functional, name)(x.requires_grad_(), **rest))
                (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
                grad.sum().backward()
            samples.update(recorded.calls)
    x, boxes = torch.randn(1, 2, 6, 6), torch.tensor([[0, 1, 0.5, 5, 4]])
    for pool in (functional.roi_align, functional.roi_pool):
        with Recorded() as recorded:
            pool(x, boxes, 2)
            pool(x.clone().requires_grad_(), boxes, 2).sum().backward()
        samples.update(recorded.calls)
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("poolsmith::")}
    assert {op.name() for op in samples} == registered
    for op, (x, *others) in samples.items():
        report = torch.library.opcheck(
            op, (x.detach().clone().requires_grad_(x.is_floating_point()), *others)
        )
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["max_pool2d", "adaptive_max_pool2d", "fractional_max_pool2d"])
def test_indices_are_computed_only_for_a_gradient(name, launched):
    x = torch.randn(1, 2, 6, 6, requires_grad=True)
    pool, attributes = getattr(functional, name), (2, 2)[: 1 + name.startswith("fractional")]
    pool(x.detach(), *attributes)
    with torch.no_grad():
        pool(x, *attributes)
    with torch.inference_mode():
        pool(x, *attributes)
    pool(x, *attributes)
    assert launched == [1, 1, 1, 2]


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"])
def test_the_input_is_not_kept_for_the_gradient(name):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.dtype), lambda t: t):
        getattr(functional, name)(torch.randn(1, 2, 6, 6, requires_grad=True), 2)
    assert kept == [torch.uint8] * (name == "max_pool2d")


@pytest.mark.parametrize(
    ("name", "shape", "window", "saved"),
    [
        ("max_pool1d", (2, 300), (256, 7), torch.uint8),
        ("max_pool1d", (2, 300), (257, 7), torch.int16),
        ("max_pool1d", (1, 40000), (33000, 5000), torch.int32),
        ("max_pool2d", (1, 2, 9, 8), (3, 2, 1, 2, True), torch.uint8),
        ("max_pool3d", (1, 2, 8, 8, 8), (7, 1, 3), torch.int16),
        ("adaptive_max_pool2d", (1, 2, 40, 32), (4,), torch.uint8),
        ("adaptive_max_pool2d", (1, 2, 41, 32), ((7, 5),), torch.uint8),
        ("adaptive_max_pool2d", (1, 2, 20, 20), (1,), torch.int16),
    ],
)
def test_a_maximum_saves_its_place_in_the_window(name, shape, window, saved):
    rising = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)  # the last tap wins
    for x in (rising, rising.mul(7).remainder(5), torch.full(shape, -math.inf)):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):  # noqa: B023
            y = getattr(functional, name)(x.requires_grad_(), *window)
        assert [(t.dtype, t.shape) for t in kept] == [(saved, y.shape)]
        results = y, getattr(F, name)(x, *window)
        assert_close(*(torch.autograd.grad(y, x, torch.ones_like(y).cumsum(-1)) for y in results))


@every_case
@pytest.mark.parametrize("stage", ["planning", "running"])
def test_a_fault_in_poolsmith_is_raised_and_not_left_to_pytorch(name, keywords, stage, monkeypatch):
    def fail(*_, **__):
        raise PoolingError("a fault")

    monkeypatch.setattr(families, "launches", BoundedCache(8))
    monkeypatch.setattr(kernels, "prepare", fail if stage == "planning" else lambda *_, **__: fail)
    x, rest = arguments(name, keywords)
    with pytest.raises(PoolingError, match="a fault"):
        getattr(functional, name)(x, **rest)


def test_a_window_of_padding_alone_still_gives_pytorchs_value():
    x = torch.randn(1, 2, 2, 2, requires_grad=True)
    assert_close(*(pools.max_pool2d(x, 2, 1, 1, 3) for pools in (functional, F)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph_with_our_operators(dynamic, launched):
    def network(pools, x):
        y, indices = pools.max_pool2d(x, 2, return_indices=True)
        y = pools.max_unpool2d(y, indices, 2, output_size=x.shape)
        y = pools.lp_pool2d(pools.max_pool2d(y + x, 3, 1, 1), 2, 2)
        y = pools.adaptive_max_pool2d(pools.adaptive_avg_pool2d(y, (None, 4)), 3)
        return pools.avg_pool2d(y, y.shape[2:], divisor_override=3)

    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for size in [(12, 15), (17, 21)][: 1 + dynamic]:
        x = torch.randn(2, 3, *size, requires_grad=True)
        launched.clear()
        compiles = size[0] == 12 or torch.__version__ < "2.13"  # whose pools guard on a parity
        with torch.compiler.set_stance("default" if compiles else "fail_on_recompile"):
            found, wanted = compiled(functional, x), network(F, x)
        assert len(launched) == 7
        assert_close(found, wanted)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, wanted)))


@every_case
def test_each_function_compiles(name, keywords, launched):
    x, rest = arguments(name, keywords)
    compiled = torch.compile(getattr(functional, name), fullgraph=True, backend="eager")
    assert_close(compiled(x, **rest), getattr(F, name)(x, **rest))
    assert launched


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_gives_the_same_types(name, keywords, dtype):
    x, rest = arguments(name, keywords, dtype)
    with torch.autocast("cpu"):
        assert_close(getattr(functional, name)(x, **rest), getattr(F, name)(x, **rest))


@every_case
def test_another_device_goes_to_pytorch(name, keywords):
    x, rest = arguments(name, keywords)
    rest = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in rest.items()}
    with Recorded() as recorded:
        y = first(getattr(functional, name)(x.to("meta"), **rest))
    assert y.is_meta
    assert {name.split("::")[0] for name in recorded.names} == {"aten"}


def test_function_transforms_and_forward_mode_work():
    x, tangent = torch.randn(2, 4, 3, 6, 6).unbind()

    def transformed(pools):
        per_sample = torch.vmap(torch.func.grad(lambda x: pools.avg_pool2d(x, 2).square().sum()))
        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(pools.max_pool2d(forward_ad.make_dual(x, tangent), 2))
            return per_sample(x), pushed.tangent

    assert_close(transformed(functional), transformed(F))


def test_the_profiler_sees_the_operator():
    with torch.profiler.profile() as profile:
        functional.max_pool2d(torch.randn(1, 2, 6, 6), 2)
    assert "poolsmith::max_pool" in {event.name for event in profile.events()}
