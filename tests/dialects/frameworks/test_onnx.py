"""The conformance cases that the onnx package generates, and ONNX's own rules."""

import importlib
import pkgutil
import re

import numpy as np
import onnx
import onnx.backend.test.case.node as generators
import pytest

import poolsmith as ps

# ONNX leaves open whether an overhang is counted; this one case counts it.
COUNTS_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def conformance_cases():
    # Importing a generator runs it; collect_testcases would run every operator's.
    for module in pkgutil.iter_modules(generators.__path__):
        if re.search("pool|roi", module.name):
            importlib.import_module(f"{generators.__name__}.{module.name}")
    cases = generators._NodeTestCases
    return [c for c in cases if re.search("[Pp]ool|Roi", c.model.graph.node[0].op_type)]


def test_conformance(conformance_cases, engine):
    assert len(conformance_cases) >= 66
    for case in conformance_cases:
        (node,) = case.model.graph.node
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if case.name == COUNTS_OVERHANG:
            attributes["count_overhang"] = True
        op = ps.operator("onnx", node.op_type, **attributes)
        ((inputs, outputs),) = case.data_sets
        result = engine(op)(*inputs, return_indices=len(outputs) == 2)
        for got, want in zip(result if len(outputs) == 2 else [result], outputs, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
            np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name)


def test_overhang_counts_only_when_asked(engine):
    x = np.array([[[2.0, 4.0, 6.0]]])
    attributes = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    for overhang, last in ((False, 6), (True, 3)):
        op = ps.operator("onnx", "AveragePool", count_overhang=overhang, **attributes)
        assert engine(op)(x).tolist() == [[[3, last]]]


def test_attributes_arrive_in_the_opsets_that_onnx_lists():
    samples = {"ceil_mode": 1, "dilations": [2], "storage_order": 1, "count_include_pad": 1}
    for name in ("MaxPool", "AveragePool", "LpPool"):
        for opset in range(1, 23):
            known = onnx.defs.get_schema(name, opset).attributes
            for key in samples.keys() & onnx.defs.get_schema(name).attributes.keys():
                attributes = {"kernel_shape": [2], "opset": opset, key: samples[key]}
                if key in known:
                    ps.operator("onnx", name, **attributes)
                else:
                    with pytest.raises(ps.PoolingError, match=f"has {key} from opset"):
                        ps.operator("onnx", name, **attributes)


def test_unpooling_takes_its_shape_as_an_attribute_or_an_input(engine):
    values, indices = np.array([[[1.0, 2.0]]]), np.array([[[1, 4]]])
    plain = ps.operator("onnx", "MaxUnpool", kernel_shape=[2], strides=[2])
    shaped = ps.operator("onnx", "MaxUnpool", kernel_shape=[2], output_shape=[1, 1, 5])
    assert engine(shaped)(values, indices).tolist() == [[[0, 1, 0, 0, 2]]]
    assert engine(plain)(values, indices, np.array([1, 1, 6])).tolist() == [[[0, 1, 0, 0, 2, 0]]]
    with pytest.raises(ps.PoolingError, match="indices holds 4, out of range"):
        engine(plain)(values, indices)
