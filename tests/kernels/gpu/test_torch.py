"""`accelerate(model, gpu=True)` gives the values and gradients of PyTorch on the CPU."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from poolsmith.torch import accelerate
from poolsmith.torch._ops import families

pytestmark = pytest.mark.usefixtures("nothing_prepared")


class Unpooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)

    def forward(self, x):
        return self.unpool(*self.pool(x), output_size=x.size())


class Indexed(nn.Module):
    def __init__(self, *args, **keywords):
        super().__init__()
        self.pool = nn.MaxPool2d(*args, **keywords)

    def forward(self, x):
        values, indices = self.pool(x)
        return values * indices


class Named(nn.MaxPool2d):
    pass


@pytest.fixture(autouse=True)
def afresh():
    families.launches.clear()
    yield
    torch.use_deterministic_algorithms(False)


def sample(rank=2):
    shape = (2, 3, *(5, 7, 8)[-rank:])
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def derivatives(model, x):
    """The result, a gradient, and the gradient of a penalty on that gradient."""
    y = model(x.requires_grad_())
    (first,) = torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)
    return y, first, *torch.autograd.grad(first.square().sum(), x)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (nn.MaxPool1d(3, 2, 1, dilation=2), sample(1)[0]),
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), sample().to(memory_format=torch.channels_last)),
        (nn.AvgPool3d(3, 2, 1, count_include_pad=False), sample(3)),
        (nn.AdaptiveAvgPool2d((3, None)), sample()),
        (nn.AdaptiveMaxPool2d(5), sample()),
        (nn.LPPool2d(2, 3, 2), sample()),
        (Unpooled(), sample()),
        (Indexed(3, 1, 1, return_indices=True), sample()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_and_two_derivatives(cuda, launches, model, x):
    wanted = [tensor.detach() for tensor in derivatives(copy.deepcopy(model), x.clone())]
    accelerate(model, gpu=True)
    torch.use_deterministic_algorithms(True)  # under which PyTorch refuses several of these
    found = derivatives(model, cuda(x))
    assert len(launches) >= 3
    for got, want in zip([*found, model(cuda(x))], [*wanted, wanted[0]], strict=True):
        assert got.is_cuda
        torch.testing.assert_close(got.detach().cpu(), want)
    assert found[0].stride() == wanted[0].stride()


def test_the_gradient_of_a_sum_is_a_broadcast_tensor(cuda):
    x = sample().requires_grad_()
    (wanted,) = torch.autograd.grad(nn.MaxPool2d(3, 2)(x).sum(), x)
    x = cuda(x).requires_grad_()
    accelerate(nn.MaxPool2d(3, 2), gpu=True)(x).sum().backward()
    assert torch.equal(x.grad.cpu(), wanted)


def test_the_last_call_decides_where_cuda_tensors_go_and_pickles_remember(cuda, launches):
    model, x = nn.Sequential(Named(2), nn.AvgPool2d(2)), cuda(sample())
    for gpu in (False, True, False, True):
        launches.clear()
        pickle.loads(pickle.dumps(accelerate(model, gpu=gpu)))(x)
        assert len(launches) == 2 * gpu
    assert isinstance(model[0], Named)


def test_the_rest_is_left_to_pytorch(cuda, launches):
    x, model = cuda(sample()), accelerate(nn.MaxPool2d(2), gpu=True)
    with pytest.raises(RuntimeError, match="too small"):
        accelerate(nn.MaxPool2d(20), gpu=True)(x)
    assert accelerate(nn.FractionalMaxPool2d(2, 3), gpu=True)(x).shape == (2, 3, 3, 3)
    wanted = nn.MaxPool2d(2)(x)
    assert torch.equal(torch.vmap(model)(x), wanted)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), wanted)
    assert torch.equal(torch.jit.script(model)(x), wanted)
    assert torch.equal(make_fx(model)(-x)(x), wanted)
    largest = accelerate(nn.LPPool2d(math.inf, 2), gpu=True)(x.requires_grad_())
    assert torch.equal(largest, nn.MaxPool2d(2)(x.abs())) and largest.requires_grad
    assert launches == []


def unusual_gradients(model, x):
    """From batches of gradients, and from the zeros without memory that `sgn` sends back."""
    functional, y = torch.autograd.functional, model(x.requires_grad_())
    both = torch.stack([y, y.square()]).detach()
    return (
        functional.jacobian(model, x, vectorize=True),
        functional.hessian(lambda x: model(x).pow(3).sum(), x, vectorize=True),
        *torch.vmap(lambda grad: torch.autograd.grad(y, x, grad))(both),
        *torch.autograd.grad(model(x).sgn().sum(), x),
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "model",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, divisor_override=3),
    ],
    ids=str,
)
def test_gradients_that_no_kernel_can_read(cuda, launches, model):
    x = sample()[:1, :2, :4, :5]
    wanted = unusual_gradients(model, x.clone())
    found = unusual_gradients(accelerate(copy.deepcopy(model), gpu=True), cuda(x))
    assert launches
    for got, want in zip(found, wanted, strict=True):
        torch.testing.assert_close(got.cpu(), want)


def test_cpu_tensors_still_run_and_compile(launches):
    model, x = accelerate(nn.MaxPool2d(2), gpu=True), sample()
    assert torch.equal(model(x), nn.MaxPool2d(2)(x))
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    assert launches == []
