"""No output takes the place of a file that the same job reads."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from poolsmith.core.atomic import check_writable
from poolsmith.core.errors import PoolingError


def keep_inputs(outputs: Iterable[Path], inputs: Mapping[Path, str]) -> None:
    """Refuse an output that is an input, by any name. `inputs` says what each one holds."""
    for output in outputs:
        if check_writable(output).exists():
            for path, role in inputs.items():
                if path.exists() and output.samefile(path):
                    raise PoolingError(f"cannot write {output}: it holds {role}, which is kept")
