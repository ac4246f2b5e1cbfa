"""A Matplotlib figure that is written to a file, for every command that draws."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from poolsmith.core import checks
from poolsmith.core.atomic import replacing
from poolsmith.core.errors import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def literal(text: str) -> str:
    """Text that Matplotlib draws as it is. To wrap it, it parses formulas whatever it is told."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return shown.replace("$", r"\$")


@contextmanager
def drawing(path: str | os.PathLike[str], inches: tuple[float, float]) -> Iterator["Figure"]:
    """Yield an empty figure, and save it in the format that the path's suffix names."""
    checks.choice("picture suffix", Path(path).suffix.lower(), (".png", ".svg", ".pdf"))
    figure = import_extra("matplotlib.figure", "plot").Figure(inches, layout="constrained")
    with replacing(path) as partial:
        yield figure
        figure.savefig(partial, dpi=120)
