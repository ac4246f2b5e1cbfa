"""Programs written by hand: what each command does, and each check with one that breaks it."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from poolsmith import npu
from poolsmith.npu.chip import Chip, Limits
from poolsmith.npu.commands import (
    ArithmeticCommand,
    Copy,
    Global,
    Local,
    PoolCommand,
    Tensor,
    Transfer,
    Wait,
)
from poolsmith.npu.program import Program

LIMITS = Limits(batch=2, channels=4, side=8, dma=9, dma_row=16, pad=1, stride=2, commands=6)
CHIP = Chip("two-lane", 2, 256, limits=LIMITS)
X = np.arange(-24, 24, dtype=np.int8).reshape(1, 3, 4, 4)
IN = Local(0, "int8", (1, 3, 4, 4), (32, 16, 4, 1))
OUT = Local(64, "int8", (1, 3, 2, 2), (32, 16, 2, 1))
CORNER = replace(IN, shape=OUT.shape)
WIDE = Local(128, "int16", OUT.shape, (32, 16, 4, 2))
LOAD = Transfer("load", IN, Global(0, (48, 16, 4)))
POOL = PoolCommand("maxpool", OUT, IN, (2, 2), (2, 2))
STORE = Transfer("store", OUT, Global(48, (12, 4, 2)))
WAIT = Wait()


def run(*commands):
    x, y = Tensor("x", 0, X.shape, "int8"), Tensor("y", 48, OUT.shape, "int8")
    return Program("by hand", CHIP, (x,), y, commands).run(X)


def computed(*commands):
    return run(LOAD, WAIT, *commands, WAIT, STORE)


def test_max_pool():
    assert (computed(POOL) == X[..., 1::2, 1::2]).all()


def test_average_pads_with_zero_and_rounds_halves_up():
    average = replace(POOL, op="avgpool", kernel=(3, 3), pads=(1, 0, 1, 0), multiplier=1, shift=2)
    # The sums are -86, -120, -105 and -126.
    assert computed(average)[0, 0].tolist() == [[-21, -30], [-23, -31]]


def test_a_zero_stride_repeats():
    repeated = Copy("copy", OUT, replace(CORNER, strides=(0, 16, 4, 0)))
    assert (computed(repeated) == X[..., :2, :1]).all()


def test_channels_wrap_round_the_lanes():
    # With a channel stride of 0, channel 2 reads the start of lane 0, where channel 0 is.
    wrapped = Copy("copy", OUT, replace(CORNER, strides=(0, 0, 4, 1)))
    assert (computed(wrapped) == X[:, [0, 1, 0], :2, :2]).all()


def test_16_bits_hold_what_8_saturate():
    big = X[..., :2, :2].astype(int) * 20
    assert (computed(ArithmeticCommand("mul", OUT, CORNER, 20)) == big.clip(-128, 127)).all()
    wide = (
        ArithmeticCommand("mul", WIDE, CORNER, 20),
        ArithmeticCommand("add", OUT, WIDE, -150, relu=True),
    )
    assert (computed(*wide) == (big - 150).clip(0, 127)).all()


def test_engines_overlap_freely_on_different_bytes():
    beside = replace(LOAD, local=replace(IN, address=32))
    assert (computed(beside, POOL) == computed(POOL)).all()


def moved(command, **changes):
    """The command, with other fields in its target."""
    field = "local" if isinstance(command, Transfer) else "target"
    return replace(command, **{field: replace(getattr(command, field), **changes)})


def fill(**changes):
    unsigned = replace(OUT, dtype="uint8", **changes)
    return ArithmeticCommand("min", unsigned, unsigned, 0)


def floating(operand):
    return replace(operand, dtype="bfloat16", strides=(32, 32, 2 * operand.shape[3], 2))


HALVES = replace(WIDE, dtype="bfloat16")
BYTES = replace(OUT, dtype="uint8")


BROKEN = {
    "access out of bounds": [
        [moved(LOAD, address=225)],
        [moved(LOAD, address=-16)],
        [replace(LOAD, memory=Global(13, (48, 16, 4)))],
        [LOAD, WAIT, moved(POOL, address=240)],
        [fill(), WAIT, replace(STORE, memory=Global(49, (12, 4, 2)))],
    ],
    "misaligned operand": [
        [LOAD, WAIT, moved(POOL, address=72)],
        [LOAD, WAIT, moved(POOL, strides=(32, 8, 2, 1))],
        [LOAD, WAIT, moved(POOL, strides=(32, 16, 4, 1))],
        [LOAD, WAIT, replace(POOL, source=replace(IN, address=1))],
        [ArithmeticCommand("mul", replace(WIDE, address=129), OUT, 1)],
    ],
    "field over its limit: n is 3": [[fill(shape=(3, 1, 1, 1))]],
    "field over its limit: c is 5": [[fill(shape=(1, 5, 1, 1))]],
    "field over its limit: h is 9": [[fill(shape=(1, 1, 9, 1))]],
    "field over its limit: w is 10": [[moved(LOAD, shape=(1, 1, 1, 10))]],
    "field over its limit: w is 0": [[moved(LOAD, shape=(1, 1, 1, 0))]],
    "field over its limit: pad is 2": [[replace(POOL, pads=(2, 0, 0, 0))]],
    "field over its limit: stride is 3": [[replace(POOL, stride=(3, 1))]],
    "field over its limit: a stride is -1": [[fill(strides=(0, 16, 2, -1))]],
    "field over its limit: kernel is 5": [[replace(POOL, kernel=(5, 1))]],
    "field over its limit: multiplier": [
        [replace(POOL, op="avgpool", multiplier=128)],
        [replace(POOL, op="avgpool", multiplier=0.25)],
        [replace(POOL, op="avgpool", multiplier=-85)],
    ],
    "field over its limit: shift is 32": [[replace(POOL, op="avgpool", shift=32)]],
    "field over its limit: pad_value": [[replace(POOL, op="avgpool", pad_value=128)]],
    "field over its limit: shift is 1": [[ArithmeticCommand("max", OUT, OUT, 0, shift=1)]],
    "field over its limit: constant": [
        [ArithmeticCommand("add", OUT, WIDE, 2**15)],
        [ArithmeticCommand("mul", OUT, OUT, 256)],
        [ArithmeticCommand("max", OUT, OUT, 128)],
        [ArithmeticCommand("max", OUT, OUT, np.nan)],
        *([ArithmeticCommand("max", HALVES, HALVES, b)] for b in (-np.inf, np.nan, 2.0**-130)),
    ],
    "field over its limit: h stride is 17": [
        [replace(moved(LOAD, shape=(1, 1, 2, 4)), memory=Global(0, (0, 0, 17)))]
    ],
    "field over its limit: a row's bytes is 18": [
        [Transfer("load", Local(0, "bfloat16", (1, 1, 1, 9), (0, 0, 0, 2)), Global(0, (0, 0, 0)))]
    ],
    "field over its limit: a stride is 65536": [[fill(strides=(2**16, 16, 2, 1))]],
    "no such instruction": [
        [Copy("copy", OUT, 0)],
        [Copy("copy", OUT, WIDE)],
        [ArithmeticCommand("add", OUT, OUT, 1)],
        [ArithmeticCommand("sub", OUT, WIDE, CORNER)],
        [ArithmeticCommand("sub", OUT, WIDE, 1)],
        [ArithmeticCommand("sub", OUT, WIDE, WIDE, relu=True)],
        [ArithmeticCommand("sub", HALVES, 1, HALVES)],
        [ArithmeticCommand("add", WIDE, WIDE, 1, relu=True)],
        [ArithmeticCommand("mul", OUT, WIDE, 2)],
        [ArithmeticCommand("mul", OUT, BYTES, BYTES)],
        [ArithmeticCommand("max", OUT, OUT, BYTES)],
        [ArithmeticCommand("xor", BYTES, BYTES, 1)],
        [replace(POOL, op="avgpool", target=WIDE)],
        [replace(STORE, local=WIDE, memory=Global(0, (0, 8, 4)))],
    ],
    "a pool takes no strides": [
        [moved(POOL, strides=(32, 32, 2, 1))],
        [replace(POOL, source=floating(IN), target=floating(replace(OUT, address=128)))],
        [
            replace(
                POOL,
                source=replace(IN, shape=(2, 2, 4, 4)),
                target=replace(OUT, shape=(2, 2, 2, 2)),
            )
        ],
    ],
    "would ignore its multiplier": [[replace(POOL, multiplier=2)]],
    "while it is read": [
        [LOAD, WAIT, moved(POOL, address=0)],
        [LOAD, WAIT, Copy("copy", replace(CORNER, address=1), CORNER)],
    ],
    "a command buffer holds 6 commands": [[fill()] * 7],
    "read of bytes never written": [
        [POOL],
        [moved(LOAD, shape=(1, 2, 4, 4)), WAIT, POOL],
        [moved(LOAD, shape=(1, 3, 4, 3)), WAIT, POOL],
        [STORE],
        [replace(STORE, op="load")],
        [fill(address=128, strides=WIDE.strides), ArithmeticCommand("add", OUT, WIDE, 0)],
        [ArithmeticCommand("min", BYTES, BYTES, 1)],
        [LOAD, Wait("yield"), POOL],
    ],
    "the result has bytes never written": [[], [fill(), WAIT, moved(STORE, shape=(1, 3, 2, 1))]],
    "no wait between them: this and command 1": [
        [LOAD, POOL],
        [fill(), STORE],
        [LOAD, fill(address=31, shape=(1, 1, 1, 1))],
    ],
    "no wait between them: this and command 3": [
        [LOAD, WAIT, POOL, LOAD],
        [fill(), WAIT, STORE, fill()],
    ],
    "mismatched operands": [
        [LOAD, WAIT, Copy("copy", OUT, IN)],
        [replace(POOL, stride=(1, 1))],
        [Copy("copy", replace(WIDE, dtype="bfloat16"), OUT)],
        [PoolCommand("maxpool", OUT, WIDE, (1, 1), (1, 1))],
    ],
    "only contiguous rows": [[moved(LOAD, strides=(0, 32, 8, 2))]],
    "write one byte twice": [
        [fill(strides=(0, 16, 0, 1))],
        [fill(), WAIT, replace(STORE, memory=Global(48, (12, 0, 2)))],
    ],
}


@pytest.mark.parametrize(("message", "commands"), [(m, c) for m in BROKEN for c in BROKEN[m]])
def test_a_broken_program_stops(message, commands):
    with pytest.raises(npu.SimulationError, match=message):
        run(*commands)


def test_the_last_byte_of_a_lane_is_in_bounds():
    source = replace(IN, address=224)
    commands = replace(LOAD, local=source), WAIT, replace(POOL, source=source), WAIT, STORE
    assert (run(*commands) == computed(POOL)).all()


def test_the_simulator_imports_no_other_implementation():
    own = ("simulator", "arithmetic", "idealised", "legality", "bounds", "commands", "chip")
    allowed = {"poolsmith.npu", *(f"poolsmith.npu.{name}" for name in own)}
    for name in own:
        tree = ast.parse(Path(npu.__file__).with_name(f"{name}.py").read_text())
        modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        assert {module for module in modules if re.match(r"poolsmith\.(?!core)", module)} <= allowed
