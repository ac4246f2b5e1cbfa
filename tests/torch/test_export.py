"""Exports, by both exporters, judged by ONNX's checker and by ONNX Runtime."""

import copy
import io
import math
import pickle

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from poolsmith.torch import accelerate, exportable
from tests.torch.cases import slow

F = torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore")
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
dynamo_if_thorough = pytest.mark.parametrize(
    "dynamo", [pytest.param(True, marks=slow), False], ids=["dynamo", "torchscript"]
)


class Calls(nn.Module):
    """Every function's outputs for one input. An export is slow, so one holds many pools."""

    def __init__(self, *functions):
        super().__init__()
        self.functions = functions
        self.pools = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))

    def forward(self, x):
        return tuple(torch.utils._pytree.tree_leaves([f(x) for f in self.functions]))


def export(model, x, dynamo, dynamic=(), **options):
    if dynamic and dynamo:
        options["dynamic_shapes"] = {"x": dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)}
    elif dynamic:
        options["dynamic_axes"] = {"x": {axis: f"n{axis}" for axis in dynamic}}
    file = None if dynamo else io.BytesIO()
    program = torch.onnx.export(
        model.eval(), (x,), file, input_names=["x"], dynamo=dynamo, verbose=False, **options
    )
    return program.model_proto if dynamo else onnx.load_from_string(file.getvalue())


def check(model, shapes, dynamo, dynamic=(), **options):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    exported = export(exportable(model), inputs[0], dynamo, dynamic, **options)
    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in exported.graph.node} == {""}
    assert not exported.functions
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    for x in inputs:
        found = [torch.from_numpy(y) for y in session.run(None, {"x": x.numpy()})]
        assert_close(found, torch.utils._pytree.tree_leaves(model(x)))
    return exported


def unpooled(rank, *window, sized=True):
    def call(x):
        y, indices = getattr(F, f"max_pool{rank}d")(x, *window, return_indices=True)
        size = x.shape[-rank:] if sized else None
        return getattr(F, f"max_unpool{rank}d")(y, indices, *window, output_size=size)

    return call


@both_exporters
def test_images_at_a_fixed_size(dynamo):
    model = Calls(
        nn.AvgPool2d(3, 2, 1, divisor_override=5),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=-2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.MaxPool2d(2, 2, 1, ceil_mode=True),
        nn.MaxPool2d(3, 2, 1, dilation=2, ceil_mode=True, return_indices=True),
        nn.AdaptiveMaxPool2d((4, 3)),
        nn.AdaptiveMaxPool2d((4, 3), return_indices=True),
        nn.AdaptiveAvgPool2d((None, 7)),
        nn.AdaptiveAvgPool2d((13, 1)),
        nn.AdaptiveAvgPool2d((11, 10)),
        nn.LPPool2d(2, 3, 2, ceil_mode=True),
        accelerate(nn.LPPool2d(math.inf, 2)),  # PyTorch 2.11 gives ones
        lambda x: F.lp_pool2d(x, 1, 2),
        lambda x: F.avg_pool2d(x, x.size()[2:]),
        lambda x: F.adaptive_max_pool2d(x[0], 3),
        lambda x: F.adaptive_avg_pool2d(x, (None, None)),
        lambda x: F.adaptive_max_pool2d(F.pad(x, (1, 2, 0, 1)), 5),
        lambda x: (lambda y: F.avg_pool2d(y, y.shape[2:]))(F.pad(x, (1, 2, 0, 1))),
        unpooled(2, 2),
        unpooled(2, 3, 1, 1, sized=False),
    )
    check(model, [(2, 3, 11, 10)], dynamo)


@dynamo_if_thorough
def test_signals_and_volumes(dynamo):
    model = Calls(
        nn.AvgPool3d(2, ceil_mode=True, divisor_override=3),
        nn.AdaptiveMaxPool3d((2, 3, 4)),
        nn.AdaptiveAvgPool3d(3),
        unpooled(3, 2),
        lambda x: F.adaptive_max_pool1d(x.flatten(2), 9),
        lambda x: F.avg_pool1d(x.flatten(2), 4, 4, 1, ceil_mode=True),
        lambda x: F.lp_pool1d(x.flatten(2), 2.0, 4),
        lambda x: unpooled(1, 4)(x.flatten(2)),
    )
    check(model, [(1, 2, 5, 7, 6)], dynamo)


