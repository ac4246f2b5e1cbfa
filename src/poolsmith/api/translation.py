"""What `Operator.translate` returns."""

from typing import Any

from poolsmith.api.operator import Operator
from poolsmith.core.dtypes import element_type
from poolsmith.dialects.definition import Call
from poolsmith.dialects.translate import Translated


class Translation(Operator):
    """An operator that equals another at one shape, and keeps the scales it was made with.

    `input_shape` is that shape in this operator's layout; `differences` says what may still differ.
    """

    def __init__(self, translated: Translated, call: Call) -> None:
        super().__init__(translated.definition)
        self.input_shape = translated.input_shape
        self.differences = tuple(difference.text for difference in translated.differences)
        self.input_quant, self.output_quant = call.input_quant, call.output_quant
        self._dtype = call.dtype
        self._key = f"{self._text} {call.dtype} {call.input_quant} {call.output_quant}"

    def _call(self, shape: Any, dtype: Any = "float32", **options: Any) -> Call:
        if options.get("input_quant") is None and element_type(dtype) == self._dtype:
            options["input_quant"] = self.input_quant
            options["output_quant"] = options.get("output_quant") or self.output_quant
        return super()._call(shape, dtype, **options)
