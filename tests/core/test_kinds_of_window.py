"""Every reader computes each kind of window rightly, or refuses it by name."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import poolsmith as ps
from poolsmith import kernels, reference, rewrite
from poolsmith.api.operator import describe
from poolsmith.core.operations import gradient_of
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.reductions import Max
from poolsmith.dialects.definition import Call
from poolsmith.kernels.cpu.ahead.function import CFunction
from poolsmith.kernels.cpu.ahead.triples import cross_machine
from poolsmith.report import explanation, windows_plot
from tests.core.test_reductions import Given, lowered, on_dask, translated
from tests.kernels.gpu.support import interpret

SHAPE = (1, 2, 13, 17)
X = np.random.default_rng(0).standard_normal(SHAPE).astype("float32")


@dataclass(frozen=True)
class Diagonal(Windowed):
    """Made up here. It has every field of a `Pool`, so a reader could take it for one."""

    pool: object
    name = "a diagonal window"

    def __getattr__(self, name):
        return getattr(vars(self)["pool"], name)

    @property
    def result_type(self):
        return self.pool.result_type

    def tile(self, outputs):
        return replace(self, pool=self.pool.tile(outputs))


TEXTS = {
    "a diagonal window": "max_pool(3, 2)",
    "pad_mode='wrap'": "max_pool(3, 2, 1, pad_mode='wrap')",
    "a footprint": "max_pool([[True, False], [False, True]])",
    "a weighted window": "weighted_pool([1, 2, 1], 2)",
    "an exact area": "area_pool(5)",
    "min_count": "max_pool(3, 2, 1, min_count=5, nodata=0)",
    "median": "median_pool(3, 2)",
    "variance": "var_pool(3, 2)",
    "causal": "avg_pool(3, 1, 'causal')",
}


def described(name, dtype="float32"):
    operation = describe(ps.parse(TEXTS[name]), SHAPE, dtype)
    return Diagonal(operation) if name == Diagonal.name else operation


def gradient(operation):
    """That of a sum or a maximum, applied to the input, gives the pool's result."""
    ones = np.ones(operation.output_shape, "float32")
    (slopes,) = kernels.run(gradient_of(operation), X, ones)
    np.testing.assert_allclose((slopes * X).sum(), reference.run(operation, X)[0].sum(), 1e-4)


def proved(operation):
    """Against a maximum over the same extents, which is what ignoring its kind would leave."""
    plain = Pool(SHAPE, X.dtype, operation.axes, operation.windows, Max())
    grade = rewrite.prove(operation, lowered(plain, "portable"))
    assert not grade.exact
    if grade.reason and "not offered" in grade.reason:
        raise ps.PoolingError(grade.reason)
    assert isinstance(operation, Pool)


def on_npu(operation):
    program, x = (
        ps.npu.compile(ps.Operator(Given(operation)), SHAPE, dtype="int8"),
        X.astype("int8"),
    )
    np.testing.assert_allclose(program.run(x), reference.run(operation, x)[0], atol=1)


def explained(operation):
    with (console := Console(width=200)).capture() as captured:
        explanation.show(Given(operation), Call.checked(SHAPE), console)
    assert f"{operation.output_shape}" in captured.get() and "value" in captured.get()


def plotted(operation, path):
    windows_plot.draw(Given(operation), Call.checked(SHAPE), path)


READERS = {
    "reference": lambda operation: reference.run(operation, X)[0],
    "kernels": lambda operation: kernels.run(operation, X)[0],
    "dask": lambda operation: np.asarray(on_dask(operation, X, 6)),
    "gpu": lambda operation: interpret(operation, [X])[0][0],
    "gradient": gradient,
    "translation": lambda operation: translated("onnx")(operation, X),
    "rules": lambda operation: lowered(operation, "portable")(X),
    "prover": proved,
    "npu": on_npu,
    "c": lambda operation: CFunction(operation, cross_machine(None, None), "pool").object_code(),
    "explain": explained,
}
MUST_ANSWER = ("reference", "kernels", "dask", "explain")


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_is_right_or_refuses_by_name(reader, name):
    operation, is_made_up = (
        described(name, "int8" if reader == "npu" else "float32"),
        name == Diagonal.name,
    )
    try:
        result = READERS[reader](operation)
    except ps.PoolingError as refusal:
        assert name in str(refusal)
        assert is_made_up or reader not in MUST_ANSWER
    else:
        assert not is_made_up
        if isinstance(result, np.ndarray):
            np.testing.assert_allclose(result, reference.run(operation, X)[0], 1e-5, 1e-6)


def test_a_plot_shows_no_border_as_padding(tmp_path):
    with pytest.raises(ps.PoolingError, match="pad_mode='wrap' is not offered by --plot"):
        plotted(described("pad_mode='wrap'"), tmp_path / "windows.png")


PAGE = (Path(__file__).parents[2] / "docs" / "arrays.md").read_text()


@pytest.mark.parametrize(
    ("text", "stated"), re.findall(r"^\| `(.*)` \| ((?:yes|no) .*) \|$", PAGE, re.M)
)
def test_the_manuals_table(text, stated):
    op, found = ps.parse(text), []
    x = (X * 9).astype("int8" if "mode_pool" in text else "float32")
    for use in (
        lambda: op.backward(op(x), x),
        lambda: np.testing.assert_allclose(
            interpret(describe(op, SHAPE, x.dtype), [x])[0][0], op(x), 1e-4, 1e-4
        ),
        lambda: on_dask(describe(op, SHAPE, x.dtype), x, 6),
        lambda: READERS["c"](describe(op, SHAPE, x.dtype)),
        lambda: ps.npu.compile(op, SHAPE, dtype="int8"),
    ):
        try:
            use()
            found.append("yes")
        except ps.PoolingError:
            found.append("no")
    assert " | ".join(found) == stated
