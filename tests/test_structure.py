"""The rules of the layout that import-linter does not check, and the stated public surface."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import poolsmith as ps

SOURCE = Path(ps.__file__).parent
ROOT = Path(__file__).parent.parent
TREES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}


def imported(tree):
    """Every poolsmith module that a file imports, inside functions and for types too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom) and node.module in TREES:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in TREES else node.module


def test_no_files_import_each_other():
    graph = {name: set(imported(tree)) for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_only_its_own_file_uses_an_operators_private_members():
    private = {name for name in dir(ps.parse("max_pool(2)")) if re.match("_[a-z]", name)}
    uses = [
        f"{name}: {ast.unparse(node)}"
        for name, tree in TREES.items()
        if name != ps.parse.__module__
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private
        if ast.unparse(node.value) not in ("self", "super()")
    ]
    assert uses == []


@pytest.mark.parametrize(
    "name",
    ["poolsmith", "poolsmith.models", "poolsmith.ndimage", "poolsmith.npu", "poolsmith.torch"],
)
def test_the_api_page_lists_the_public_names(name):
    section = (
        (ROOT / "docs" / "api.md").read_text().partition(f"## `{name}`\n")[2].partition("\n#")[0]
    )
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    listed = {found for cell in first_cells for found in re.findall(r"`(\w+)[(`]", cell)}
    assert listed == set(importlib.import_module(name).__all__)


TYPED = """
from typing import Any, assert_type
import numpy as np
from numpy.typing import NDArray
import poolsmith as ps

def use(x: NDArray[np.float32]) -> None:
    assert_type(ps.avg_pool(x, 2), NDArray[np.float32])
    assert_type(ps.max_pool(x, 2, layout="HW"), NDArray[np.float32])
    assert_type(ps.global_max_pool([[1.0, 2.0]]), NDArray[Any])
    assert_type(ps.max_pool(x, 2, return_indices=True)[0], NDArray[np.float32])
    assert_type(ps.parse("max_pool(2)"), ps.Operator)
    ps.max_poool(x, 2)
"""


def test_a_type_checker_sees_arrays_and_misspellings(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    # The frameworks' own types take a minute to read, and nothing here needs them.
    skipped = "torch.*,onnx.*,onnx_ir.*,dask.*,distributed.*,zarr.*,matplotlib.*,xarray.*"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{skipped}]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if "error:" in line]
    assert len(errors) == 1, done.stdout
    assert 'has no attribute "max_poool"' in errors[0]
