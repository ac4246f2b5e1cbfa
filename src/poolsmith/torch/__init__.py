"""PyTorch's pooling on poolsmith's kernels, and exports that keep its values."""

from poolsmith import stored as _stored
from poolsmith.core.errors import import_extra

import_extra("torch", "torch")

from poolsmith.torch import functional, nn  # noqa: E402
from poolsmith.torch._accelerate import accelerate, accelerated  # noqa: E402
from poolsmith.torch._export.exportable import exportable  # noqa: E402

__all__ = ["accelerate", "accelerated", "exportable", "functional", "nn"]

accelerate.__module__ = exportable.__module__ = __name__  # the names that pickles hold
_stored.answer_to_old_names(__name__)
