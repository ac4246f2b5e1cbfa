"""Every way in which poolsmith refuses."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class PoolingError(ValueError):
    """The base of every refusal. The message names the argument, its value and the rule."""


class NoExactAnswerError(PoolingError):
    """The request is well formed, but nothing equals it: no translation, or no rewrite."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> PoolingError:
    """The refusal of a name that is not among `choices`, with the nearest ones first."""
    by_folded = {choice.lower(): choice for choice in choices}
    nearest = [by_folded[n] for n in difflib.get_close_matches(str(name).lower(), by_folded)]
    hint = f" did you mean {' or '.join(nearest)}?" if nearest else ""
    listing = ", ".join(by_folded.values()) or "none"
    return PoolingError(f"unknown {kind} {name!r};{hint} valid: {listing}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say in one line what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PoolingError(
            f"this needs {module}, from poolsmith's {extra!r} extra: "
            f'run pip install ".[{extra}]" in the poolsmith folder'
        ) from error
