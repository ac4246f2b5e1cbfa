"""Every operator on every dtype, in child processes: the reference's result, or its refusal.

A kernel that called what is not there would end its process.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import definition_of, describe
from poolsmith.core.weights import Weighing
from poolsmith.dialects.registry import DIALECTS, operators
from tests.kernels.cases import SUPPORTED, assert_same, is_exact, random_values

TIMVX_TYPES = [f"type='{kind}', ksize=3, stride=2" for kind in ("MAX", "AVG", "L2")]
ACL_TYPES = [f"'{kind}', 3, 2" for kind in ("MAX", "AVG", "L2")]
# For each dialect, patterns of operators' names and the attributes to try. Windows are mostly
# alike, so that dialects share their kernels.
ATTRIBUTES = {
    "array": {
        "lp": ["2, 3, 2"],
        "quantile": ["0.3, 3, 2"],
        "weighted": ["[0.25, 0.5, 0.25], 2"],
        "adaptive|max_unpool|area": ["3"],
        "global": [""],
        "avg|sum": ["3, 2", "3, 2, nodata=1", "3, 2, dtype='float32'"],
        "min": ["3, 2", "3, 2, nodata=1, return_indices=True"],
        "": ["3, 2"],
    },
    "torch": {
        "lp": ["2, 3, 2", "inf, 3, 2"],
        "fractional.*2d": ["2, 2, _random_samples=[[[0.3, 0.6], [0.1, 0.9]]]"],
        "fractional": ["2, 2, _random_samples=[[[0.3, 0.6, 0.5], [0.1, 0.9, 0.5]]]"],
        "adaptive": ["3"],
        "": ["3, 2"],
    },
    "onnx": {"Global": [""], "": ["kernel_shape=[3, 3], strides=[2, 2]"]},
    "tensorflow": {"pool": ["[3, 3], 'AVG', [2, 2]"], "": ["3, 2, 'VALID'"]},
    "tflite": {"": ["filter_height=3, filter_width=3, stride_h=2, stride_w=2, padding='VALID'"]},
    "tosa": {"MAX": ["3, 2, nan_mode='IGNORE'"], "": ["3, 2"]},
    "paddle": {"": ["'max', 3, 2", "'avg', 3, 2"]},
    "rknpu": {"": [f"pool_type='POOLING_{kind}', ksize=3, stride=2" for kind in ("MAX", "AVG")]},
    "miopen": {"": ["'max', 3, 0, 2", "'average', 3, 0, 2"]},
    "timvx": {"Pool": TIMVX_TYPES, "": ["ksize=2, stride=2"]},
    "acl": {"": ACL_TYPES},
    "ndimage": {"uniform": ["3, axes=3"], "correlate": ["[1, 2]"], "": []},
    "cvitek": {"PoolMask": ["2"], "UnPooling": ["2, 13, 14"], "": ["kernel_h=3, kernel_w=2"]},
}


def operands(rng, op, rank, dtype):
    last = definition_of(op).channels_last
    shape = (1, *[7] * rank, 2) if last else (1, 2, *[7] * rank)
    operation = describe(op, shape, dtype)
    indexed = hasattr(operation, "numbered_shape")
    return operation, [
        rng.integers(0, 4, spec.shape).astype(spec.dtype)
        if indexed and n
        else random_values(rng, *spec)
        for n, spec in enumerate(operation.inputs)
    ]


def sweep(dialect):
    rng = np.random.default_rng(DIALECTS.index(dialect))
    for name, definition in operators(dialect).items():
        if definition.box_names:  # test_regions.py gives these boxes
            continue
        rank = int(found[1]) if (found := re.search(r"(\d)[dD]", name)) else 2
        for attributes in next(v for key, v in ATTRIBUTES[dialect].items() if re.match(key, name)):
            op, answered = ps.parse(f"{dialect}.{name}({attributes})"), 0
            # Ranks share their arithmetic, so two dimensions take every dtype, and others three.
            for dtype in SUPPORTED if rank == 2 else (SUPPORTED[0], *rng.choice(SUPPORTED, 2)):
                print(op, dtype, flush=True)
                try:
                    operation, inputs = operands(rng, op, rank, dtype)
                    if isinstance(operation, Weighing) and dtype.name.endswith("int64"):
                        inputs[0] >>= 24  # float64 adds them
                    want = op.reference(*inputs)
                except ps.PoolingError:
                    continue
                got, answered = op(*inputs), answered + 1
                exact = (
                    is_exact(operation) if hasattr(operation, "reduction") else dtype.kind in "iub"
                )
                for a, b in zip(
                    *(r if isinstance(r, tuple) else (r,) for r in (got, want)), strict=True
                ):
                    assert_same(a, b, exact, f"{op} on {dtype}")
            assert answered, f"{op} refuses every dtype"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_operator_on_every_dtype(dialect):
    script = f"from tests.dialects.test_sweep import sweep; sweep({dialect!r})"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.returncode, done.stdout[-100:], done.stderr[-1500:])


@pytest.mark.parametrize("dtype", ["uint64", "int64", "uint32"])
def test_unpooling_by_a_mask_keeps_large_values_and_saturates(dtype, engine):
    top = np.iinfo(dtype).max
    values, mask = (
        np.array(row, dtype).reshape(1, 1, 1, 3) for row in ([5, top - 5, top - 5], [1, 1, top])
    )
    assert engine(ps.parse("cvitek.UnPooling(1, 1, 3)"))(values, mask).ravel().tolist() == [
        5,
        top - 5,
        top,
    ]
