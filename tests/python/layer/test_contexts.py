"""Layers under a CUDA context of the caller's."""

import pytest
import torch

import bitkiln
from layers import relative_error


@pytest.mark.parametrize("rows", [1, 16, 512])
def test_a_layer_runs_in_a_green_context(gpu, rows):
    layer = bitkiln.Linear.from_float(torch.randn(1024, 4096), bits=3).to(gpu)
    x = torch.randn(rows, 4096, dtype=torch.float16, device=gpu)
    torch.cuda.synchronize()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        inside = layer(x)
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert relative_error(inside, x.double() @ layer.dequantize().double().T) <= 2e-3
    assert torch.equal(layer(x), inside)
