"""The routes do all that they say and nothing else, and leave small calls to PyTorch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poolsmith.torch as pt

F = torch.nn.functional
ROUTES = {
    "accelerate": lambda model: pickle.loads(pickle.dumps(pt.accelerate(model))),
    "accelerated": lambda model: pt.accelerated()(model.forward),
    "backend": lambda model: torch.compile(model, backend="poolsmith", fullgraph=True),
    "both": lambda model: torch.compile(pt.accelerate(model), backend="poolsmith", fullgraph=True),
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def step(function, x):
    y = function(x := x.detach().requires_grad_())
    return y, y.stride(), torch.autograd.grad(y, x, torch.ones_like(y).cumsum(1))


@pytest.mark.filterwarnings("ignore")
def test_transformers_stay_on_their_fused_path(launched):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    frames, padding = torch.randn(2, 12, 16), torch.arange(12) >= torch.tensor([[12], [7]])
    nested = torch.nested.nested_tensor([frames[0], frames[1, :7]])

    @torch.no_grad()
    def outputs(model=encoder):
        attended, _ = encoder.layers[0].self_attn(nested, nested, nested, need_weights=False)
        encoded = model(frames, src_key_padding_mask=padding)
        return F.avg_pool1d(encoded.mT, 12), attended.to_padded_tensor(0)

    wanted = outputs()
    with pt.accelerated(), pt.accelerated():
        assert_close(outputs(), wanted)
    assert len(launched) == 1
    assert_close(outputs(torch.jit.script(encoder)), wanted)
    compiled = torch.compile(encoder, backend="eager", fullgraph=True)
    assert_close(compiled(frames), encoder(frames))
    assert_close(torch.export.export(encoder, (frames,)).module()(frames), encoder(frames))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("shape", "size"), [((1, 16, 400), 5), ((1, 16, 40, 40), 4)])
def test_local_response_norm(route, shape, size, launched, usual_sizes):
    norm, x = nn.LocalResponseNorm(size, 0.1), torch.randn(shape)
    assert_close(step(ROUTES[route](copy.copy(norm)), x), step(norm, x))
    assert len(launched) == 2


@pytest.mark.filterwarnings("ignore")
def test_an_accelerated_norm_is_captured_without_poolsmith(launched):
    model, x = pt.accelerate(nn.Sequential(nn.LocalResponseNorm(3))), torch.randn(1, 4, 5, 5)
    exported = [torch.export.export(model, (x,), strict=s).module() for s in (False, True)]
    for captured in (torch.jit.script(model), torch.fx.symbolic_trace(model), *exported):
        assert_close(captured(x), F.local_response_norm(x, 3))
    assert not launched


@pytest.mark.parametrize("route", ["accelerated", "backend"])
@pytest.mark.parametrize(
    ("mean", "launches"),
    [
        (lambda x: x.mean((2, 3)), 2),
        (lambda x: torch.mean(x, dim=[-1, -2], keepdim=True), 2),
        (lambda x: x.flatten(2).mean(-1), 2),
        (lambda x: x.mean((1, 2, 3), True) + x.mean(3, True) + x.mean(), 0),
        (lambda x: x.mean((2, 3), dtype=torch.float64), 0),
    ],
)
def test_a_mean_over_the_spatial_axes(route, mean, launches, launched):
    x = torch.randn(2, 9, 5, 6).contiguous(memory_format=torch.channels_last)
    assert_close(step(ROUTES[route](Calls(mean)), x), step(mean, x))
    assert len(launched) == launches


def test_the_context_takes_an_exported_models_operators(launched):
    x, model = torch.randn(1, 2, 8, 8), nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2))
    exported = torch.export.export(model, (x,)).module()
    assert_close(pt.accelerated()(exported.forward)(x), model(x))
    assert len(launched) == 2


@pytest.mark.parametrize("strict", [False, True])
def test_an_exportable_model_is_captured_without_poolsmith(strict):
    x, model = torch.randn(1, 2, 8, 8), nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(3))
    program = torch.export.export(pt.exportable(pt.accelerate(model)), (x,), strict=strict)
    assert not [node for node in program.graph.nodes if "poolsmith" in str(node.target)]
    assert_close(program.module()(x), model(x))


HELD = torch.zeros(1, 2, 8, 8)
NINES = torch.full((4, 2, 3), 9.0)


@torch.library.custom_op("tests::overwrite", mutates_args=())
def overwrite(other: torch.Tensor) -> torch.Tensor:
    HELD.view(-1)[:2] = 9
    return other.clone()


overwrite.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "write",
    [
        lambda v: F.batch_norm(NINES, v, torch.ones(2), training=True, momentum=1.0),
        lambda v: F.instance_norm(NINES, running_mean=v, running_var=torch.ones(2), momentum=1.0),
        lambda v: torch.batch_norm(NINES, None, None, v, torch.ones(2), True, 1.0, 1e-5, False),
        lambda v: F.embedding(torch.tensor([0]), v.view(1, 2), max_norm=0.1),
        lambda v: torch.add(NINES[0, :, 0], 1, out=v),
        lambda v: torch._foreach_add_([v], 9),
        lambda v: overwrite(NINES),
    ],
)
def test_a_rewrite_sees_every_write(write):
    def pools(x):
        first = F.max_pool2d(x, 3, 1, 1)
        kept = write(x.view(-1)[:2])
        return first, F.max_pool2d(x, 5, 1, 2), kept

    results = []
    for function in (pools, torch.compile(pools, backend="poolsmith", fullgraph=True)):
        HELD.zero_().view(-1)[:2] = 1
        results.append(function(HELD)[:2])
    assert results[0][1].max() != 1
    assert_close(*results)


@pytest.mark.parametrize(
    ("shape", "window", "last", "learns", "ours"),
    [
        ((1, 4, 8, 8), (2,), False, False, False),
        ((1, 12, 8, 8), (5, 1, 2), False, False, True),
        ((1, 64, 14, 14), (2,), False, False, True),
        ((1, 64, 14, 14), (2,), True, False, False),
        ((1, 64, 14, 14), (2,), False, True, False),
        ((1, 64, 40, 40), ([2, 2],), True, False, True),
        ((1, 64, 40, 40), (2,), False, True, True),
        ((1, 3, 40, 40), (2,), True, False, True),
    ],
)
def test_small_calls_are_pytorchs(shape, window, last, learns, ours, launched, usual_sizes):
    x = torch.randn(shape).to(memory_format=torch.channels_last if last else None)
    x.requires_grad_(learns)
    assert_close(pt.functional.max_pool2d(x, *window), F.max_pool2d(x, *window))
    assert bool(launched) == ours


@pytest.mark.parametrize("route", ["accelerate", "accelerated", "backend"])
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool1d(3, 2),
        nn.MaxPool1d(3, 2),
        nn.MaxPool1d(2, return_indices=True),
        nn.AdaptiveAvgPool1d(5),
        nn.AdaptiveMaxPool1d(5),
        nn.LPPool1d(2, 3),
    ],
    ids=str,
)
def test_transposed_signals_lie_as_pytorchs(route, learns, pool, launched):
    def results(model, x):
        ys = y if isinstance(y := model(x), tuple) else (y,)
        grads = torch.autograd.grad(ys[0], x, torch.ones_like(ys[0]).cumsum(1)) if learns else ()
        return [(tensor, tensor.stride()) for tensor in (*ys, *grads)]

    ours = ROUTES[route](copy.deepcopy(pool))
    for x in (torch.randn(2, 30, 9).mT, torch.randn(2, 60, 12)[:, ::2, :9].mT):
        assert_close(results(ours, x.requires_grad_(learns)), results(pool, x))
    assert launched


@pytest.mark.parametrize("pool", [F.avg_pool1d, F.max_pool1d])
def test_a_folded_pad_still_makes_a_signal_contiguous(pool, launched):
    def padded(x):
        return pool(F.pad(x.mT.relu(), (1, 1)), 3, 1).view(2, -1)

    x = torch.randn(2, 30, 9)
    assert_close(step(ROUTES["backend"](padded), x), step(padded, x))
    assert launched


def test_a_small_norm_with_a_gradient_is_pytorchs_unless_p_is_infinite(launched, usual_sizes):
    x = torch.randn(1, 4, 8, 8, requires_grad=True)
    assert_close(pt.functional.lp_pool2d(x, 2, 2), F.lp_pool2d(x, 2, 2))
    assert not launched
    largest = pt.functional.lp_pool2d(x, norm_type=torch.inf, kernel_size=2)
    assert_close(largest, F.max_pool2d(x.abs(), 2))


def test_what_pytorch_lacks_is_ours_at_any_size(usual_sizes):
    x = torch.ones(1, 1, 2, 2, 2, dtype=torch.bfloat16)
    assert pt.functional.avg_pool3d(x, 2).item() == 1
    for odd in (torch.ones(64, 64, 1).to_sparse(), torch.ones(1, 64, 64, device="meta").cfloat()):
        with pytest.raises((RuntimeError, NotImplementedError)):
            pt.functional.max_pool2d(odd, 99)


def test_a_remembered_call_serves_only_its_like():
    x = torch.randn(1, 2, 4, 4, 4)
    pool = pt.functional.max_pool3d
    for _ in range(2):
        assert_close(pool(x, 2), F.max_pool3d(x, 2))
        assert_close(pool(torch._neg_view(x), 2), F.max_pool3d(-x, 2))
        assert pool(x.to("meta"), 2).is_meta
        assert pool(x.bfloat16(), 2).dtype == torch.bfloat16
        with torch.autocast("cpu"):
            assert pool(x.bfloat16(), 2).dtype == torch.float32
        with pytest.raises(TypeError):
            pool(x, 2.0)
        assert_close(step(lambda x: pool(x, 2), x), step(lambda x: F.max_pool3d(x, 2), x))
