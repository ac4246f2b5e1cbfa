"""The machine code that all kernels share: the way in from Python, and the workers' loop.

A kernel is a function of a *job*: a stretch of tasks, which several threads may claim from. It
holds no address of this process, and neither does this module, so both can be kept on disk.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from llvmlite import binding, ir

from poolsmith.core.dtypes import Array
from poolsmith.kernels import store
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import (
    F32,
    I32,
    I64,
    Int,
    Value,
    larger,
    llvm_type,
    select,
    smaller,
)
from poolsmith.kernels.cpu.runtime.cpython import builtin, c_function
from poolsmith.kernels.cpu.runtime.host import DETECTED
from poolsmith.kernels.cpu.runtime.loader import Loaded, llvm_lock, object_code
from poolsmith.kernels.cpu.runtime.memory import (
    DATA_OFFSET,
    DTYPE_OFFSET,
    LINE,
    RANK_OFFSET,
    SHAPE_OFFSET,
    STRIDES_OFFSET,
)

Shortcut: TypeAlias = Callable[[Array], Array | tuple[Array, ...] | Literal[False]]

MOST_THREADS = 1024
MOST_ARRAYS = 16

# A launch's table, as byte offsets. The kernel's sizes come last, its scratch bytes first.
KERNEL, CANCELLED, UNTIMED, SIZES = range(0, 32, 8)
# A thread's job, likewise. It claims the tasks from the word at COUNTER up to STOP. The arrays'
# addresses come last.
TABLE, SCRATCH, CHUNK, COUNTER, STOP, STATUS, ARRAYS = range(0, 56, 8)
_JOB_WORDS = ARRAYS // 8 + MOST_ARRAYS
# What the threads of a call share. Each stretch's counter, on a line of its own, comes last.
_ARRIVED, _CALLERS_JOB, _FIRST, _STRETCHES, _FLOAT_MODE = range(0, 40, 8)
_COUNTERS, _MOST_STRETCHES = 3 * LINE, 32
_TYPE_OFFSET = DATA_OFFSET - 8  # the last field of any object's header
_CLAIMS_PER_STRETCH = 8
_FLOAT_MODE_WORDS = 16  # room for any C library's fenv_t

MAILBOX_BYTES = 128  # each worker's mailbox has cache lines of its own
_BUSY = 0  # the byte offset in the team's first mailbox, which is the caller's
_STATE, MAILBOX_LOCK, MAILBOX_SPINS, _WORK, _JOB = range(0, 40, 8)  # those in a worker's
_IDLE, _ASLEEP, _OFFERED, _RUNNING = range(4)
_INVALID_OPERATION, _ITS_TRAP_MASK = 1, 0x80  # in x86's MXCSR register
_WHOLE_SYSTEM = 15  # the scope of an Arm barrier

_IMPORTS = (
    "PyBool_FromLong",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
    "PyMem_Free",
    "PyMem_Malloc",
    "PyObject_Vectorcall",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
    "PyTuple_GetItem",
    "PyTuple_Size",
    "Py_DecRef",
    "fegetenv",
    "fesetenv",
)


class Native(NamedTuple):
    run: Callable[..., bool]
    """`run(table, scratch, threads, launcher, first, stop, arrays)` does those tasks, and says
    whether the kernel reported. An array may be given as its address."""
    shortcut: Callable[..., Array | tuple[Array, ...] | Literal[False]]
    """`shortcut(owner, table, terms, new_outputs, threads, launcher, x)` fills `new_outputs(x)`,
    and returns them. `terms` are the tasks, whether to keep the GIL, whether the outputs are one
    bare array, and the address of the dtype, the rank, shape and strides that `x` must have. False
    leaves the call to Python: `x` is laid out otherwise, the call is due to be timed, or the kernel
    reported."""
    launcher: int
    """The address of the launcher for the team."""
    serve: int
    """The address of a worker's loop, which takes its mailbox."""
    mailboxes: int
    spin: Callable[[int], int]
    """`spin(n)` takes as long as n turns of a worker that waits."""
    flags_nan: bool
    """Whether a maximum that meets a NaN raises x86's flag. Valgrind and some emulators drop it."""


_native: Native | None = None


def native() -> Native:
    global _native
    if _native is None:
        with llvm_lock:
            _native = _native or _load(DETECTED)
    return _native


