"""The `poolsmith` command, and the one place where errors become exit statuses."""

import importlib
import io
import sys
from typing import Annotated, NoReturn

import typer

import poolsmith
from poolsmith.core.errors import NoExactAnswerError, PoolingError

# Each is a module of this package with a function `command`.
_COMMANDS = (
    "run",
    "bench",
    "explain",
    "translate",
    "check",
    "legalize",
    "targets",
    "tile",
    "compile",
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"poolsmith {poolsmith.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Exact, fast pooling. Exit status: 0 done, 1 findings or no exact answer, 2 bad input."""


for _name in _COMMANDS:
    app.command(_name)(importlib.import_module(f"poolsmith.cli.{_name}").command)


def _fail(message: object, status: int) -> NoReturn:
    line = " ".join(str(message).split())
    # Messages quote names from users' files, which must not reach the terminal as controls.
    print("poolsmith:", "".join(c if c.isprintable() else "?" for c in line), file=sys.stderr)
    sys.exit(status)


def main(args: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # results quote names in any script, too
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(args, prog_name="poolsmith")
    except NoExactAnswerError as error:
        _fail(error, 1)
    except PoolingError as error:
        _fail(error, 2)
    except MemoryError as error:
        _fail(f"out of memory: {error}".removesuffix(": "), 2)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error, 2)
