"""`torch.compile(backend="poolsmith")` against plain PyTorch: values, gradients, what it did."""

import logging
import math
import random
import re
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poolsmith.torch as pt
from tests.torch.cases import CASES, THOROUGH, arguments

F = torch.nn.functional
INF = math.inf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def rewrites(caplog):
    """Call it for a count of what the log says was done: sent, moved, folded and made."""
    caplog.set_level(logging.INFO, "poolsmith")
    torch.compiler.reset()

    def read():
        counts = Counter()
        for record in caplog.records:
            if record.name.startswith("poolsmith"):
                for verb, n in re.findall(r"(sent|moved|folded|made) .*?\((\d+)\)", record.message):
                    counts[verb] += int(n)
        caplog.clear()
        return counts

    return read


def awkward(shape=(2, 3, 9, 8), seed=0):
    """Few values, so many ties. The planes run from all -inf, through negative, to NaN and inf."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.tensor([-INF, -INF, -2, -1, -0.0, 0, 0, 1, 1, 6, 7, 7, INF, math.nan])
    planes = math.prod(shape[:2])
    reach = torch.linspace(2, len(values), planes).view(*shape[:2], *[1] * (len(shape) - 2))
    return values[(torch.rand(shape, generator=generator) * reach).long()]


def outcome(function, x, train):
    """The results, their gradient, and the input as the function left it."""
    leaf = x.clone().requires_grad_(train)
    given = leaf.clone()
    torch.manual_seed(0)
    results = function(given)
    results = list(results) if isinstance(results, tuple | list) else [results]
    live = [y for y in results if y.requires_grad]
    # Small integers add up exactly, in any order.
    weights = [torch.arange(y.numel()).view(y.shape).remainder(5).add(1).to(y.dtype) for y in live]
    return results, live and torch.autograd.grad(live, leaf, weights), given


def check(function, x=None, *, train, exact=True, **options):
    x = awkward() if x is None else x
    compiled = torch.compile(function, backend="poolsmith", **options)
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    found, wanted = outcome(compiled, x, train), outcome(function, x, train)
    assert_close(found, wanted, equal_nan=True, **tolerance)


@pytest.mark.parametrize("channels_last", [False, True])
def test_every_pool_runs_on_the_kernels_and_keeps_its_strides(channels_last, rewrites, launched):
    cases = [(name, *arguments(name, keywords)) for name, keywords in CASES]
    if channels_last:
        cases = [(n, x.movedim(1, -1).contiguous().movedim(-1, 1), k) for n, x, k in cases]

    def pools():
        return [getattr(F, name)(x, **rest) for name, x, rest in cases]

    found = torch.compile(pools, backend="poolsmith", fullgraph=True)()
    assert len(launched) == len(cases) == rewrites()["sent"]
    assert_close(found, pools(), check_stride=True)


def test_other_spellings_and_accelerated_modules(rewrites, launched):
    module = pt.accelerate(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)))

    def pools(x):
        return (
            module(x),
            torch.max_pool2d(x.relu(), [2, 2]),
            torch.ops.aten.max_pool2d.default(torch.ops.aten.relu.default(x), [2, 2]),
            F.max_pool2d(input=torch.relu(x), kernel_size=2),
            torch.ops.aten.max_pool2d(self=x.relu(), kernel_size=[2, 2]),
            F.interpolate(x, scale_factor=0.5, mode="area"),
            F.interpolate(x, (3, 3)),
        )

    check(pools, train=True, exact=False)
    assert rewrites() == {"sent": 6, "moved": 5}


def test_a_result_that_is_squeezed_in_place_keeps_its_strides():
    def pool(x):
        return F.avg_pool2d(x, 2).squeeze_(0)

    x = awkward((1, 6, 9, 8)).contiguous(memory_format=torch.channels_last)
    found = torch.compile(pool, backend="poolsmith")(x)
    assert_close(found, pool(x), equal_nan=True, check_stride=True)


def test_inductors_settings_are_ignored_with_a_warning(rewrites, caplog):
    check(_block, train=False, mode="reduce-overhead")
    assert "ignores {'mode': 'reduce-overhead'}" in caplog.text
    assert rewrites()["moved"] == 1


def _statement(x):
    y = x * 1
    y.relu_()
    return F.max_pool2d(y, 3, 2, 1)


def _read_twice(x):
    y = x.relu()
    return F.max_pool2d(y, 2), y * 2


def _seen_through_a_view(x):
    y = x * 1
    view = y[0]
    return F.max_pool2d(F.relu(y, inplace=True), 2), view


def _seen_through_dropout(x):
    y = x * 1
    return F.max_pool2d(F.dropout(y, training=False).relu_(), 2), y


def _input_changes(x):
    y = x.relu()
    x.neg_()
    return F.max_pool2d(y, 2)


def _result_changes(x):
    y = F.max_pool2d(x.relu(), 2)
    y[0] = 3
    z = F.max_pool2d(x.relu(), 3)
    z.view(-1).sub_(4)
    return y * 1, z * 1


def _result_changes_after_a_break(x):
    y = F.max_pool2d(x.relu(), 2)
    torch._dynamo.graph_break()
    return F.max_pool2d(y.sub_(3).relu(), 2)


def _gradient_mode_changes(x):
    y = x.relu()
    with torch.no_grad():
        return F.max_pool2d(y, 2)


def _block(x):
    return F.max_pool2d(x.relu(), 2)


# Each function, and how many activations move without a gradient and with one.
MOVES = {
    "relu": (lambda x: F.max_pool2d(F.relu(x), 3, 1, 1), 1, 1),
    "adaptive": (lambda x: F.adaptive_max_pool2d(x.relu(), (4, 3)), 1, 1),
    "fractional": (lambda x: F.fractional_max_pool2d(x.relu(), 2, 4), 1, 1),
    "signal": (lambda x: F.max_pool1d(x.flatten(2).relu(), 3, ceil_mode=True), 1, 1),
    "threshold": (lambda x: F.max_pool2d(F.threshold(x, 1, 0), 2), 1, 1),
    "falling threshold": (lambda x: F.max_pool2d(F.threshold(x, 0, 3), 2), 0, 0),
    "relu6 of relu": (lambda x: F.max_pool2d(F.relu6(x.relu()), 2), 2, 0),
    "clamp": (lambda x: F.max_pool2d(x.clamp(min=0), 2), 1, 0),
    "clamp by tensor": (lambda x: F.max_pool2d(x.clamp(min=x.flip(-1)), 2), 0, 0),
    "leaky": (lambda x: F.max_pool2d(F.leaky_relu(x * 1, 0.25, True), 2), 1, 0),
    "falling leaky": (lambda x: F.max_pool2d(F.leaky_relu(x, -0.5), 2), 0, 0),
    "flat leaky": (lambda x: F.max_pool2d(F.leaky_relu(x, 0.0), 2), 0, 0),
    "average": (lambda x: F.avg_pool2d(x.relu(), 2), 0, 0),
    "indices": (lambda x: F.max_pool2d(x.relu(), 2, return_indices=True), 0, 0),
    "only padding": (lambda x: F.max_pool2d(x[..., :2, :2].detach().relu(), 2, 1, 1, 3), 0, 0),
    "in place": (lambda x: F.max_pool2d(F.relu(x * 1, inplace=True), 2), 1, 1),
    "in place on the input": (lambda x: F.max_pool2d(x.relu_(), 2), 0, 0),
    "statement": (_statement, 1, 1),
    "read twice": (_read_twice, 0, 0),
    "view": (_seen_through_a_view, 0, 0),
    "dropout": (_seen_through_dropout, 0, 0),
    "input changes": (_input_changes, 1, 1),
    "result changes": (_result_changes, 2, 2),
    "graph break": (_result_changes_after_a_break, 2, 2),
    "no_grad": (_gradient_mode_changes, 1, 0),
    "checkpoint": (lambda x: checkpoint(_block, x, use_reentrant=False).mul_(2), 1, 1),
}


@pytest.mark.parametrize("name", MOVES)
def test_an_activation_moves_only_where_nothing_can_tell(name, rewrites):
    function, *moved = MOVES[name]
    for train in (False, True):
        with torch.inference_mode(not train):
            check(function, train=train)
        assert rewrites()["moved"] == moved[train]


def _rectified_behind_autograds_back(x):
    y = x * 1
    with torch.no_grad():
        y.relu_()
    return F.max_pool2d(F.pad(y, (1, 1, 1, 1)), 3, 2)


def _transposed_later(x):
    y = x * 1
    return F.avg_pool2d(F.pad(y, (0, 0, 0, 1)), 2), y.transpose_(2, 3)


# Likewise for pads.
FOLDS = {
    "average": (lambda x: F.avg_pool2d(F.pad(x, (1, 1, 2, 2)), (4, 2), 1), 1, 1),
    "uncounted": (lambda x: F.avg_pool2d(F.pad(x, (1, 1)), 2, count_include_pad=False), 1, 1),
    "partly counted": (lambda x: F.avg_pool2d(F.pad(x, (1, 1)), 4, 1, 1, False, False), 0, 0),
    "ones": (lambda x: F.avg_pool2d(F.pad(x, (1, 1), value=1), 2), 0, 0),
    "reflected": (lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "reflect"), 2), 0, 0),
    "too wide": (lambda x: F.avg_pool2d(F.pad(x, (2, 2)), 2), 0, 0),
    "channels": (lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1, 1, 1)), 2), 0, 0),
    "cropped": (lambda x: F.avg_pool2d(F.pad(x, (-1, -1)), 2), 0, 0),
    "short volume": (lambda x: F.avg_pool3d(F.pad(x, (1,) * 6), (4, 2, 2)), 0, 0),
    "-inf": (lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1), value=-INF), 3, 2), 1, 0),
    "far end": (lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-INF), 3, 2), 1, 1),
    "zeros": (lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2), 0, 0),
    "zeros after relu": (lambda x: F.max_pool2d(F.pad(x.relu(), (1, 1, 1, 1)), 3, 2), 1, 1),
    "relu without a gradient": (_rectified_behind_autograds_back, 0, 0),
    "same, odd by even": (lambda x: F.max_pool2d(F.pad(x.relu(), (0, 1, 1, 1)), 3, 2), 1, 1),
    "far end unread": (lambda x: F.avg_pool2d(F.pad(x, (0, 1)), 2), 1, 1),
    "far end read": (lambda x: F.avg_pool2d(F.pad(x, (0, 0, 0, 1)), 2), 0, 0),
    "transposed later": (_transposed_later, 0, 0),
    "near end": (lambda x: F.avg_pool2d(F.pad(x, (0, 0, 1, 0)), 2), 1, 1),
    "near end, a window short": (lambda x: F.avg_pool2d(F.pad(x, (1, 0)), 2), 0, 0),
}


@pytest.mark.parametrize("name", FOLDS)
def test_a_pad_is_folded_only_where_nothing_can_tell(name, rewrites):
    function, *folded = FOLDS[name]
    for train in (False, True):
        check(function, train=train, exact=False)
        assert rewrites()["folded"] == folded[train]


def _pyramid(x):
    return [F.max_pool2d(x, k, 1, k // 2).neg_() for k in (13, 5, 9)]


def _pyramid_of_a_changing_input(x):
    small = F.max_pool2d(x, 3, 1, 1)
    x[0].neg_()
    return small, F.max_pool2d(x, 5, 1, 2)


def test_pools_of_one_input_share_work_unless_a_gradient_could_tell(rewrites):
    for train in (False, True):
        check(_pyramid, awkward((2, 8, 20, 17)), train=train)
        assert rewrites()["made"] == 2 * (not train)
    check(_pyramid_of_a_changing_input, train=False)
    assert not rewrites()["made"]


def test_dynamic_shapes_compile_once(rewrites):
    def network(x):
        y = F.max_pool2d(F.pad(x.relu(), (0, 1, 0, 1)), 3, 2)
        z = y.neg().add(2).relu()
        return F.adaptive_max_pool2d(z, 1) * z.size(2), *_pyramid(y.detach())

    check(network, awkward((2, 3, 19, 16)), train=True, dynamic=True)
    assert rewrites() == {"sent": 5, "folded": 1, "moved": 2, "made": 2}
    with torch.compiler.set_stance("fail_on_recompile"):
        check(network, awkward((4, 5, 27, 32)), train=True, dynamic=True)


def test_a_pad_that_folds_only_at_some_sizes_stays_at_a_dynamic_one(rewrites):
    def network(x):
        return F.avg_pool2d(F.pad(x, (0, 1)), 2)

    for width in (8, 11):
        check(network, awkward((2, 3, 6, width)), train=False, dynamic=True)
    assert rewrites() == {"sent": 1 if torch.__version__ >= "2.13" else 2}  # 2.11 recompiles


def test_a_slope_that_changes_is_looked_at_again(rewrites):
    model = nn.Sequential(nn.LeakyReLU(0.25), nn.MaxPool2d(2))
    for slope, moved in ((0.25, 1), (-0.5, 0)):
        model[0].negative_slope = slope
        check(model, train=False, dynamic=True)
        assert rewrites()["moved"] == moved


def test_autocast_outside_and_inside_the_graph(rewrites):
    def network(x):
        y = x.relu()
        with torch.autocast("cpu", enabled=False):
            y = F.max_pool3d(y, 2)
        return y, F.max_pool3d(x.relu(), 2), F.max_pool3d(F.leaky_relu(x, 0.3), 2)

    for train in (False, True):
        with torch.autocast("cpu"):
            check(network, awkward((2, 3, 4, 4, 4)).bfloat16(), train=train)
        assert rewrites()["moved"] == 1


def test_transforms_are_left_alone(rewrites):
    check(torch.vmap(torch.func.grad(lambda x: sum(_pyramid(x)).sum())), train=False)
    assert not rewrites()


def test_a_network_saves_a_third_and_has_second_derivatives(rewrites):
    torch.manual_seed(0)
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)) for a, b in ((1, 8), (8, 8))
    ]
    model = nn.Sequential(*blocks[0], *blocks[1])
    x, results, saved = torch.randn(2, 1, 32, 32, requires_grad=True), [], []

    def note(tensor):
        saved[-1][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for network in (torch.compile(model, backend="poolsmith"), model):
        saved.append({})
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            y = network(x)
        (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        results.append((y, grad, torch.autograd.grad(grad.square().sum(), model[0].weight)))
    assert_close(*results)
    assert 3 * sum(saved[0].values()) <= sum(saved[1].values())


def random_program(rng):
    """Steps that each read an earlier tensor, most often the last; and which are returned."""
    activations = [
        F.relu,
        torch.relu,
        lambda x: (x * 1).relu_(),
        lambda x: F.threshold(x, 1, 0),
        lambda x: F.leaky_relu(x, 0.5),
        lambda x: x.clamp(-1, 1),
        lambda x: x - 1,
    ]

    def pad():
        near, more, value = rng.randint(0, 1), rng.choice([0, 0, 1]), rng.choice([0, -INF])
        return lambda x: F.pad(x, (near, near + more) * 2, value=value)

    def pool():
        k, s, p, ceil = rng.choice([(2, 2, 1, 0), (3, 2, 1, 1), (3, 2, 0, 0), (3, 1, 0, 0)])
        if rng.random() < 0.2:
            return lambda x: F.avg_pool2d(x, 2, 1)
        return lambda x: F.max_pool2d(x, k, s, p, ceil_mode=bool(ceil))

    def pyramid():
        kernels = rng.sample([3, 5, 7], 2)
        return lambda x: torch.cat([F.max_pool2d(x, k, 1, k // 2) for k in kernels])

    steps = []
    for _ in range(3):
        steps += rng.sample(activations, rng.randint(0, 2))
        steps += [pad()] * (rng.random() < 0.4) + [rng.choice([pool, pool, pool, pyramid])()]
    reads = [n if rng.random() < 0.85 else rng.randint(0, n) for n in range(len(steps))]
    returned = [n + 1 for n in range(len(steps)) if n + 1 not in reads or rng.random() < 0.1]

    def program(x):
        tensors = [x]
        for step, read in zip(steps, reads, strict=True):
            tensors.append(step(tensors[read]))
        return [tensors[n] for n in returned]

    return program


def test_random_graphs(rewrites):
    done = Counter()
    for seed in range(300 if THOROUGH else 8):
        rng = random.Random(seed)
        order = rng.choice([torch.contiguous_format, torch.channels_last])
        x = awkward((2, 4, 19, 22), seed).contiguous(memory_format=order)
        program = random_program(rng)
        torch.compiler.reset()
        for train in (False, True):
            check(program, x, train=train, fullgraph=True)
        done += rewrites()
    assert min(done[verb] for verb in ("moved", "folded", "made")) > 1, done