def _load(machine: Machine) -> Native:
    code = store.compiled(
        (Native, machine, DATA_OFFSET), lambda: object_code(_module(machine), machine)
    )
    for name in _IMPORTS:
        binding.add_symbol(name, c_function(name))
    loaded = Loaded(code, machine)
    # Workers may still be spinning at exit, so their code and memory must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))
    functions = builtin(loaded, "run"), builtin(loaded, "shortcut")
    launcher, serve, mailboxes = map(loaded.address, ("launch", "serve", "team"))
    nans = ctypes.create_string_buffer(b"\xff" * 2 * LINE)
    flags_nan = bool(loaded.function("probe", ctypes.c_void_p)(nans))
    spin = loaded.function("spin", ctypes.c_int64)
    return Native(*functions, launcher, serve, mailboxes, spin, flags_nan)


def _module(machine: Machine) -> ir.Module:
    module = ir.Module()
    team = ir.GlobalVariable(
        module, ir.ArrayType(ir.IntType(8), MAILBOX_BYTES * MOST_THREADS), "team"
    )
    team.initializer, team.align = team.value_type(None), MAILBOX_BYTES
    for name in _IMPORTS:
        ir.Function(module, ir.FunctionType(ir.VoidType(), []), name)
    serve, launch = Code(module, machine, "serve", 1), Code(module, machine, "launch", 4)
    _emit_serve(serve)
    _emit_launch(launch, _address(launch, "team"))
    spin = Code(module, machine, "spin", 1, returns=True)
    _emit_spin(spin, _address(spin, "team"))
    _emit_probe(Code(module, machine, "probe", 1, returns=True))
    _emit_share(Code(module, machine, "share", 1))
    _emit_tasks(Code(module, machine, "tasks", 4))
    _emit_run(Code(module, machine, "run", 3, returns=True))
    _emit_shortcut(Code(module, machine, "shortcut", 3, returns=True))
    return module


def _address(code: Code, name: str) -> Value:
    symbol = code.function.module.get_global(name)
    return Value(code.builder, code.builder.ptrtoint(symbol, llvm_type(I64)), I64)


def _call(code: Code, name: str, *arguments: Int) -> Value:
    return code.call(_address(code, name), *arguments)


def _arguments(code: Code, count: int) -> list[Value]:
    return [code.load(code.arguments[1] + 8 * number) for number in range(count)]


def _new_job(code: Code, table: Value, scratch: Value, stop: Value) -> Value:
    job = code.stack(_JOB_WORDS)
    for offset, word in {TABLE: table, SCRATCH: scratch, STOP: stop}.items():
        code.store(job + offset, word)
    code.store(job + STATUS, 0)
    return job


def _store_addresses(code: Code, place: Value, arrays: Value, int_type: Int = 0) -> None:
    def address(item: Value) -> Value:
        return code.branch(
            code.load(item + _TYPE_OFFSET).equals(int_type),
            lambda: (_call(code, "PyLong_AsVoidPtr", item),),
            lambda: (code.load(item + DATA_OFFSET),),
        )[0]

    for number in code.loop(0, _call(code, "PyTuple_Size", arrays)):
        code.store(place + 8 * number, address(_call(code, "PyTuple_GetItem", arrays, number)))


def _work(code: Code, job: Value) -> None:
    code.call(code.load(code.load(job + TABLE) + KERNEL), job)


def _without_the_gil(code: Code, body: Callable[[], object]) -> None:
    released = _call(code, "PyEval_SaveThread")
    body()
    _call(code, "PyEval_RestoreThread", released)


def _stretch_start(first: Value, stop: Value, stretches: Value, number: Int) -> Value:
    return (stop - first) * number // stretches + first


