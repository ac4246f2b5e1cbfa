"""What the three libraries' judges share: a case, a driver that may die, and a compact record."""

import os
import select
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

import poolsmith as ps
from poolsmith.api.operator import call_of, definition_of

VENDORS = Path(__file__).parents[3] / ".vendors"
CASES = 2000
PATIENCE = 120


class Case(NamedTuple):
    dialect: str
    name: str
    attributes: dict
    inputs: tuple
    options: dict

    @property
    def operator(self):
        return ps.operator(self.dialect, self.name, **self.attributes)

    @property
    def call(self):
        return call_of(self.operator, self.inputs[0].shape, self.inputs[0].dtype, **self.options)

    def ours(self, compiled=False):
        """poolsmith's results, or "refused" if it says that the library cannot build the call."""
        try:
            op = self.operator
            result = (op if compiled else op.reference)(*self.inputs, **self.options)
            if definition_of(op).obstacle(self.call):
                return "refused"
        except ps.PoolingError:
            return "refused"
        return result if isinstance(result, tuple) else (result,)

    def caveats(self):
        """What `explain` says is not copied."""
        try:
            definition = definition_of(self.operator)
            definition.outline(self.call)
            return list(definition.accidents(self.call))
        except ps.PoolingError as refusal:
            return [str(refusal)] if "is not copied" in str(refusal) else []

    def verdict(self, same, theirs):
        """A judge that died is never equal, and is listed only where `explain` says that it can."""
        finite = np.isfinite(self.inputs[0].astype(float)).all()
        about_specials = ("NaN", "infinity", "indices") if finite else ()
        named = [text for text in self.caveats() if not text.startswith(about_specials)]
        if theirs in ("crashed", "hung"):
            return "listed" if theirs == "crashed" and "crash" in " ".join(named) else "failed"
        if same:
            return "refused" if theirs == "refused" else "equal"
        return "listed" if named else "failed"

    def is_as_near_as_said(self, ours, theirs):
        """Where only integer arithmetic is named: a step apart, or 0.5% of 16 bits."""
        if not all(text.startswith("integer") for text in self.caveats()):
            return True
        apart = abs(ours[0].astype(int) - theirs[0]).max()
        return apart <= (1 if ours[0].itemsize == 1 else 328)

    def __str__(self):
        x = self.inputs[0]
        return f"{self.dialect}.{self.name} {self.attributes} {x.dtype}{x.shape} {self.options}"


class Draws:
    """Seeded choices, from the one generator whose stream NumPy promises never to change."""

    def __init__(self, seed):
        self.state = np.random.RandomState(seed)

    def one(self, *choices):
        return choices[self.state.randint(len(choices))]

    def chance(self, share):
        return bool(self.state.random_sample() < share)

    def between(self, low, high):
        return int(self.state.randint(low, high + 1))

    def array(self, shape, dtype, specials=0.15):
        """Any codes; or quarters, so that sums are exact and maxima tie, and at times a NaN."""
        if np.dtype(dtype).kind in "iu":
            limits = np.iinfo(dtype)
            return self.state.randint(limits.min, limits.max + 1, shape, np.int64).astype(dtype)
        x = self.state.randint(-32, 33, shape, np.int64) / 4
        if self.chance(specials):
            x[self.state.random_sample(shape) < 0.15] = self.one(np.nan, np.nan, np.inf, -np.inf)
        return x.astype(dtype)

    def quants(self, dtype, rescaled=0.3):
        """The keywords of a call on integers."""
        if np.dtype(dtype).kind not in "iu":
            return {}

        def quant():
            zero = self.one(0, self.between(0, 255) - 128 * (dtype != "uint8"))
            return ps.Quant(self.one(1.0, 0.5, 0.25, 0.1, 0.37), zero)

        source = quant()
        return {"input_quant": source, "output_quant": quant() if self.chance(rescaled) else source}


def counted(numbers):
    return [len(numbers), *numbers]


