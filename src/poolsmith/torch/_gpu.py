"""The `forward`s that `accelerate(model, gpu=True)` gives to pooling modules."""

from types import FunctionType, ModuleType

from torch import Tensor  # noqa: F401 - TorchScript looks the annotations up here
from torch.nn import Module

from poolsmith.torch import nn
from poolsmith.torch._ops import arguments, public

F = ModuleType("F")
"""`functional`, but it takes CUDA tensors too. TorchScript needs it to be a module."""
vars(F).update({name: public.for_gpu(name) for name in arguments.FUNCTIONS})

FORWARDS: dict[type[Module], FunctionType] = {
    kind: nn.shared_forward(kind, globals()) for kind in (getattr(nn, name) for name in nn.__all__)
}
