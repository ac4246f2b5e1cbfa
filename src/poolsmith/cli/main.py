"""The `poolsmith` command, and the one place where errors become exit statuses."""

import gc
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, NoReturn

import typer

import poolsmith
from poolsmith.core.errors import NoExactAnswerError, PoolingError

# Each is a module of this package with a function `command`.
_COMMANDS = (
    "run",
    "pyramid",
    "bench",
    "explain",
    "translate",
    "check",
    "legalize",
    "targets",
    "tile",
    "compile",
)

# A batch system ends a job with SIGTERM, and a terminal that closes sends SIGHUP.
_STOPS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_INTERRUPTED = 130


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"poolsmith {poolsmith.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Exact, fast pooling. Exit status: 0 done, 1 findings or no exact answer, 2 bad input."""


def _application(args: list[str]) -> typer.Typer:
    """With only the command that is asked for, since importing is most of a short run."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in args[:1] if args and args[0] in _COMMANDS else _COMMANDS:
        app.command(name)(importlib.import_module(f"poolsmith.cli.{name}").command)
    return app


def _fail(message: object, status: int) -> NoReturn:
    line = " ".join(str(message).split())
    # Messages quote names from users' files, which must not reach the terminal as controls.
    with suppress(OSError):  # the terminal may be gone
        print("poolsmith:", "".join(c if c.isprintable() else "?" for c in line), file=sys.stderr)
    sys.exit(status)


@contextmanager
def _stopping_tidily() -> Iterator[None]:
    """A request to stop unwinds the command as Ctrl-C does, which removes unfinished files."""
    stopped = False

    def stop(number: int, _: object) -> None:
        nonlocal stopped
        # A shell repeats the terminal's hangup, which must not cut the tidying short.
        if not stopped or number == signal.SIGINT:
            stopped = True
            raise KeyboardInterrupt

    stops = _STOPS if threading.current_thread() is threading.main_thread() else []
    # What the caller ignores, as nohup does, stays ignored.
    heeded = [s for s in stops if signal.getsignal(s) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if stopped:
            _fail("interrupted; no unfinished output was left", _INTERRUPTED)


def main(args: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # results quote names in any script, too
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ["DASK_ARRAY__QUERY_PLANNING"] = "False"  # the commands build their own graphs
    if args is None:
        gc.freeze()  # what is loaded lasts until this process ends, so it need not be searched
    try:
        with _stopping_tidily():
            app = _application(sys.argv[1:] if args is None else args)
            app(args, prog_name="poolsmith")
    except NoExactAnswerError as error:
        _fail(error, 1)
    except PoolingError as error:
        _fail(error, 2)
    except MemoryError as error:
        _fail(f"out of memory: {error}".removesuffix(": "), 2)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error, 2)