class Driver:
    """A program that answers one request at a time. See wire.h."""

    def __init__(self, *command, **variables):
        self.command, self.variables, self.child = list(map(str, command)), variables, None

    def ask(self, *words):
        """A reply and what was printed before it. The reply may be "crashed" or "hung"."""
        if self.child is None:
            self.child = subprocess.Popen(
                self.command,
                env=os.environ | self.variables,
                cwd=tempfile.gettempdir(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        line = " ".join(str(int(w) if isinstance(w, bool) else w) for w in words)
        heard = b""
        try:
            self.child.stdin.write(f"{line}\n".encode())
            self.child.stdin.flush()
        except BrokenPipeError:
            pass  # the end of its output says so too
        while not (b"\n@" in heard and heard.endswith(b"\n")):
            alive = select.select([self.child.stdout], [], [], PATIENCE)[0]
            if not (alive and (more := os.read(self.child.stdout.fileno(), 1 << 20))):
                self.close()
                return "crashed" if alive else "hung", heard.decode(errors="replace")
            heard += more
        printed, _, reply = heard.decode(errors="replace").partition("\n@")
        return reply.partition("\n")[0], printed

    def arrays(self, dtypes, *words):
        return decoded(self.ask(*words)[0], dtypes)

    def close(self):
        if self.child:
            self.child.kill()
            self.child.communicate()
        self.child = None


def decoded(reply, dtypes):
    """The arrays of a reply, or else its first word. A bare shape gives an array of no bytes."""
    verdict, *rest = reply.split()
    if verdict == "shape":
        return (np.empty([int(n) for n in rest[0].rstrip(":").split("x")], "V0"),)
    return tuple(map(_array, rest, dtypes)) if verdict == "ok" else verdict


def _array(text, dtype):
    shape, _, data = text.partition(":")
    return np.frombuffer(bytes.fromhex(data), dtype).reshape(*map(int, shape.split("x")))


def _steps(array):
    """The error allowed in each cell: a few roundings, of sums that may cancel."""
    if array.dtype.kind != "f":
        return 0
    return np.finfo(array.dtype).eps * (2 if array.itemsize == 2 else 16) * (abs(array) + 1.0)


def equal(ours, theirs):
    """Cell by cell."""
    if isinstance(ours, str) or isinstance(theirs, str):
        return isinstance(ours, str) and isinstance(theirs, str) and ours == theirs
    with np.errstate(all="ignore"):
        return len(ours) == len(theirs) and all(
            (a.shape, a.dtype) == (b.shape, b.dtype)
            and np.isclose(
                a.astype(float), b.astype(float), 0, np.nan_to_num(_steps(b), posinf=0), True
            ).all()
            for a, b in zip(ours, theirs, strict=True)
        )


def _digested(results):
    """A checksum of all that must be exact; a weighted sum of the other floats, and its slack."""
    checksum, total, slack = 0, 0.0, 1e-5
    for array in results:
        exact = array.astype("<f8")
        if array.dtype.kind == "f":
            usual = abs(exact) < 1e4
            weights = 1 + np.arange(usual.sum()) * 0.6180339887 % 1
            total += exact[usual] @ weights
            slack += np.linalg.norm(_steps(array[usual]) * weights)
            exact = np.where(usual, 0, np.nan_to_num(exact, nan=1)).astype("<f8")
        checksum = zlib.crc32(f"{array.dtype}{array.shape}".encode() + exact.tobytes(), checksum)
    return f"{checksum:08x}", total, slack


def digest(results):
    """One short line."""
    if isinstance(results, str):
        return results
    checksum, total, _ = _digested(results)
    return f"{checksum} {total:.5f}" if total else checksum


def matches(results, recorded):
    if isinstance(results, str):
        return results == recorded
    checksum, total, slack = _digested(results)
    theirs, _, number = recorded.partition(" ")
    return checksum == theirs and abs(total - float(number or 0)) <= slack
