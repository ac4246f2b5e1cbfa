"""The array functions and operators on CUDA arrays, from the call down to the driver."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import poolsmith as ps
from poolsmith import reference
from poolsmith.api import operator
from poolsmith.core.dtypes import element_type
from poolsmith.kernels.gpu import machines
from tests.kernels.gpu.conftest import HAS_DRIVER
from tests.kernels.gpu.support import on_device, placed

X = np.random.default_rng(0).standard_normal((2, 4, 9, 12), np.float32)
CODES = (X * 40).astype(np.int8)
LEGACY_STREAM = 1

pytestmark = pytest.mark.usefixtures("nothing_prepared")


def several(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize(
    ("text", "x", "options"),
    [
        ("max_pool(3, 2, 1)", X, {"return_indices": True}),
        ("avg_pool(3, 2, 1, layout='NHWC')", X.astype(np.float16), {}),
        ("global_avg_pool()", X.astype(np.float64), {}),
        ("min_pool(2)", X[:0], {}),
        ("sum_pool(3, 2, axis=(0, 3), padding=1, nodata=3)", CODES, {}),
        ("onnx.MaxPool(kernel_shape=[2, 2], storage_order=1)", X, {"return_indices": True}),
        ("miopen.Pooling('max', [3, 3], [1, 1], [2, 2])", X, {"return_indices": True}),
        ("torch.adaptive_avg_pool2d((4, 5))", X, {}),
        ("avg_pool(2)", CODES, {"input_quant": ps.Quant(0.5, 3), "output_quant": ps.Quant(0.3)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cupy_arrays_come_back_as_cupy_arrays(cupy, text, x, options):
    op = ps.parse(text)
    wanted, found = several(op.reference(x, **options)), several(op(cupy.asarray(x), **options))
    for got, want in zip(found, wanted, strict=True):
        assert type(got) is cupy.ndarray and got.dtype == want.dtype
        tolerance = 2e-3 if want.dtype == np.float16 else 1e-6
        np.testing.assert_allclose(got.get(), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_tensors_keep_their_memory_format(cuda, dtype):
    x = torch.tensor(abs(X) * 30).to(dtype, memory_format=torch.channels_last)
    wanted = ps.max_pool(x, 3, 2, return_indices=True)
    for got, want in zip(ps.max_pool(cuda(x), 3, 2, return_indices=True), wanted, strict=True):
        assert got.is_cuda and got.stride() == want.stride() and got.dtype == want.dtype
        assert torch.equal(got.cpu(), want)


def test_the_property_tests_way_to_a_real_gpu(cuda):
    x = placed(X.astype(element_type("bfloat16")), (0, 2, 3, 1), (1, 1, -1, 2), misaligned_by=1)
    pool = operator.describe(ps.parse("max_pool(3)"), x.shape, x.dtype, return_indices=True)
    wanted = [placed(y, steps=(-1, 1, 1, 1), misaligned_by=1) for y in reference.run(pool, x)]
    for got, want in zip(on_device(pool, [x], wanted, cuda), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


def test_gradients_are_the_same_on_every_run(cupy):
    op = ps.parse("adaptive_avg_pool((4, 5))")
    grad = op(X)
    runs = [op.backward(cupy.asarray(grad), cupy.asarray(X)).get() for _ in range(2)]
    assert runs[0].tobytes() == runs[1].tobytes()
    np.testing.assert_allclose(runs[0], op.backward(grad, X), rtol=1e-5, atol=1e-7)


def test_one_layout_may_be_on_or_off_a_vector_boundary(cupy):
    signal = np.arange(65, dtype=np.float32)
    on_gpu = cupy.asarray(signal)
    for part in (slice(0, 64), slice(1, 65), slice(0, 64)):
        np.testing.assert_array_equal(ps.max_pool(on_gpu[part], 4).get(), signal[part][3::4])


def test_a_cpu_call_of_the_same_layout_is_not_confused_with_it(cupy):
    for _ in range(2):
        on_cpu, on_gpu = ps.max_pool(X, 2), ps.max_pool(cupy.asarray(X), 2)
        np.testing.assert_array_equal(on_gpu.get(), on_cpu)


def test_out_is_filled_and_returned(cupy):
    x, room = cupy.asarray(X), cupy.asarray(np.zeros((2, 4, 4, 12), np.float32))
    out = room[..., ::2]
    assert ps.max_pool(x, 2, out=out) is out
    np.testing.assert_array_equal(out.get(), ps.max_pool(X, 2))
    assert not room[..., 1::2].get().any()
    with pytest.raises(ps.PoolingError, match="overlaps an input") as refusal:
        ps.max_pool(x, 2, out=x[:, :, :4, :6])
    assert "an array on a GPU" in repr(refusal.traceback[-1].locals)  # not read to be printed


def test_onnx_unpooling_takes_its_shape_from_the_host(cupy):
    values, indices = ps.parse("onnx.MaxPool(kernel_shape=[2, 2])")(X, return_indices=True)
    op, shape = ps.parse("onnx.MaxUnpool(kernel_shape=[2, 2])"), np.array(X.shape)
    arrays = cupy.asarray(values), cupy.asarray(indices)
    np.testing.assert_array_equal(op(*arrays, shape).get(), op(values, indices, shape))
    with pytest.raises(ps.PoolingError, match=r"output_shape.*cuda:0"):
        op(*arrays, cupy.asarray(shape))


@pytest.mark.parametrize("bad", [-1, 108, 2**40, -(2**63)])
def test_a_bad_index_is_refused_and_nothing_is_written(cupy, bad):
    values, indices = ps.max_pool(X, 3, return_indices=True)
    indices[1, 2, 1, 1] = bad
    out = cupy.asarray(X)
    with pytest.raises(ps.PoolingError, match=f"indices holds {bad}, out of range"):
        ps.max_unpool(cupy.asarray(values), cupy.asarray(indices), (9, 12), out=out)
    np.testing.assert_array_equal(out.get(), X)


def test_a_gradient_never_follows_a_bad_index(cupy):
    op = ps.parse("max_pool(3, 2)")
    grad, indices = op(X, return_indices=True)
    indices[:] = [2**32 + 1, 3 - 2**40, 108, -5, 2**31 - 1]
    x, grad, indices = map(cupy.asarray, (X, grad, indices))
    assert not op.backward(grad, x, indices=indices).get().any()


def test_arrays_in_different_places_are_refused(cupy):
    values, indices = ps.max_pool(X, 3, return_indices=True)
    ps.max_unpool(values, indices, (9, 12))
    for pair in ((cupy.asarray(values), indices), (values, cupy.asarray(indices))):
        with pytest.raises(ps.PoolingError, match="must be on one device"):
            ps.max_unpool(*pair, (9, 12))
    with pytest.raises(ps.PoolingError, match="must be on one device"):
        ps.max_pool(cupy.asarray(X), 3, out=values)
    with pytest.raises(ps.PoolingError, match="must be on the CPU"):
        ps.max_pool(X, 3, out=cupy.asarray(values))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda on: ps.mode_pool(on(CODES), 2), "mode reduction is not offered by the GPU"),
        (lambda on: ps.avg_pool(on(CODES.astype(np.int64)), 2), "average .* GPU kernels on int64"),
        (lambda on: ps.parse("torch.fractional_max_pool2d(2, 3)")(on(X)), "fractional pooling"),
        (lambda on: ps.parse("max_pool(2)").reference(on(X)), "must be on the CPU"),
    ],
)
def test_what_is_not_offered_is_refused_by_name(cupy, call, message):
    with pytest.raises(ps.PoolingError, match=message):
        call(cupy.asarray)


def test_a_thread_that_has_never_used_the_gpu_can_launch(cupy):
    x, results = cupy.asarray(X), []
    thread = threading.Thread(target=lambda: results.append(ps.max_pool(x, 2)))
    thread.start()
    thread.join()
    np.testing.assert_array_equal(results[0].get(), ps.max_pool(X, 2))


def test_work_stays_on_the_arrays_device_and_its_current_stream(driver, cupy):
    with cupy.cuda.Device(1):
        far = cupy.asarray(X)
    assert ps.max_pool(far, 2).device.id == 1
    with cupy.cuda.Stream() as stream:
        assert ps.max_pool(cupy.asarray(X), 2).device.id == 0
        ps.max_pool(far, 2)
    places = [(launch.ordinal, launch.stream) for launch in driver.launches]
    assert places == [(1, LEGACY_STREAM), (0, stream.ptr), (1, LEGACY_STREAM)]
    assert driver.waits == []
    with pytest.raises(ps.PoolingError, match=r"cuda:1, a cupy array on cuda:0: all must"):
        ps.parse("max_pool(1)").backward(cupy.asarray(X), far)


def test_pytorchs_current_stream_is_used(driver, cuda, cupy, monkeypatch):
    x = cuda(torch.tensor(X))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=2**40))
    op = ps.parse("avg_pool(1)")
    op.backward(x, x)
    assert [launch.stream for launch in driver.launches] == [2**40]
    with pytest.raises(ps.PoolingError, match="of one library"):
        op.backward(cupy.asarray(X), x)
    with pytest.raises(ps.PoolingError, match="requires a gradient"):
        op(x.requires_grad_())


def test_a_captured_unpooling_drops_a_bad_index_without_waiting(driver, cupy):
    driver.capturing = True
    values, indices = cupy.asarray([1.0, 2.0, 3.0]), cupy.asarray([3, 4, -1])
    assert ps.max_unpool(values, indices, 4).get().tolist() == [0, 0, 0, 1]
    assert driver.waits == []


def test_a_graphs_replay_overwrites_no_later_array(driver, cupy):
    values, indices = cupy.asarray([1.0, 2.0, 3.0]), cupy.asarray([3, 0, 1])
    driver.capturing = True
    result = ps.max_unpool(values, indices, 4)
    driver.capturing = False
    later = [cupy.asarray(np.full(64, 7.0)) for _ in range(4)]
    for launch in driver.graph:
        launch()
    assert result.get().tolist() == [2, 3, 0, 1]
    assert all((array.get() == 7).all() for array in later)


def test_kernels_are_compiled_once_and_kept_on_disk(driver, cupy, monkeypatch, tmp_path):
    monkeypatch.setenv("POOLSMITH_CACHE_DIR", str(tmp_path / "kernels"))
    op, x = ps.parse("lp_pool(2, 3, 2)"), cupy.asarray(X)
    first = op.backward(op(x), x).get()
    op(x)
    assert len(driver.loaded) == 2
    operator._runners.clear()
    monkeypatch.delattr(machines, "assembly")
    np.testing.assert_array_equal(op.backward(op(x), x).get(), first)


@pytest.mark.parametrize(("capability", "target"), [((7, 5), "sm_75"), ((12, 0), "sm_80")])
def test_the_ptx_suits_the_card(driver, cupy, capability, target):
    driver.capability = capability
    ps.max_pool(cupy.asarray(X), 2)
    assert f".target {target}" in driver.loaded[0]


def test_the_drivers_refusals_are_pooling_errors(driver, cupy):
    x, driver.start_status = cupy.asarray(X), 100
    with pytest.raises(ps.PoolingError, match="cuInit gave CUDA_ERROR_NO_DEVICE"):
        ps.max_pool(x, 2)
    driver.start_status, driver.capability = 0, (6, 1)
    with pytest.raises(ps.PoolingError, match=r"compute capability 6\.1"):
        ps.max_pool(x, 2)
    with cupy.cuda.Device(5), pytest.raises(ps.PoolingError, match="cuDeviceGet failed on cuda:5"):
        ps.max_pool(cupy.asarray(X), 2)


def test_amd_gpus_are_refused_by_name(driver, cupy):
    cupy.cuda.runtime.is_hip = True
    with pytest.raises(ps.PoolingError, match="AMD GPU"):
        ps.max_pool(cupy.asarray(X), 2)


WITHOUT_A_DRIVER = """
import sys
import poolsmith as ps

ps.max_pool([1.0, 2.0], 2)
print([name for name in sys.modules if "gpu" in name or "cuda" in name])
from cuda.bindings import driver as bindings
from poolsmith.kernels.gpu import driver

for installed in (None, bindings):
    sys.modules["cuda.bindings.driver"] = installed
    try:
        driver.device(0)
    except ps.PoolingError as error:
        print(error)
"""


@pytest.mark.skipif(HAS_DRIVER, reason="the driver is installed")
def test_the_cpu_loads_none_of_this_and_a_missing_extra_or_driver_is_named():
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_DRIVER], capture_output=True, text=True)
    loaded, no_extra, no_driver = done.stdout.splitlines()[:3]
    assert loaded == "[]"
    assert "'cuda' extra" in no_extra
    assert no_driver.startswith("NVIDIA's driver cannot be loaded")