def _emit_tasks(code: Code) -> None:
    """Does a job's tasks from the first on, alone or with a team."""
    job, first, threads, launcher = code.arguments
    shared = (code.stack((_COUNTERS // LINE + _MOST_STRETCHES + 1) * LINE // 8) + LINE) & -LINE
    stop, stretches = code.load(job + STOP), smaller(threads, _MOST_STRETCHES)

    def alone() -> None:
        code.store(shared, first)
        code.store(job + COUNTER, shared)
        code.store(job + CHUNK, stop - first)
        _work(code, job)

    def together() -> None:
        code.store(job + CHUNK, larger((stop - first) // (threads * _CLAIMS_PER_STRETCH), 1))
        code.store(shared + _ARRIVED, 0)
        fields = {_CALLERS_JOB: job, _FIRST: first, _STRETCHES: stretches}
        for offset, word in fields.items():
            code.store(shared + offset, word)
        _call(code, "fegetenv", shared + _FLOAT_MODE)
        for number in code.loop(0, stretches):
            start = _stretch_start(first, stop, stretches, number)
            code.store(shared + _COUNTERS + number * LINE, start)
        code.call(launcher, _address(code, "share"), shared, threads, 0)

    code.branch(threads > 1, together, alone)
    code.finish()


def _emit_run(code: Code) -> None:
    table, scratch, *numbers, arrays = _arguments(code, 7)
    table, scratch = code.load(table + DATA_OFFSET), code.load(scratch + DATA_OFFSET)
    threads, launcher, first, stop = (_call(code, "PyLong_AsVoidPtr", n) for n in numbers)
    job = _new_job(code, table, scratch, stop)
    _store_addresses(code, job + ARRAYS, arrays, code.load(numbers[0] + _TYPE_OFFSET))
    _without_the_gil(code, partial(_call, code, "tasks", job, first, threads, launcher))
    code.finish(_call(code, "PyBool_FromLong", code.load(job + STATUS)))


def _emit_shortcut(code: Code) -> None:
    _, table, terms, new_outputs, *team, x = _arguments(code, 7)
    table, terms = code.load(table + DATA_OFFSET), code.load(terms + DATA_OFFSET)
    tasks, keeps_gil, alone, dtype, rank = (code.load(terms + 8 * number) for number in range(5))

    def decline_if(condition: Value, *owned: Value) -> None:
        with code.builder.if_then(condition.node, likely=False):
            for reference in owned:
                _call(code, "Py_DecRef", reference)
            code.finish(_call(code, "PyBool_FromLong", 0))

    untimed = code.load(table + UNTIMED)
    decline_if((untimed <= 0) | ~code.load(x + DTYPE_OFFSET).equals(dtype))
    decline_if(~code.load(x + RANK_OFFSET, I32).cast(I64).equals(rank))
    for axis in code.loop(0, rank):
        for field, expected in ((SHAPE_OFFSET, 5), (STRIDES_OFFSET, 5 + rank)):
            found = code.load(code.load(x + field) + 8 * axis)
            decline_if(~found.equals(code.load(terms + 8 * (expected + axis))))
    code.store(table + UNTIMED, untimed - 1)

    outputs = _call(code, "PyObject_Vectorcall", new_outputs, code.arguments[1] + 8 * 6, 1, 0)
    with code.builder.if_then(outputs.equals(0).node, likely=False):
        code.finish(0)  # with the exception that it raised
    threads, launcher = (_call(code, "PyLong_AsVoidPtr", number) for number in team)
    room = _call(code, "PyMem_Malloc", threads * code.load(table + SIZES) + LINE)
    decline_if(room.equals(0), outputs)
    job = _new_job(code, table, (room + LINE) & -LINE, tasks)
    code.store(job + ARRAYS, code.load(x + DATA_OFFSET))
    code.branch(
        alone > 0,
        lambda: code.store(job + ARRAYS + 8, code.load(outputs + DATA_OFFSET)),
        lambda: _store_addresses(code, job + ARRAYS + 8, outputs),
    )
    work = partial(_call, code, "tasks", job, 0, threads, launcher)
    code.branch(keeps_gil > 0, work, lambda: _without_the_gil(code, work))
    _call(code, "PyMem_Free", room)
    reported = code.load(job + STATUS) > 0
    code.branch(reported, lambda: code.store(table + UNTIMED, 0))
    decline_if(reported, outputs)
    code.finish(outputs)


def _emit_share(code: Code) -> None:
    """One thread's part, with the caller's rounding and flushing. A lent thread keeps its own.

    It starts on a stretch of its own, whose arrays may be in its core's cache since the last call,
    and then helps with the others.
    """
    (shared,), job, mode = code.arguments, code.stack(_JOB_WORDS), code.stack(_FLOAT_MODE_WORDS)
    callers, first, stretches = (code.load(shared + f) for f in (_CALLERS_JOB, _FIRST, _STRETCHES))
    for offset in range(0, 8 * _JOB_WORDS, 8):
        code.store(job + offset, 0 if offset == STATUS else code.load(callers + offset))
    scratch_bytes, stop = code.load(code.load(job + TABLE) + SIZES), code.load(job + STOP)
    _call(code, "fegetenv", mode)
    _call(code, "fesetenv", shared + _FLOAT_MODE)
    place = code.atomic("add", shared + _ARRIVED, 1)
    code.store(job + SCRATCH, code.load(job + SCRATCH) + place * scratch_bytes)

    def abandon() -> None:
        code.atomic("or", callers + STATUS, 1)
        for number in code.loop(0, stretches):
            code.atomic("xchg", shared + _COUNTERS + number * LINE, stop)

    for turn in code.loop(place, place + stretches):
        number = turn - turn // stretches * stretches
        counter = shared + _COUNTERS + number * LINE
        end = _stretch_start(first, stop, stretches, number + 1)
        code.store(job + COUNTER, counter)
        code.store(job + STOP, end)
        code.branch(code.load_atomic(counter) < end, partial(_work, code, job))
        code.branch(code.load(job + STATUS) > 0, abandon, likely=False)
    _call(code, "fesetenv", mode)
    code.finish()


def _pause(code: Code) -> None:
    if code.machine.is_x86:
        code.intrinsic("llvm.x86.sse2.pause")
    elif code.machine.is_arm:  # its `yield` does nothing on a core with one thread
        code.intrinsic("llvm.aarch64.isb", code.value(_WHOLE_SYSTEM, I32).node)


def _emit_spin(code: Code, team: Value) -> None:
    """Turns that cost what an idle worker's do, to be timed."""
    for _ in code.loop(0, code.arguments[0]):
        code.load_atomic(team + _BUSY)
        _pause(code)
    code.finish(0)


def _emit_probe(code: Code) -> None:
    """Whether a maximum of the two vectors at an address raises the invalid-operation flag."""
    if not code.machine.is_x86:
        return code.finish(0)
    (vectors,), word, lanes = code.arguments, code.stack(1), code.machine.vector_bits // 32

    def status() -> Value:
        code.intrinsic("llvm.x86.sse.stmxcsr", code.pointer(word))
        return code.load(word, I32)

    def set_status(value: Value) -> None:
        code.store(word, value)
        code.intrinsic("llvm.x86.sse.ldmxcsr", code.pointer(word))

    saved = status()
    set_status(saved & ~_INVALID_OPERATION | _ITS_TRAP_MASK)
    code.store(vectors, larger(*(code.load(vectors + n * LINE, F32, lanes) for n in (0, 1))))
    raised = status() & _INVALID_OPERATION
    set_status(saved)
    return code.finish(raised)


def _emit_serve(code: Code) -> None:
    """A worker's life: take offered jobs, spin for a while after each, then sleep."""
    (mailbox,) = code.arguments
    state, most_spins = mailbox + _STATE, code.load(mailbox + MAILBOX_SPINS)

    def work() -> None:
        code.call(code.load(mailbox + _WORK), code.load(mailbox + _JOB))
        code.atomic("xchg", state, _IDLE)

    def sleep() -> None:
        _call(code, "PyThread_acquire_lock", code.load(mailbox + MAILBOX_LOCK), 1)

    def turn(carried: State) -> tuple[bool, State]:
        (spins,) = carried
        offered, tired = code.load_atomic(state).equals(_OFFERED), spins >= most_spins
        code.branch(offered, lambda: code.branch(code.swap_if(state, _OFFERED, _RUNNING), work))
        code.branch(tired, lambda: code.branch(code.swap_if(state, _IDLE, _ASLEEP), sleep))
        _pause(code)
        return True, (select(offered | tired, 0, spins + 1),)

    code.repeat((code.value(0),), turn)
    code.finish()


def _emit_launch(code: Code, team: Value) -> None:
    """Offer a job to the workers and work on it too. A worker that comes late is not awaited."""
    work, job, threads, _ = code.arguments

    def mailbox(worker: Int) -> Int:
        return team + worker * MAILBOX_BYTES

    def offer(box: Int) -> None:
        code.store(box + _WORK, work)
        code.store(box + _JOB, job)
        asleep = code.atomic("xchg", box + _STATE, _OFFERED).equals(_ASLEEP)
        code.branch(
            asleep, lambda: _call(code, "PyThread_release_lock", code.load(box + MAILBOX_LOCK))
        )

    def collect(box: Int) -> None:
        def wait(_: State) -> tuple[Value, State]:
            _pause(code)
            return code.load_atomic(box + _STATE).equals(_RUNNING), ()

        code.swap_if(box + _STATE, _OFFERED, _IDLE)
        code.repeat((), wait)

    def together() -> None:
        for worker in code.loop(1, threads):
            offer(mailbox(worker))
        code.call(work, job)
        for worker in code.loop(1, threads):
            collect(mailbox(worker))
        code.atomic("xchg", team + _BUSY, 0)

    # While one caller has the team, any other works alone.
    code.branch(code.swap_if(team + _BUSY, 0, 1), together, lambda: code.call(work, job))
    code.finish()
