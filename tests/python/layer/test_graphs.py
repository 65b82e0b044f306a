import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import bitkiln
from layers import activations, assert_matches, gptq, relative_error


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_graph_replay(gpu):
    layer = gptq(1024, 512).with_bias().layer(gpu)
    layer.prepare(torch.float16)
    x, graph = activations(4, 1024, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        y = layer(x)
    for _ in range(3):
        x.copy_(activations(4, 1024))
        graph.replay()
        assert torch.equal(y, layer(x))


def test_a_call_never_waits_for_the_gpu(gpu):
    layer, x = gptq().layer(gpu), activations(4, 256, device=gpu).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad is not None


def test_whole_graph_compilation_with_any_rows(device):
    first, second = gptq(256, 128).with_bias(), gptq(128, 64)
    model = torch.nn.Sequential(first.layer(device), torch.nn.ReLU(), second.layer(device))
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows in (2, 7, 300):
        x = activations(rows, 256, device=device)
        assert_matches(compiled(x), second.expected(first.expected(x).relu()))
        model(x)  # an eager call in between changes nothing that the graph depends on
    assert counter.frame_count == 1


@pytest.mark.parametrize("wrap", ["eager", "compiled"])
def test_gradients_reach_an_adapter(device, wrap):
    stored = gptq(256, 128, act_order=True).with_bias()
    layer = stored.layer(device)
    layer(activations(1, 256, device=device))
    if wrap == "compiled":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    adapter = torch.nn.Linear(16, 256, device=device, dtype=torch.float16)
    x, dy = adapter(activations(2, 5, 16, device=device)), activations(2, 5, 128, device=device)
    x.retain_grad()
    layer(x).backward(dy)
    for entry in range(2):
        assert_matches(x.grad[entry], dy[entry].double().cpu() @ stored.weight.double())
    assert adapter.weight.grad.abs().sum() > 0


def test_export(device):
    stored, x = gptq().with_bias(), activations(3, 256, device=device)
    layer = stored.layer(device)
    layer(x)
    assert_matches(torch.export.export(layer, (x,)).module()(x), stored.expected(x))


def test_gradient_of_a_wide_layer(device):
    stored = gptq(4224, 64)
    x, dy = activations(3, 4224, device=device).requires_grad_(), activations(3, 64, device=device)
    stored.layer(device)(x).backward(dy)
    assert_matches(x.grad, dy.double().cpu() @ stored.weight.double())


def test_gradient_of_the_bias(device):
    layer, dy = gptq().with_bias().layer(device), activations(2, 5, 64, device=device)
    layer.bias.requires_grad_()
    layer(activations(2, 5, 256, device=device)).backward(dy)
    assert_matches(layer.bias.grad, dy.double().sum((0, 1)))


def test_second_gradient():
    stored = gptq()

    def penalty_gradient(function):
        x = torch.ones(3, 256, requires_grad=True)
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    expected = penalty_gradient(lambda x: x @ stored.weight.T)
    assert relative_error(penalty_gradient(stored.layer()), expected) < 2e-3


def test_a_layer_made_in_inference_mode_still_trains():
    with torch.inference_mode():
        layer = bitkiln.Linear.from_float(torch.randn(8, 32), torch.randn(8))
        layer(torch.ones(32))
    x = torch.ones(32, requires_grad=True)
    layer(x).sum().backward()
    assert_matches(x.grad, layer.dequantize().sum(0))
