"""Values, indices and gradients on the samples of PyTorch's own operator database.

Its thousands of samples need hundreds of kernels, so a seeded few of each operator's are taken.
Set POOLSMITH_ALL_SAMPLES=1 for every one.
"""

import os
import random

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

from poolsmith.torch import functional, nn
from tests.torch.cases import first

OPS = [op for op in op_db if op.name.removeprefix("nn.functional.") in functional.__all__]
MODULES = [info for info in module_db if info.module_cls.__name__ in nn.__all__]


def _chosen(samples, most=10):
    samples = list(samples)
    if os.environ.get("POOLSMITH_ALL_SAMPLES") or len(samples) <= most:
        return samples
    return random.Random(0).sample(samples, most)


def _outcome(function, x, *args, **kwargs):
    torch.manual_seed(0)
    result = function(x, *args, **kwargs)
    y = first(result)
    if not y.requires_grad:
        return result
    weights = torch.linspace(1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    return result, torch.autograd.grad(y, x, weights)


def _left_to_pytorch(sample):
    drawn = sample.kwargs.get("_random_samples")
    return not sample.input.numel() or (
        drawn is not None and not 0 <= drawn.min() <= drawn.max() <= 1
    )


def test_the_databases_cover_every_function():
    # Lp pooling has samples only as a module, and pools of boxes are torchvision's.
    missing = set(functional.__all__) - {op.name.split(".")[-1] for op in OPS}
    assert missing == {"lp_pool1d", "lp_pool2d", "lp_pool3d", "roi_align", "roi_pool"}
    assert {"LPPool1d", "LPPool2d", "LPPool3d"} <= {m.module_cls.__name__ for m in MODULES}


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_operator_samples(op, launched):
    name = op.name.split(".")[-1]
    ours, theirs = getattr(functional, name), getattr(torch.nn.functional, name)
    for sample in _chosen(op.sample_inputs("cpu", torch.float32, requires_grad=True)):
        for x in (sample.input, sample.input.detach()):
            launched.clear()
            found = _outcome(ours, x, *sample.args, **sample.kwargs)
            assert launched or _left_to_pytorch(sample), sample
            assert_close(found, _outcome(theirs, x, *sample.args, **sample.kwargs))


@pytest.mark.parametrize(
    "op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.full_name
)
def test_error_samples(op):
    ours = getattr(functional, op.name.split(".")[-1])
    for error in op.error_inputs("cpu"):
        sample = error.sample_input
        with pytest.raises(error.error_type):
            ours(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_module_samples(info):
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float64, requires_grad=True, training=False
    )
    for sample in samples:
        made, called = sample.constructor_input, sample.forward_input
        found, wanted = (
            _outcome(kind(*made.args, **made.kwargs), *called.args, **called.kwargs)
            for kind in (getattr(nn, info.module_cls.__name__), info.module_cls)
        )
        assert_close(found, wanted, equal_nan=True)
