"""The C API's own layers and experts, which Python does not use, on memory that torch lends."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_int32, c_int64, c_void_p

import torch

from bitkiln._binding.native import Handle, function
from bitkiln._binding.views import DEVICE_TYPES, View, dtype_code
from layers import activations, assert_matches, gptq


class Device(ctypes.Structure):
    _fields_ = (("type", c_int32), ("index", c_int32))


class Call(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("threads", c_void_p),
    )


def view(tensor):
    where = DEVICE_TYPES[tensor.device.type], 0
    shape = (c_int64 * tensor.ndim)(*tensor.shape)
    return View(tensor.data_ptr(), *where, tensor.ndim, dtype_code(tensor.dtype), shape, None)


def weight_of(stored):
    return next(stored.layer()._weights()).with_bias(stored.tensors.get("bias"))


def create(kind, device, weights, *count):
    types = [c_void_p, *[c_int64] * len(count), Device, c_void_p, c_void_p]
    make = function(f"bitkiln_{kind}_create", *types, result=c_void_p)
    pointer = make(weights, *count, Device(DEVICE_TYPES[device], 0), None, None)
    return Handle(pointer, f"bitkiln_{kind}_free")


def forward(kind, handle, *tensors):
    """On a stream and a workspace of its own. Returns the last tensor, which is y."""
    types = [c_void_p, *[POINTER(View)] * len(tensors), POINTER(Call)]
    y, views = tensors[-1], [view(tensor) for tensor in tensors]
    stream = torch.cuda.Stream() if y.is_cuda else None
    call = Call(stream.cuda_stream if stream else None)
    size = function(f"bitkiln_{kind}_workspace_bytes", *types, result=c_int64)(handle, *views, call)
    workspace = torch.empty(size + 1, dtype=torch.uint8, device=y.device)
    call.workspace, call.workspace_bytes = workspace.data_ptr() + 1, size
    if stream:
        stream.wait_stream(torch.cuda.current_stream())
    function(f"bitkiln_{kind}_forward", *types)(handle, *views, call)
    if stream:
        stream.synchronize()
    return y


def test_threads_share_a_layer(device):
    stored = gptq(512, 64, act_order=True).with_bias()
    layer = create("linear", device, weight_of(stored))
    inputs = [activations(1 + index % 8, 512, device=device) for index in range(64)]
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda x: forward("linear", layer, x, x.new_empty(len(x), 64)), inputs)
        for x, y in zip(inputs, outputs, strict=True):
            assert_matches(y, stored.expected(x))


def test_experts(device):
    stored = [gptq().with_bias(), gptq(), gptq().with_bias()]
    weights = [weight_of(each) for each in stored]
    pointers = (c_void_p * 3)(*(weight._as_parameter_ for weight in weights))
    experts = create("experts", device, pointers, 3)
    x, ids = activations(9, 256, device=device), torch.randint(-1, 3, (9, 2), device=device)
    every = torch.stack([*(each.expected(x) for each in stored), x.new_zeros(9, 64)], 1)
    expected = every.take_along_dim((ids % 4).unsqueeze(-1), 1)
    assert_matches(forward("experts", experts, x, ids, x.new_empty(9, 2, 64)), expected)