@dynamo_if_thorough
def test_a_dynamic_batch_restricts_nothing(dynamo):
    model = Calls(
        nn.AdaptiveMaxPool2d((4, 3)),
        nn.AdaptiveAvgPool2d(3),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, (x.size(2), x.size(-1) // 3)),
        lambda x: F.interpolate(x, (4, 3), mode="area"),
        lambda x: F.interpolate(x, scale_factor=0.4, mode="area"),
        unpooled(2, 2),
    )
    check(model, [(2, 3, 11, 10), (5, 3, 11, 10)], dynamo, dynamic=[0])


@both_exporters
def test_dynamic_sizes(dynamo):
    model = Calls(
        nn.AvgPool2d(3, 2, 1, divisor_override=5),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveMaxPool2d(1),
        nn.AdaptiveAvgPool2d((None, 1)),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.LPPool2d(2, 2),
        lambda x: F.max_pool1d(x[:, :, 0], 3, 2),
        unpooled(2, 2),
    )
    check(model, [(2, 3, 12, 10), (3, 3, 17, 13), (2, 3, 9, 22)], dynamo, dynamic=[0, 2, 3])


def _gem(x):
    return F.avg_pool2d(x.clamp(min=1e-6).pow(3), (x.size(-2), x.size(-1))).pow(1 / 3)


@both_exporters
@pytest.mark.parametrize("dynamic", [(), (0, 2, 3), (2,)], ids=["fixed", "dynamic", "height"])
def test_a_global_pool_stays_a_pool(dynamic, dynamo):
    model = Calls(
        nn.AdaptiveMaxPool2d(1),
        lambda x: F.adaptive_avg_pool2d(x.sin(), (1, 1)),
        lambda x: x * F.avg_pool2d(x, x.shape[2:]),
        lambda x: F.max_pool2d(-x, (x.size(2), x.size(3)), stride=(x.size(2), x.size(3))),
        lambda x: (lambda y: F.max_pool1d(y, y.size(2)))(x[..., 0]),
        _gem,
    )
    other = [length + 3 * (axis in dynamic) for axis, length in enumerate((2, 3, 12, 10))]
    operators = [
        n.op_type for n in check(model, [(2, 3, 12, 10), other], dynamo, dynamic).graph.node
    ]
    assert (operators.count("GlobalMaxPool"), operators.count("GlobalAveragePool")) == (3, 3)


@dynamo_if_thorough
@pytest.mark.parametrize("dynamic", [(), (2, 3)], ids=["fixed", "dynamic"])
def test_one_whole_axis_is_reduced_only_where_no_pool_can_say_it(dynamic, dynamo):
    model = Calls(
        nn.AdaptiveMaxPool2d((None, 1)),
        lambda x: F.avg_pool2d(x, (x.size(2), 1)),
        lambda x: F.lp_pool2d(x, 2, x.shape[2:]),
    )
    shapes = [(1, 2, 6, 8), (1, 2, 9, 5)][: 1 + bool(dynamic)]
    operators = {node.op_type for node in check(model, shapes, dynamo, dynamic).graph.node}
    assert ({"ReduceMax", "ReduceMean"} & operators == set()) == (not dynamic)


@dynamo_if_thorough
@pytest.mark.parametrize(
    ("pool", "reason"),
    [
        (nn.AdaptiveAvgPool2d(3), r"adaptive_avg_pool2d\(output_size=3\) .*dynamic, dynamic\): "),
        (lambda x: F.interpolate(x, (3, 3), mode="area"), "depends on a dynamic length"),
        (lambda x: F.adaptive_max_pool2d(F.pad(x, (1, 1)), 2), "depends on a dynamic length"),
        (lambda x: F.avg_pool2d(x, x.size(-1)), "computed from a dynamic size"),
        (lambda x: F.avg_pool2d(x, x.size(-1) // 2), "computed from a dynamic size"),
        (nn.FractionalMaxPool2d(2, 3), "its windows are random"),
    ],
    ids=["adaptive", "area", "padded", "square", "half", "fractional"],
)
def test_what_cannot_be_exact_is_refused(pool, reason, dynamo):
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match=reason):
        export(exportable(Calls(pool)), torch.randn(1, 2, 12, 12), dynamo, dynamic=[2, 3])


def test_the_exporters_fallback_to_strict_capture_writes_no_wrong_pool():
    model = Calls(nn.AvgPool2d(2, divisor_override=3), lambda x: F.avg_pool2d(x, x.size(-1) // 2))
    with pytest.raises(torch.onnx.OnnxExporterError, match="computed from a dynamic size"):
        export(exportable(model), torch.randn(1, 2, 12, 12), True, dynamic=[2, 3])


@pytest.mark.parametrize(
    ("dynamo", "opset"), [(True, 18), pytest.param(True, 22, marks=slow), (False, 11)]
)
def test_an_accelerated_network_at_a_chosen_opset(dynamo, opset):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveMaxPool2d(3),
        nn.Flatten(),
        nn.Linear(36, 5),
    )
    exported = check(accelerate(model), [(1, 3, 16, 18)], dynamo, opset_version=opset)
    assert [entry.version for entry in exported.opset_import] == [opset]


def test_the_model_is_left_alone_and_its_twin_runs_alike():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveMaxPool2d(3)), torch.randn(1, 3, 8, 8)
    twin = exportable(model)
    assert "forward" not in vars(model)
    assert twin[0].weight is model[0].weight
    assert list(twin.state_dict()) == list(model.state_dict())
    for clone in (twin, copy.deepcopy(twin), pickle.loads(pickle.dumps(twin))):
        assert_close(clone(x), model(x))


def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="pass the Python model"):
        exportable(torch.jit.script(nn.MaxPool2d(2)))
