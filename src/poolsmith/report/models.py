"""The report of `check` or `legalize`, for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_STATUSES = {
    "legal": ("legal", "green"),
    "rewritable": ("rewritable", "yellow"),
    "rewritten": ("rewritten", "green"),
    "illegal": ("illegal", "red"),
    "unknown": ("unknown", "red"),
    "skipped": ("skipped", "dim"),
    "converted": ("converted", "green"),
    "rebuild_when_shape_changes": ("rebuild when the shape changes", "green"),
    "cpu": ("left on the CPU", "red"),
}


def plain(value: object, style: str = "") -> Text:
    """Text from a user's file: no markup, and nothing that a terminal would obey."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value)), style)


def grid(*headings: str) -> Table:
    """A table that folds long cells, and never cuts one short."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def show(report: Mapping[str, Any]) -> None:
    console = Console(soft_wrap=True)
    nodes = report["nodes"]
    console.print(plain(f"{report['model']} on {report['target']}", "bold"))
    if nodes:
        console.print()
        table = grid("node", "operator", "input", "status")
        for node in nodes:
            table.add_row(_name(node), plain(node["op"]), _tensor(node), _status(node))
        # Whole names matter more than the terminal's width: users search for them.
        table.width = console.measure(table, options=console.options.update_width(10**6)).maximum
        console.print(table, crop=False)
    for names, lines in _grouped(nodes):
        console.print()
        console.print(Text(", ").join(names), style="bold")
        for line in lines:
            console.print(plain(f"  {line}"))
    console.print()
    for note in report["notes"]:
        console.print(plain(f"note: {note}"))
    counts = ", ".join(f"{n} {_STATUSES[status][0]}" for status, n in report["summary"].items())
    pools = "1 pool" if len(nodes) == 1 else f"{len(nodes)} pools"
    console.print(plain(f"{pools}: {counts}" if counts else pools))
    if "output" in report:
        console.print(plain(f"wrote {report['output']}"))
    for line in _verification(report["verify"]) if "verify" in report else ():
        console.print(plain(line))


def _name(node: Mapping[str, Any]) -> Text:
    return plain(f"{node['name']} (in {node['scope']})" if node["scope"] else node["name"])


def _status(node: Mapping[str, Any]) -> Text:
    return Text(*_STATUSES[node["status"]])


def _tensor(node: Mapping[str, Any]) -> Text:
    shape = "x".join("?" if n is None else str(n) for n in node["shape"] or [None])
    return plain(f"{node['dtype'] or '?'} {shape}")


def _grouped(nodes: list[Mapping[str, Any]]) -> Iterator[tuple[list[Text], tuple[str, ...]]]:
    """Nodes of which the same is to be said share one paragraph."""
    groups: dict[tuple[str, ...], list[Text]] = {}
    for node in nodes:
        if node["violations"] or node["reason"] or node["rewrite"] or _is_objected_to(node):
            groups.setdefault(tuple(_details(node)), []).append(_name(node))
    return ((names, lines) for lines, names in groups.items())


def _is_objected_to(node: Mapping[str, Any]) -> bool:
    return node["judge"] is not None and node["judge"]["before"]["outcome"] != "npu"


def _verification(found: Mapping[str, Any]) -> Iterator[str]:
    done = "ran" if found["fault"] else "verified"
    yield f"{done} in {found['runtime']}, on {'seeded' if found['seeded'] else 'your'} inputs:"
    for output in found["outputs"]:
        if output["compared"] and (difference := output["largest_difference"]) is not None:
            among = f"among values up to {output['largest_value']:.3g}"
            yield f"  {output['name']}: the largest difference is {difference:.3g}, {among}"
    if found["fault"]:
        yield f"  FAILED: {found['fault']}"


def _details(node: Mapping[str, Any]) -> Iterator[str]:
    if node["operator"]:
        yield node["operator"]
    for violation in node["violations"]:
        at = violation["at_shape"]
        where = f" (at some sizes, such as {'x'.join(map(str, at))})" if at else ""
        yield f"breaks:  {violation['message']}{where}"
        yield f"source:  {violation['source']}{'' if violation['confirmed'] else ' (unconfirmed)'}"
    if rewrite := node["rewrite"]:
        steps = ", ".join(f"{count} {kind}" for kind, count in rewrite["steps"].items())
        rules = ", ".join(rewrite["rules"]) or "explicit attributes"
        yield f"rewrite: {rules} ({steps or 'no step'}); {rewrite['grade']}"
        if (count := rewrite["operators"]) is not None:
            yield f"growth:  1 operator becomes {count:,}, in about {rewrite['bytes']:,} bytes"
    for when, ruling in (node["judge"] or {}).items():
        yield f"judge:   {when}: {ruling['detail']}"
    if node["reason"]:
        yield f"why:     {node['reason']}"
