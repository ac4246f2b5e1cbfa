"""An accelerated model under the default backend: whose pools run, and that they are right."""

import math
import shutil

import pytest
import torch
from torch.testing import assert_close

from poolsmith.bench.architectures import build
from poolsmith.torch import accelerate, functional
from tests.torch.cases import slow

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def fused(pools, x):
    return (
        pools.max_pool2d(x, 2),
        pools.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False),
        pools.adaptive_avg_pool2d(x, 1),
        pools.lp_pool2d(x, math.inf, 2),
    )


def faulty(pools, x):
    """Inductor's own gradients of these are wrong in PyTorch 2.13."""
    return (
        pools.max_pool2d(x.where(x > 2, -math.inf), 3, 2, 1),
        pools.avg_pool2d(x, 3, 2, ceil_mode=True),
        pools.lp_pool2d(x, 2, 2, ceil_mode=True),
    )


@pytest.fixture
def handed(monkeypatch):
    """The graphs that Inductor is handed. They run uncompiled."""
    graphs = []

    def uncompiled(module, *_, **__):
        graphs.append([str(node.target) for node in module.graph.nodes if node.users])
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", uncompiled)
    torch.compiler.reset()
    return graphs


def test_an_accelerated_model_hands_inductor_the_plain_graph(handed):
    model, x = build("four-blocks")
    for prepare in (lambda model: model, accelerate):
        torch.compiler.reset()
        torch.compile(prepare(model), fullgraph=True)(x[..., :16, :16])
    plain, accelerated = handed
    assert accelerated == plain


@pytest.mark.parametrize(
    ("network", "train", "ours"), [(fused, True, 0), (faulty, False, 0), (faulty, True, 3)]
)
def test_inductor_is_handed_the_pools_that_it_gets_right(network, train, ours, handed):
    x = torch.randn(2, 3, 9, 8, requires_grad=train)
    torch.compile(network, fullgraph=True)(functional, x)
    (targets,) = handed
    assert sum(target.startswith("poolsmith.") for target in targets) == ours


@slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_values_and_gradients_through_inductors_own_code():
    torch.manual_seed(0)
    convolution, x = torch.nn.Conv2d(80, 80, 3), torch.randn(2, 80, 11, 10, requires_grad=True)

    def network(pools, x):
        y = convolution(x)  # for which Inductor turns the graph channels-last
        return *fused(pools, y), *faulty(pools, y * 4)

    results = torch.compile(network, fullgraph=True)(functional, x), network(functional, x)
    outcomes = [(ys, torch.autograd.grad([y.sum() for y in ys], x)) for ys in results]
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)
