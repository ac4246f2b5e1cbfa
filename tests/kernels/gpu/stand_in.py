"""A stand-in for NVIDIA's driver and for the GPU, under NVIDIA's real Python bindings.

A tiny `libcuda.so.1` hands the bindings C callbacks with the driver's own signatures, so every
argument is marshalled as it would be for a real GPU. Launches run in the PTX interpreter, on host
memory. Like the driver, it keeps a stack of contexts for each thread, and holds to it.
"""

import ctypes
import subprocess
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.kernels.gpu import ptx
from tests.kernels.gpu.memory import Memory, Region

SHIM = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = find(name);
    return *found ? 0 : 500;
}
"""
INVALID_DEVICE, INVALID_CONTEXT, INVALID_HANDLE, NOT_FOUND, LAUNCH_FAILED = 101, 201, 400, 500, 719
CAPTURE_UNSUPPORTED = 900
HANDLE = POINTER(c_void_p)
SIGNATURES = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [HANDLE, c_int],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [HANDLE],
    "cuModuleLoadData": [HANDLE, c_char_p],
    "cuModuleGetFunction": [HANDLE, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, HANDLE, HANDLE],
    "cuStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cuMemcpyDtoHAsync": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuStreamSynchronize": [c_void_p],
}
FIRST_CONTEXT = 0x1000


class Driver:
    """Two devices. There is one of these to a process, since the bindings load a driver once."""

    def __init__(self, folder):
        library = folder / "libcuda.so.1"
        build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
        subprocess.run(build, input=SHIM, text=True, check=True)
        self._callbacks = {
            name.encode(): ctypes.CFUNCTYPE(c_int, *types)(self._guarded(getattr(self, name)))
            for name, types in SIGNATURES.items()
        }
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._callbacks.get(name), c_void_p).value
        )
        self._library = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        self._callbacks[b"cuGetProcAddress"] = self._library.cuGetProcAddress_v2
        c_void_p.in_dll(self._library, "find").value = ctypes.cast(self._find, c_void_p).value
        self._threads, self._handles = threading.local(), [None]
        self.reset()

    def reset(self):
        self.start_status, self.capability, self.capturing = 0, (9, 0), False
        self.launches, self.loaded, self.waits, self.errors = [], [], [], []
        self._regions, self._copies, self.graph = {}, [], []

    def expose(self, owner, address, shape, strides, itemsize, ordinal=0):
        """Kernels may touch only the arrays whose address their library has given out."""
        if 0 not in shape:
            region = Region(address, shape, strides, itemsize, defined=True, writable=True)
            self._regions[address, shape, strides] = owner, ordinal, region

    @property
    def contexts(self):
        return vars(self._threads).setdefault("contexts", [])

    def _guarded(self, method):
        def call(*arguments):
            try:
                return method(*arguments) or 0
            except Exception as error:  # it cannot cross the C frames
                self.errors.append(error)
                return LAUNCH_FAILED

        return call

    def _new_handle(self, result, thing):
        self._handles.append((self.contexts[-1], thing))
        result[0] = len(self._handles) - 1

    def cuInit(self, flags):
        return self.start_status

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal
        return 0 if ordinal in (0, 1) else INVALID_DEVICE

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = self.capability[{75: 0, 76: 1}[attribute]]

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = FIRST_CONTEXT + device

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def cuModuleLoadData(self, module, image):
        if not self.contexts:
            return INVALID_CONTEXT
        self.loaded.append(image.decode())
        return self._new_handle(module, ptx.entries(image.decode()))

    def cuModuleGetFunction(self, function, module, name):
        entry = self._handles[module][1].get(name.decode())
        return NOT_FOUND if entry is None else self._new_handle(function, entry)

    def cuLaunchKernel(self, function, *rest):
        *geometry, stream, parameters, extra = rest
        context, entry = self._handles[function]
        if self.contexts[-1:] != [context]:
            return INVALID_HANDLE
        blocks, _, _, threads, *_ = geometry
        assert geometry == [blocks, 1, 1, threads, 1, 1, 0] and not extra
        ordinal = context - FIRST_CONTEXT
        self.launches.append(SimpleNamespace(ordinal=ordinal, stream=stream))
        addresses = [
            c_uint64.from_address(parameters[n]).value for n in range(len(entry.parameters))
        ]
        regions = [
            region
            for _, device, region in self._regions.values()
            if device == ordinal and any(map(region.spans, addresses))
        ]
        run = partial(entry.launch, blocks, threads, addresses, Memory(regions))
        self.graph += [run] * self.capturing
        return run()

    def cuStreamIsCapturing(self, stream, status):
        status[0] = int(self.capturing)

    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        self._copies.append((stream, host, ctypes.string_at(device, size)))

    def cuStreamSynchronize(self, stream):
        self.waits.append(stream)
        for queued_on, host, data in self._copies:
            if queued_on == stream:
                ctypes.memmove(host, data, len(data))
        self._copies.clear()
        return CAPTURE_UNSUPPORTED if self.capturing else 0


def pretend_tensors_are_on_a_gpu(driver, monkeypatch, torch):
    """From now on a tensor with memory says that it is on cuda:0, and has no NumPy view."""
    data_ptr = torch.Tensor.data_ptr

    def exposed_address(tensor):
        strides = tuple(step * tensor.itemsize for step in tensor.stride())
        driver.expose(tensor, data_ptr(tensor), tuple(tensor.shape), strides, tensor.itemsize)
        return data_ptr(tensor)

    def no_view(tensor):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    for name, value in {
        "is_cpu": property(lambda tensor: False),
        "is_cuda": property(lambda tensor: True),
        "get_device": lambda tensor: 0,
        "data_ptr": exposed_address,
        "numpy": no_view,
    }.items():
        monkeypatch.setattr(torch.Tensor, name, value, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))


def pretend_cupy(driver):
    """As much of CuPy as poolsmith and these tests use, with CuPy's names."""
    current = SimpleNamespace(device=0, streams={})

    @contextmanager
    def device(ordinal):
        before, current.device = current.device, ordinal
        yield
        current.device = before

    @contextmanager
    def stream(non_blocking=False):
        current.streams[current.device] = handle = 0x5000 + current.device
        yield SimpleNamespace(ptr=handle)
        del current.streams[current.device]

    freed = defaultdict(list)

    class Block:
        """As in CuPy's pool, it is the next one given out as soon as no array refers to it."""

        def __init__(self, size):
            self.id, spare = current.device, freed[current.device, -(-size // 512)]
            if not spare:
                room = np.full(-(-size // 512) * 512 + 256, 0xA5, np.uint8)
                spare.append(room[-room.ctypes.data % 256 :])
            self.room = spare.pop()
            self.ptr = self.room.ctypes.data if size else 0
            weakref.finalize(self, spare.append, self.room)

    class Array:
        __module__ = "cupy"

        def __init__(self, shape, dtype, memptr, strides):
            self._show(np.ndarray(shape, dtype, memptr.room, 0, strides), memptr)

        def _show(self, view, block):
            ordinal = block.id
            self._view, self._block, self.device = view, block, SimpleNamespace(id=ordinal)
            self.shape, self.strides, self.dtype = view.shape, view.strides, view.dtype
            self.data = SimpleNamespace(ptr=view.ctypes.data if view.size else 0)
            driver.expose(view, self.data.ptr, view.shape, view.strides, view.itemsize, ordinal)
            return self

        def __getitem__(self, key):
            return object.__new__(Array)._show(self._view[key], self._block)

        def __dlpack__(self, **options):
            raise BufferError("GPU memory cannot be exported to CPU without copy.")

        def __dlpack_device__(self):
            return 2, self.device.id

        def get(self):
            return self._view.copy()

    def asarray(host):
        host = np.array(host, order="C")
        array = Array(host.shape, host.dtype, Block(host.nbytes), host.strides)
        array._view[...] = host
        return array

    cuda = SimpleNamespace(
        Device=device,
        Stream=stream,
        alloc=Block,
        get_current_stream=lambda device_id: SimpleNamespace(ptr=current.streams.get(device_id, 0)),
        runtime=SimpleNamespace(is_hip=False),
    )
    return SimpleNamespace(ndarray=Array, asarray=asarray, cuda=cuda)
