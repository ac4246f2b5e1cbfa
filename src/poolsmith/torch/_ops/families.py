"""How a family of PyTorch's functions becomes one `torch.ops.poolsmith` operator.

An operator serves one to three pooled axes. Its lists have an entry for each, and its attributes
bear the names of `torch.nn.functional`'s keywords, which the `torch` dialect shares.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from poolsmith.core.cache import BoundedCache
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Operation
from poolsmith.core.pool import Numbering, Pool, Spec
from poolsmith.dialects.definition import Call
from poolsmith.dialects.registry import operators
from poolsmith.torch._ops.launch import TensorLaunch, empty, is_channels_last, signature, spec_of
from poolsmith.torch._ops.registration import Registered

_DEFINITIONS = operators("torch")  # loaded with the package, so that no inference waits for it

launches: BoundedCache[tuple[Any, ...], TensorLaunch] = BoundedCache(1024)


def hashable(attributes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([tuple(value) if type(value) is list else value for value in attributes])


class Family(Registered):
    """`Family("max_pool", ...)` stands for `max_pool1d` to `max_pool3d`."""

    def __init__(self, family: str, parameters: str, *, second: str = "") -> None:
        """`second` names a second output, which tells where each maximum lies."""
        self.family, self.parameters, self.indices = family, parameters, bool(second)
        name = f"{family}_with_{second}" if second else family
        returns = "(Tensor, Tensor)" if second else "Tensor"
        super().__init__(f"{name}({parameters}) -> {returns}", self._kernel, self._fake)
        self.keywords = [entry.split()[1] for entry in parameters.split(",")[self.tensors :]]

    def describe(self, specs: Sequence[Spec], attributes: Sequence[Any], **more: Any) -> Operation:
        name, keywords = self._spelled(attributes)
        call = Call(*specs[0], others=tuple(specs[1:]), return_indices=self.indices)
        operation = _DEFINITIONS[name](**keywords, **more).describe(call)
        # The index of a window without cells is an accident of PyTorch's loops: leave it to them.
        return replace(operation, empty=None) if isinstance(operation, Pool) else operation

    def _kernel(self, *args: Any) -> Any:
        tensors = args[: self.tensors]
        if launch := self.launch(tensors, args[self.tensors :]):
            return returned(self._run(launch, args))
        answers = self._builtin(args)
        pairs = zip(self._allocate(args, answers), answers, strict=True)
        return returned([output.copy_(answer) for output, answer in pairs])

    def _fake(self, *args: Any) -> Any:
        return returned(self._allocate(args, self._builtin(args)))

    def launch(self, tensors: Sequence[Tensor], attributes: Sequence[Any]) -> TensorLaunch | None:
        attributes = hashable(attributes)
        key = (self, attributes, *signature(tensors))
        if (launch := launches.get(key)) is None and (
            launch := self._new_launch(tensors, attributes)
        ):
            launches.add(key, launch)
        return launch

    def _new_launch(
        self, tensors: Sequence[Tensor], attributes: Sequence[Any], **more: Any
    ) -> TensorLaunch | None:
        """None for the calls that PyTorch keeps: those to which the dialect gives no meaning.

        PyTorch raises its own error for most, and has an answer to a few, such as a window of
        padding alone. That is settled here, before any kernel is planned, and whatever fails
        afterwards is raised.
        """
        try:
            specs = tuple(spec_of(t.shape, t.dtype) for t in tensors)
            operation = self.describe(specs, attributes, **more)
        except PoolingError:
            return None
        if specs != operation.inputs:
            return None
        return TensorLaunch(operation, tensors, self._is_last(tensors[0], len(attributes[0])))

    def _is_last(self, x: Tensor, rank: int) -> bool:
        """Whether PyTorch's result has channels last. Two of its signals never do."""
        copies = self.family in ("max_pool", "max_unpool") and not self.indices
        return not (rank == 1 and copies) and is_channels_last(x, rank)

    def _run(self, launch: TensorLaunch, args: Sequence[Any]) -> list[Tensor]:
        return launch(*args[: self.tensors])

    def _builtin(self, args: Sequence[Any], **more: Any) -> tuple[Tensor, ...]:
        """The outputs of PyTorch's own function."""
        name, keywords = self._spelled(args[self.tensors :])
        function = getattr(torch.nn.functional, name)
        tensors = args[: self.tensors - len(more)]
        if self.indices:
            return tuple(function(*tensors, **keywords, **more, return_indices=True))
        return (function(*tensors, **keywords, **more),)

    def _spelled(self, attributes: Sequence[Any]) -> tuple[str, dict[str, Any]]:
        """PyTorch's name and keywords for these attributes."""
        rank = len(attributes[0])
        keywords = {k: v for k, v in zip(self.keywords, attributes, strict=True) if v is not None}
        if self.family == "lp_pool" and rank == 1:
            (keywords["kernel_size"],) = keywords["kernel_size"]
        return f"{self.family}{rank}d", keywords

    def _allocate(self, args: Sequence[Any], like: Sequence[Tensor]) -> list[Tensor]:
        channels_last = self._is_last(args[0], len(args[self.tensors]))
        return [empty(args[0], y.shape, y.dtype, channels_last) for y in like]


class WithTaps(Family):
    """A max pool that also gives each maximum's place within its window, as a `tap_type`."""

    def __init__(self, plain: Family) -> None:
        super().__init__(plain.family, f"{plain.parameters}, ScalarType tap_type", second="taps")
        self.keywords.pop()

    def describe(self, specs: Sequence[Spec], attributes: Sequence[Any], **more: Any) -> Pool:
        pool = super().describe(specs, attributes)
        assert isinstance(pool, Pool)
        return replace(pool, numbering=Numbering("window", spec_of((), attributes[-1]).dtype))

    def _kernel(self, *args: Any) -> Any:
        if launch := self.launch(args[:1], args[1:]):
            return tuple(launch(args[0]))
        self._builtin(args)  # raises PyTorch's own error
        raise PoolingError(f"{self.family}{args[1:-1]}: no tap names these maxima; ask for indices")

    def _fake(self, *args: Any) -> Any:
        values, indices = super()._fake(*args)
        return values, torch.empty_like(indices, dtype=args[-1])

    def _spelled(self, attributes: Sequence[Any]) -> tuple[str, dict[str, Any]]:
        return super()._spelled(attributes[:-1])


class Unpooling(Family):
    """Only its kernel finds an index that is out of range."""

    def _run(self, launch: TensorLaunch, args: Sequence[Any]) -> list[Tensor]:
        try:
            return launch(*args[:2])
        except PoolingError:
            if args[0].is_cpu:  # on a GPU, PyTorch's refusal would end the CUDA context
                self._builtin(args)  # raises PyTorch's own error, if it has one
            raise


class FractionalPooling(Family):
    """Its second tensor, the samples, places the windows, so no two calls share a description."""

    def launch(self, tensors: Sequence[Tensor], attributes: Sequence[Any]) -> TensorLaunch | None:
        x, samples = tensors
        if not x.is_cpu or samples.dtype != x.dtype or samples.dim() != 3:
            return None
        drawn = samples.detach().to(torch.float64, copy=True).numpy()
        return self._new_launch([x], attributes, _random_samples=drawn)

    def _run(self, launch: TensorLaunch, args: Sequence[Any]) -> list[Tensor]:
        return launch(args[0])

    def _builtin(self, args: Sequence[Any], **more: Any) -> tuple[Tensor, ...]:
        return super()._builtin(args, _random_samples=args[1])


def returned(outputs: Sequence[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
