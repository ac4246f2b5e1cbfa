"""Operators: a dialect's attributes, ready to be called on arrays."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from poolsmith import kernels, reference, stored
from poolsmith.api import carriers, intake
from poolsmith.core.cache import BoundedCache
from poolsmith.core.dtypes import Array, Shape, element_type
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Fractional, Operation, gradient_of
from poolsmith.core.pool import Spec, Windowed, check_specs
from poolsmith.core.quant import Quant
from poolsmith.core.regions import Regions, RegionsGradient
from poolsmith.dialects.definition import Call, Definition, Workspace
from poolsmith.dialects.registry import define
from poolsmith.dialects.text import from_text, to_text
from poolsmith.kernels.cpu.runner import shortcut_of

if TYPE_CHECKING:
    from poolsmith.rewrite import Lowered

_Runner = Callable[..., tuple[Array, ...]]
_Describe = Callable[..., Operation]

_runners: BoundedCache[tuple[Any, ...], _Runner] = BoundedCache(1024)
# An operator remembers the options of its latest small call, and the shortcut for repeating it.
_NO_CALL_YET: tuple[Any, ...] = (None, None, None, lambda _: False)


class Operator:
    """One operator of one dialect. Make it with `poolsmith.operator` or `poolsmith.parse`."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._text = self._key = to_text(definition)
        self._latest = _NO_CALL_YET

    def __call__(
        self,
        *inputs: Any,
        return_indices: bool = False,
        input_quant: Quant | None = None,
        output_quant: Quant | None = None,
        out: Any = None,
    ) -> Any:
        """Run the compiled kernels. The result is an array, or a tuple of them."""
        if out is None and len(inputs) == 1 and type(x := inputs[0]) is ndarray:
            indices, source, result, shortcut = self._latest
            same = return_indices is indices and input_quant is source and output_quant is result
            if same and (results := shortcut(x)) is not False:
                return results
            # A repeated call goes straight to the runner that `_run` left for it.
            options = (return_indices, input_quant, output_quant)
            try:
                runner = _runners[self._key, 1, options, x.shape, x.strides, x.dtype, "cpu"]
            except (KeyError, TypeError):
                pass
            else:
                self._remember(runner, options)
                results = runner(x)
                return results if len(results) > 1 else results[0]
        lone = out is None and len(inputs) == 1 and input_quant is None is output_quant
        if lone and intake.is_host_tensor(x):
            return _call_on_tensor(self, x, return_indices)
        if self._definition.settles:
            self, inputs = self._settled(inputs)
        options = (return_indices, input_quant, output_quant)
        if inputs and intake.carrier_kind(inputs[0]):
            return self._carried(self._like, inputs, options, out)
        return self._run(self._forward, self._definition.input_names, inputs, options, out)

    def reference(
        self,
        *inputs: Any,
        return_indices: bool = False,
        input_quant: Quant | None = None,
        output_quant: Quant | None = None,
        out: Any = None,
    ) -> Any:
        """The same call, through the plain NumPy reference."""
        if self._definition.settles:
            self, inputs = self._settled(inputs)
        options = (return_indices, input_quant, output_quant)
        if inputs and intake.carrier_kind(inputs[0]):
            return self._carried(lambda other: self._like(other).reference, inputs, options, out)
        arrays = _arrays(self._definition.input_names, inputs)
        operation = self._forward(_specs(arrays), *options)
        if out is None:
            results = reference.run(operation, *arrays)
            return _wrapped(inputs[0], results)
        targets = intake.as_outputs(out, arrays)
        _check_outputs(operation, targets)
        results = reference.run(operation, *arrays)
        intake.announce_write(out)
        for target, result in zip(targets, results, strict=True):
            target[...] = result
        return _given(out)

    def backward(self, grad: Any, x: Any, *boxes: Any, indices: Any = None, out: Any = None) -> Any:
        """The gradient with respect to `x`. A max pool's `indices` save finding them again."""
        inputs = (x, *boxes, grad) if indices is None else (x, *boxes, grad, indices)
        names = ("x", *self._definition.box_names, "grad", *["indices"] * (indices is not None))
        return self._run(self._backward, names, inputs, (names,), out)

    def output_shape(self, shape: Sequence[int]) -> Shape:
        """The shape of the first output, given that of the first input."""
        call = self._call(shape, self._definition.usual_dtype)
        return self._definition.outline(call).outputs[0].shape

    def translate(
        self,
        dialect: str,
        shape: Sequence[int],
        *,
        dtype: Any = "float32",
        input_quant: Quant | None = None,
        output_quant: Quant | None = None,
    ) -> "Translation":
        """An operator of `dialect` with equal windows and divisors at this shape, or a refusal
        with a counterexample. Its `.differences` lists what may still differ."""
        from poolsmith.dialects.translate import translate

        call = self._call(shape, dtype, input_quant=input_quant, output_quant=output_quant)
        translated = translate(self._definition, dialect, call)
        for difference in translated.differences:
            if difference.integer:
                warnings.warn(f"the translation may differ in {difference.text}", stacklevel=2)
        differences = tuple(difference.text for difference in translated.differences)
        call = replace(call, shape=translated.input_shape)
        return Translation(translated.definition, call, differences)

    def workspace_size(
        self, shape: Sequence[int], dtype: Any = "float32", alignment: int = 1
    ) -> Workspace:
        """The bytes that MIOpen asks for: an int, whose `.sufficient` is what it really needs."""
        size = self._definition.workspace(self._call(shape, dtype), alignment)
        if size is None:
            raise PoolingError(f"{self} has no workspace: only miopen.Pooling does")
        return size

    def lower(
        self,
        target: Any,
        shape: Sequence[int],
        *,
        dtype: Any = "float32",
        input_quant: Quant | None = None,
        output_quant: Quant | None = None,
        allow_error: int = 0,
        return_indices: bool = False,
    ) -> "Lowered":
        """A proven graph of steps that the target (a name, or a TOML file's path) runs.

        Call it on arrays as the operator; `.grade` says how equal it is; `.to_onnx()` exports it.
        """
        from poolsmith import rewrite

        call = self._call(
            shape,
            dtype,
            return_indices=return_indices,
            input_quant=input_quant,
            output_quant=output_quant,
        )
        operation = self._definition.describe(call)
        if return_indices and len(operation.outputs) == 1:
            raise PoolingError(f"return_indices=True: {self} has no indices to return")
        graph = rewrite.lower(operation, rewrite.load_target(target), allow_error=allow_error)
        source, result = call.input_quant, call.output_quant
        quant = (source, result) if source and result else None
        return replace(graph, quant=quant, input_names=self._definition.input_names)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and self._definition == other._definition

    def __hash__(self) -> int:
        return hash(self._definition)

    def __reduce__(self) -> tuple[Any, ...]:
        # A translation too is rebuilt from the public class, so that its own may move.
        return object.__new__, (Operator,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        definition = self._definition
        return {
            "version": stored.OPERATOR_VERSION,
            "dialect": definition.dialect,
            "name": definition.name,
            "attributes": definition.attributes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = stored.operator_state(state)
        definition = define(state["dialect"], state["name"], (), state["attributes"])
        if "translation" in state:
            shape, differences, dtype, *scales = state["translation"]
            source, result = (scale and Quant(*scale) for scale in scales)
            call = Call(shape, element_type(dtype), input_quant=source, output_quant=result)
            rebuilt: Operator = Translation(definition, call, differences)
        else:
            rebuilt = Operator(definition)
        self.__class__, self.__dict__ = type(rebuilt), vars(rebuilt)

    def _call(self, shape: Any, dtype: Any = "float32", **options: Any) -> Call:
        return Call.checked(shape, dtype, **options)

    def _like(self, definition: Definition) -> "Operator":
        """This operator, with other attributes."""
        return self if definition == self._definition else Operator(definition)

    def _carried(
        self, make: Callable[..., Any], inputs: Sequence[Any], options: tuple[Any, ...], out: Any
    ) -> Any:
        """The results for an array that carries more than numbers."""
        names = ("return_indices", "input_quant", "output_quant")
        run = carriers.Runner(make, dict(zip(names, options, strict=True)))
        return carriers.call(run, self._definition, inputs, out)

    def _settled(self, inputs: tuple[Any, ...]) -> tuple["Operator", tuple[Any, ...]]:
        """The operator and its data, where attributes come from an input or are drawn at random."""
        arrays = [intake.as_array(x, "input", gpu=True) for x in inputs]
        definition, count = self._definition.settled(arrays)
        return self if definition is self._definition else Operator(definition), inputs[:count]

    def _forward(
        self,
        specs: Sequence[Spec],
        return_indices: bool,
        input_quant: Quant | None,
        output_quant: Quant | None,
    ) -> Operation:
        operation = describe(
            self,
            *specs[0],
            others=tuple(specs[1:]),
            return_indices=return_indices,
            input_quant=input_quant,
            output_quant=output_quant,
        )
        if return_indices and len(operation.outputs) == 1:
            raise PoolingError(f"return_indices=True: {self} has no indices to return")
        check_specs(self._definition.input_names, specs, operation.inputs)
        return operation

    def _backward(self, specs: Sequence[Spec], names: Sequence[str]) -> Operation:
        has_indices, boxes = "indices" in names, tuple(specs[1 : names.index("grad")])
        pool = describe(self, *specs[0], others=boxes, return_indices=has_indices)
        if isinstance(pool, Fractional):
            if not has_indices:
                raise PoolingError("a fractional pool's backward needs the forward call's indices")
            pool = pool.stand_in()
        if not isinstance(pool, Windowed | Regions):
            raise PoolingError(f"{self} has no backward: only pools do")
        if has_indices and len(pool.outputs) == 1:
            raise PoolingError(f"indices were given, but {self} has none")
        gradient = (
            RegionsGradient(pool) if isinstance(pool, Regions) else gradient_of(pool, has_indices)
        )
        check_specs(names, specs, gradient.inputs)
        return gradient

    def _remember(self, runner: _Runner, options: tuple[Any, ...]) -> None:
        if shortcut := shortcut_of(runner):
            self._latest = (*options, shortcut)

    def _run(
        self,
        describing: _Describe,
        names: Sequence[str],
        inputs: Sequence[Any],
        options: tuple[Any, ...],
        out: Any,
    ) -> Any:
        plain = len(inputs) == 1 == len(names) and type(inputs[0]) is ndarray
        if not plain and len(inputs) == 1 == len(names) and intake.is_dask_array(inputs[0]):
            from poolsmith.api import lazy

            return lazy.call(describing, inputs[0], options, out)
        if self._definition.box_names and any(map(intake.is_dask_array, inputs)):
            raise PoolingError(
                f"{self._definition.name} is not offered by Dask, since a box may lie in any "
                "chunk: call compute() first"
            )
        arrays = inputs if plain else _arrays(names, inputs, gpu=True)
        targets = () if out is None else intake.as_outputs(out, arrays)
        key: tuple[Any, ...] = (self._key, len(arrays), options)
        for array in (*arrays, *targets):
            key += (array.shape, array.strides, array.dtype, array.device)
        try:
            runner = _runners.get(key)
        except TypeError:  # an unhashable option, which describing refuses by name
            runner = None
        if runner is None:
            operation = describing(_specs(arrays), *options)
            if out is not None:
                _check_outputs(operation, targets)
            runner = _runners.add(key, kernels.prepare(operation, arrays, targets or None))
            self._remember(runner, options)
        if out is not None:
            intake.announce_write(out)
            runner(*arrays, *targets)
            return _given(out)
        results = runner(*arrays)
        return results[0] if plain and len(results) == 1 else _wrapped(inputs[0], results)


class Translation(Operator):
    """An operator that equals another at one shape, and keeps the scales it was made with.

    `input_shape` is that shape in this operator's layout; `differences` says what may still differ.
    """

    def __init__(self, definition: Definition, call: Call, differences: tuple[str, ...]) -> None:
        super().__init__(definition)
        self.input_shape, self.differences = call.shape, differences
        self.input_quant, self.output_quant = call.input_quant, call.output_quant
        self._dtype = call.dtype
        self._key = f"{self._text} {call.dtype} {call.input_quant} {call.output_quant}"

    def __getstate__(self) -> dict[str, Any]:
        scales = [quant and astuple(quant) for quant in (self.input_quant, self.output_quant)]
        translation = self.input_shape, self.differences, self._dtype.name, *scales
        return super().__getstate__() | {"translation": translation}

    def _like(self, definition: Definition) -> Operator:
        call = Call(self.input_shape, self._dtype, (), False, self.input_quant, self.output_quant)
        return Translation(definition, call, self.differences)

    def _call(self, shape: Any, dtype: Any = "float32", **options: Any) -> Call:
        if options.get("input_quant") is None and element_type(dtype) == self._dtype:
            options["input_quant"] = self.input_quant
            options["output_quant"] = options.get("output_quant") or self.output_quant
        return super()._call(shape, dtype, **options)


def operator(dialect: str, name: str, /, *args: Any, **attributes: Any) -> Operator:
    """`operator("onnx", "MaxPool", kernel_shape=[3, 3])`: a framework's own names and defaults."""
    return Operator(define(dialect, name, args, attributes))


def parse(text: str) -> Operator:
    """`parse("max_pool(3, stride=2)")`: an operator from the text that it prints as."""
    return Operator(from_text(text))


# What the rest of poolsmith may ask of an operator. These are functions, so that the class shows
# users only what is public.


def definition_of(op: Operator) -> Definition:
    return op._definition


def call_on(op: Operator, x: Any, out: Any, return_indices: bool = False) -> Any:
    """Call `op` on one input, without the keywords that would be a tenth of a tiny call."""
    indices, source, _, shortcut = op._latest
    plain = out is None and source is None and type(x) is ndarray
    if plain and return_indices is indices and (results := shortcut(x)) is not False:
        return results
    if out is None and intake.is_host_tensor(x):
        return _call_on_tensor(op, x, return_indices)
    return op(x, return_indices=return_indices, out=out)


def _call_on_tensor(op: Operator, x: Any, return_indices: bool) -> Any:
    y = call_on(op, intake.from_torch(x, op._definition.input_names[0]), None, return_indices)
    return tuple(map(intake.to_torch, y)) if type(y) is tuple else intake.to_torch(y)


def call_of(op: Operator, shape: Any, dtype: Any = "float32", **options: Any) -> Call:
    """`options` are those of `Call.checked`; a translation adds its own scales."""
    return op._call(shape, dtype, **options)


def describe(op: Operator, shape: Any, dtype: Any = "float32", **options: Any) -> Operation:
    """The core description of a call."""
    return op._definition.describe(op._call(shape, dtype, **options))


def describe_forward(op: Operator, specs: Sequence[Spec], **options: Any) -> Operation:
    """The description of calling `op` on such inputs, with every refusal of that call."""
    return op._forward(specs, **options)


def _arrays(names: Sequence[str], inputs: Sequence[Any], gpu: bool = False) -> list[Array]:
    if len(inputs) != len(names):
        raise PoolingError(
            f"the operator takes {len(names)} input(s) ({', '.join(names)}), "
            f"but {len(inputs)} were given"
        )
    return [intake.as_array(x, name, gpu) for x, name in zip(inputs, names, strict=True)]


def _specs(arrays: Sequence[Array]) -> list[Spec]:
    return [Spec(array.shape, element_type(array.dtype)) for array in arrays]


def _check_outputs(operation: Operation, targets: Sequence[Array]) -> None:
    if len(targets) != len(operation.outputs):
        wanted = "one array" if len(operation.outputs) == 1 else "a pair (values, indices)"
        raise PoolingError(f"out holds {len(targets)} array(s): it must be {wanted}")
    names = ("out",) if len(targets) == 1 else ("out[0]", "out[1]")
    check_specs(names, [Spec(t.shape, t.dtype) for t in targets], operation.outputs)


def _given(out: Any) -> Any:
    if isinstance(out, tuple | list):
        return tuple(out) if len(out) > 1 else out[0]
    return out


def _wrapped(template: object, results: Sequence[Array]) -> Any:
    wrapped = tuple(intake.like(template, result) for result in results)
    return wrapped if len(wrapped) > 1 else wrapped[0]
