"""`--judge`: the vendor's compiler has the last word on each pool, and on its rewrite."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from shutil import which

from poolsmith.core.errors import PoolingError
from poolsmith.models.checker import Checker, stand_ins
from poolsmith.models.judges.asking import Asker, asking
from poolsmith.models.model_file import ModelFile
from poolsmith.models.pool_node import FOLDED_PAD
from poolsmith.models.verdict import Ruling, Verdict
from poolsmith.rewrite import Graph, Target


def program(judge: object) -> Path:
    """The judge as a shell would find it. A Path has lost any "./", so a file here comes first."""
    if not isinstance(judge, str | os.PathLike):
        raise PoolingError(f"judge: must be the path of a file, not {type(judge).__name__}")
    here = None if isinstance(judge, str) else which(Path(judge).absolute())
    if (found := here or which(judge)) is None:
        raise PoolingError(f"the judge {judge} does not exist, or is not a program")
    # Not resolved: an environment's Python is a link, and must be run by that name.
    return Path(found).absolute()


def judge_pools(
    python: Path, target: Target, model: ModelFile, checker: Checker, assume: str | None
) -> None:
    """Ask about each kind of pool in the model, and overrule the checker."""
    if (judge := target.judge) is None:
        raise PoolingError(f"--judge: no vendor's compiler can be asked about {target.name}")
    with ExitStack() as children:

        @cache
        def asker(dtype: str | None) -> Asker:
            return children.enter_context(asking(python, judge, dtype, model.format))

        def ask(number: int, graph: Graph | None) -> Ruling:
            quantised = "int8" if model.pool_nodes[number].input_quant else assume
            dtype = (quantised or judge.dtype) if judge.dtype else None
            return asker(dtype).ask(model.isolated(number, graph, target))

        kinds = {node.kind: n for n, node in enumerate(model.pool_nodes) if not checker.skips(node)}
        for number in kinds.values():
            node = model.pool_nodes[number]
            if (verdict := checker.verdict(node)).status in ("legal", "rewritable", "illegal"):
                checker.overrule(node, _ruled(verdict, checker, partial(ask, number)))


def _ruled(verdict: Verdict, checker: Checker, ask: Callable[[Graph | None], Ruling]) -> Verdict:
    node = verdict.pool_node
    if set(node.dynamic_axes) - {0}:
        reason = "the compiler takes only fixed sizes: fix them with --shape"
        return replace(verdict, status="unknown", reason=reason, needs_shape=True)
    before = ask(None)
    verdict = replace(verdict, rulings=(before,))
    if before.outcome == "npu" and not verdict.disputed:
        # Alone, a mean over channels hides its last reshape in the convolution after it.
        graph, hides = verdict.accepted, node.written.across_channels and node.written.shared_input
        still_gains = graph and (hides or FOLDED_PAD in graph.rules)
        if still_gains and (after := ask(verdict.graph)).outcome == "npu":
            return replace(verdict, rulings=(before, after))
        remark = "the compiler takes it all the same" if verdict.breaches else None
        return replace(verdict, status="legal", graph=None, growth=None, reason=remark)
    if verdict.accepted:
        verdict = replace(verdict, status="rewritable")
    elif verdict.status == "legal":
        verdict = checker.rewrite(verdict, stand_ins(node)[0])
    if verdict.status == "rewritable":
        after = ask(verdict.graph)
        verdict = replace(verdict, rulings=(before, after))
        if after.outcome == "npu" or (before.outcome, after.outcome) == ("failed", "cpu"):
            return verdict
        verdict = replace(verdict, reason="the compiler does no better with the rewrite")
    return replace(verdict, status="unknown" if before.outcome == "unanswered" else "illegal")
