"""The tables of docs/dialects.md, against what the dialects do."""

import re
from pathlib import Path

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import Operator, definition_of
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Max, Mean
from poolsmith.dialects.common import Axis
from poolsmith.dialects.definition import Call
from poolsmith.dialects.registry import TRANSLATED, operators
from poolsmith.dialects.spelling import Attempt, attempts

PAGE = (Path(__file__).parents[2] / "docs" / "dialects.md").read_text()
FRAMEWORKS = [dialect for dialect in TRANSLATED if dialect != "array"]


def table(heading):
    """The first table below a heading, as the other cells of each row by its first."""
    text = re.search(r"(^\|.*\n)+", PAGE.partition(f"# {heading}\n")[2], re.M)[0]
    rows = [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in text.splitlines()[2:]]
    return {first: rest for first, *rest in rows}


def ways(dialect, reduction, size, axis, dtype="float32"):
    """Every operator with which a dialect takes these attributes for one row of cells."""
    call = Call.checked((1, 1, 1, size), dtype)
    pool = Pool(call.shape, call.dtype, (2, 3), (Axis().over(1), axis.over(size)), reduction)
    tried = attempts(dialect, pool, call, [Axis(), axis])
    return [way for way in tried if isinstance(way, Attempt) and not way.definition.adapts]


def result(way, cells):
    x = np.array(cells, way.pool.dtype).reshape(way.pool.shape)
    return Operator(way.definition).reference(x).ravel().tolist()


def rounding_up(dialect):
    rules = {way.pool.windows[1].asked.rule for way in ways(dialect, Max(), 4, Axis(2, 2))}
    return {rule.replace("_", "-") for rule in rules - {"floor"}} or {"no"}


def divisors(dialect):
    return {
        "unconfirmed" if way.doubts else "given" if way.pool.divisor else windows.asked.divisor
        for way in ways(dialect, Mean(), 5, Axis(3, 1, (1, 1)))
        if (windows := way.pool.windows[1]).before
    }


def nan_in_max(dialect):
    maxima = [
        result(way, [np.nan, 1])[0]
        for rule in ("propagate", "skip")
        for way in ways(dialect, Max(rule), 2, Axis(2, 2))
    ]
    return {"skipped" if maximum == 1 else "propagates" for maximum in maxima}


def ties(dialect):
    names = {(2, -2): "to even", (3, -3): "away from zero", (3, -2): "up", (2, -3): "by kernel"}
    return {
        "unconfirmed" if way.doubts else names[tuple(result(way, [2, 3, -2, -3]))]
        for way in ways(dialect, Mean(), 4, Axis(2, 2), "int8")
    }


def arrays(dialect):
    return {"N...C" if op.channels_last else "NC..." for op in operators(dialect).values()}


@pytest.mark.parametrize("dialect", FRAMEWORKS)
def test_the_comparison(dialect):
    stated = [set(cell.split(", ")) for cell in table("Comparison")[dialect]]
    probes = (arrays, rounding_up, divisors, nan_in_max, ties)
    assert stated == [probe(dialect) for probe in probes]


@pytest.mark.parametrize("dialect", [*FRAMEWORKS, "torchvision"])
def test_the_operators(dialect):
    stated = set(re.findall(r"\w+", table("Operators")[dialect][0]))
    names = set(operators(dialect))
    if dialect in ("torch", "tensorflow"):
        names = {re.sub(r"\dd(_with_indices)?", "Nd", name) for name in names}
    assert stated == names


@pytest.mark.parametrize(("text", "stated"), table("Indices").items())
def test_the_indices(text, stated, engine):
    op, x = ps.parse(text), np.zeros((2, 2, 4, 4), np.float32)
    x[1, 1, 2, 3] = 1
    if definition_of(op).channels_last:
        x = np.moveaxis(x, 1, -1)
    values, indices = engine(op)(x, return_indices=True)
    assert stated[1:] == [indices.dtype.name, str(indices[values == 1].item())]
