"""`poolsmith compile`: one operator as an object file or PTX, and a C header."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from poolsmith.api.operator import definition_of, describe
from poolsmith.cli import options
from poolsmith.core import checks
from poolsmith.core.atomic import replacing
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Gradient, require_plain_windows
from poolsmith.core.pool import Pool
from poolsmith.kernels.cpu.ahead.function import CFunction
from poolsmith.kernels.cpu.ahead.triples import cross_machine


def command(
    operator: options.OperatorText,
    shape: options.ShapeText = None,
    dtype: options.DTypeText = None,
    triple: Annotated[
        str | None,
        typer.Option(
            help="Such as x86_64-linux-gnu, aarch64-linux-gnu, riscv64-linux-gnu, "
            "x86_64-windows-msvc, arm64-apple-macos, nvptx64-nvidia-cuda or amdgcn-amd-amdhsa; "
            "by default this machine's."
        ),
    ] = None,
    cpu: Annotated[
        str | None,
        typer.Option(help="Such as native, x86-64-v3, cortex-a53, sm_90 or gfx942."),
    ] = None,
    name: Annotated[str, typer.Option(help="Of the C function and the files.")] = "pool",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder for NAME.h and NAME.o or NAME.ptx."),
    ] = None,
    emit: Annotated[
        str | None, typer.Option(help="asm or llvm: print the code, and with -o save it too.")
    ] = None,
    indices: Annotated[
        bool, typer.Option("--indices", help="For a GPU: give a max or min pool's indices too.")
    ] = False,
    backward: Annotated[
        bool, typer.Option("--backward", help="For a GPU: build the gradient, not the pool.")
    ] = False,
    input_quant: options.InputQuantText = None,
    output_quant: options.OutputQuantText = None,
) -> None:
    """Build one pool ahead of time, as a C function or GPU kernels that need no library."""
    op, input_shape, element = options.read_operator(operator, shape, dtype)
    operation = describe(
        op,
        input_shape,
        element,
        return_indices=indices,
        input_quant=options.read_quant(input_quant),
        output_quant=options.read_quant(output_quant),
    )
    if indices and len(operation.outputs) == 1:
        raise PoolingError(f"--indices: {op} has no indices to return")
    arrays = [*definition_of(op).input_names, "y", *["indices"] * (len(operation.outputs) - 1)]
    if backward:
        require_plain_windows(operation, "the GPU's gradients")
        if not isinstance(operation, Pool):
            raise PoolingError(f"--backward: only max, average and Lp pools have one, not {op}")
        operation, arrays = Gradient(operation), ["x", "grad", *arrays[2:], "x_grad"]
    if triple is not None and triple.startswith(("nvptx", "amdgcn")):
        from poolsmith.kernels.gpu.ahead import GpuKernels
        from poolsmith.kernels.gpu.machines import gpu_machine

        function: CFunction | GpuKernels
        function = GpuKernels(operation, gpu_machine(triple, cpu), name, arrays)
        suffix = function.suffix
    else:
        function, suffix = CFunction(operation, cross_machine(triple, cpu), name), ".o"
    files = {}
    if emit is not None:
        assembly = checks.choice("--emit", emit, ("asm", "llvm")) == "asm"
        listing = function.assembly() if assembly else function.llvm()
        files[".s" if assembly else ".ll"] = listing.encode()
        print(listing, end="")
    elif output is None:
        raise PoolingError(
            "give -o DIR for the files, or --emit asm or --emit llvm to see the code"
        )
    if output is not None:
        files |= {suffix: function.object_code(), ".h": function.header(str(op)).encode()}
        output.mkdir(parents=True, exist_ok=True)
        # All are written before any is renamed, so an object never lies beside an older header.
        with ExitStack() as stack:
            for ending, content in files.items():
                stack.enter_context(replacing(output / f"{name}{ending}")).write_bytes(content)
        if emit is None:
            print(
                f"{output / name}{suffix} and {name}.h: {function.scratch_bytes} bytes of scratch"
            )
