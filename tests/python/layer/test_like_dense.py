"""Whatever is done to an nn.Linear gives the same result with a packed layer, or an error."""

import copy
import io
import pickle

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune

import bitkiln
from bitkiln import ops
from layers import assert_matches, gptq

# torch scripts its own rules for forward mode.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")


def with_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def loss_of(function):
    return lambda x: function(x).square().sum()


def backward_through_vmap(function, x):
    batch = torch.stack([x, x.cos()]).requires_grad_()
    return torch.autograd.grad(func.vmap(function)(batch).square().sum(), batch)[0]


def forward_over_backward(function, x):
    def slope(x):
        return torch.autograd.grad(loss_of(function)(x), x, create_graph=True)[0]

    return with_tangent(slope, x.clone().requires_grad_())


def second_gradient(function, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(loss_of(function)(x), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "jvp-without-grad": torch.no_grad()(lambda f, x: func.jvp(f, (x,), (x.cos(),))[1]),
    "dual": with_tangent,
    "grad": lambda f, x: func.grad(loss_of(f))(x),
    "vmap": lambda f, x: func.vmap(f, in_dims=2)(torch.stack([x, x.cos()], 2)),
    "per-sample": lambda f, x: func.vmap(func.grad(loss_of(f)))(torch.stack([x, x.cos()])),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "hessian": lambda f, x: func.hessian(loss_of(f))(x),
    "backward-through-vmap": backward_through_vmap,
    "forward-over-backward": forward_over_backward,
    "second-gradient": second_gradient,
}


def layer_and_twin(device):
    stored = gptq(32, 16, group_size=32).with_bias()
    weight, bias = stored.weight.double(), stored.tensors["bias"].double()
    return stored.layer(device), lambda x: x @ weight.T + bias


def experts_and_twin(device):
    layers, twins = zip(*(layer_and_twin(device) for _ in range(3)), strict=True)
    experts, ids = bitkiln.Experts(layers), torch.tensor([[2, -1], [0, 2]], device=device)

    def twin(x):
        return torch.stack([twins[2](x[0]), 0 * twins[0](x[0]), twins[0](x[1]), twins[2](x[1])])

    return lambda x: experts(x, ids).flatten(0, 1), twin


def hadamard_and_twin(_device):
    matrix = ops.hadamard(torch.eye(32), 0.25, 12).double()
    return lambda x: ops.hadamard(x, 0.25, 12), lambda x: x @ matrix


def rows(device):
    return torch.randn(2, 32).to(device, torch.float32 if device == "cpu" else torch.float16)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("pair", [layer_and_twin, experts_and_twin, hadamard_and_twin])
def test_function_transforms(device, pair, name):
    (ours, twin), x = pair(device), rows(device)
    ours(x)  # later calls take a shorter way
    assert_matches(TRANSFORMS[name](ours, x), TRANSFORMS[name](twin, x.double().cpu()))


def test_a_compiled_layer_passes_tangents():
    (layer, twin), x = layer_and_twin("cpu"), rows("cpu")
    compiled = torch.compile(lambda x: TRANSFORMS["jvp"](layer, x), backend="aot_eager")
    assert_matches(compiled(x), TRANSFORMS["jvp"](twin, x.double()))


def test_a_rotation_refuses_tangents():
    pairs, theta = torch.arange(32, dtype=torch.int16)[None], torch.ones(1, 16)
    with pytest.raises(bitkiln.Error, match="rotate: forward-mode"):
        with_tangent(lambda x: ops.rotate(x, pairs, theta, group_size=32), rows("cpu"))


def test_the_bias_has_a_tangent():
    layer, x, tangent = layer_and_twin("cpu")[0], rows("cpu"), torch.randn(16)
    _, y = func.jvp(
        lambda bias: func.functional_call(layer, {"bias": bias}, x), (torch.ones(16),), (tangent,)
    )
    assert torch.equal(y, tangent.expand(2, -1))


def test_an_ensemble():
    layers, twins = zip(*(layer_and_twin("cpu") for _ in range(3)), strict=True)
    x = rows("cpu")
    states = func.stack_module_state(list(layers))
    y = func.vmap(lambda state: func.functional_call(layers[0], state, x))(states)
    assert_matches(y, torch.stack([twin(x.double()) for twin in twins]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["export", "jit"])
def test_a_traced_layer_passes_derivatives(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    (layer, twin), x = layer_and_twin("cpu"), rows("cpu")
    layer(x)
    traced = (
        torch.jit.trace(layer, x) if tracer == "jit" else torch.export.export(layer, (x,)).module()
    )
    for transform in (second_gradient, with_tangent):
        assert_matches(transform(traced, x), transform(twin, x.double()))


CHANGES = {
    "data": lambda layer, w: setattr(layer.weight, "data", w),
    "in-place": lambda layer, w: layer.weight.data.copy_(w),
    "index": lambda layer, w: layer.weight.data.__setitem__(0, w[0]),
    "parameter": lambda layer, w: setattr(layer, "weight", nn.Parameter(w)),
    "tensor": lambda layer, w: setattr(layer, "weight", w),
    "grad": lambda layer, w: setattr(layer.weight, "grad", w),
    "requires-grad": lambda layer, _: setattr(layer.weight, "requires_grad", True),
    "requires-grad_": lambda layer, _: layer.weight.requires_grad_(),
    "pickle": lambda layer, _: pickle.dumps(layer.weight),
    "reset": lambda layer, _: layer.reset_parameters(),
    "functional": lambda layer, w: func.functional_call(layer, {"weight": w}, w),
    "functional-state": lambda layer, w: func.functional_call(layer, layer.state_dict(), w),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_weight_is_refused(name):
    (layer, twin), x = layer_and_twin("cpu"), rows("cpu")
    with pytest.raises(bitkiln.Error, match="packed and frozen"):
        CHANGES[name](layer, torch.zeros(16, 32))
    layer.weight.requires_grad = False
    assert_matches(layer(x), twin(x.double()))


def test_the_weight_cannot_stand_in_for_another(device):
    weight, dense = layer_and_twin(device)[0].weight, nn.Linear(32, 16, device=device)
    assert (weight.data.device, weight.is_cuda, weight.is_meta) == (
        dense.weight.device,
        device == "cuda",
        False,
    )
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        dense.weight.data = weight.data
    with pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(dense.weight, weight)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.ReLU()),
        lambda layer: setattr(layer.bias, "data", torch.ones(16)),
    ],
)
def test_a_change_of_the_bias_is_followed(change):
    layer, x = layer_and_twin("cpu")[0], rows("cpu")
    layer(x)
    change(layer)
    assert_matches(layer(x), x @ layer.dequantize().T + layer.bias)


def times_gain(layer, _inputs, y):
    return y * layer.gain * layer.factor


def saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_keeps_hooks_and_attributes(duplicate):
    (layer, twin), x = layer_and_twin("cpu"), rows("cpu")
    layer.register_buffer("gain", torch.tensor(2.0))
    layer.factor = 3
    layer.register_forward_hook(times_gain)
    assert_matches(duplicate(layer)(x), 6 * twin(x.double()))


def answer_twice(model, experts, x, connection):
    for _ in range(2):
        connection.recv()
        connection.send((model(x).tolist(), experts(x, torch.tensor([[1], [0]])).tolist()))


def test_layers_pass_to_a_spawned_process_and_share_memory_with_it():
    layers = [gptq(32, 32, group_size=32).with_bias().layer() for _ in range(5)]
    model, experts, x = nn.Sequential(*layers[:4]), bitkiln.Experts(layers), rows("cpu")
    context = torch.multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    arguments = model.share_memory(), experts, x, there
    process = context.Process(target=answer_twice, args=arguments, daemon=True)
    process.start()
    there.close()
    for _ in range(2):
        here.send(None)
        assert here.recv() == (model(x).tolist(), experts(x, torch.tensor([[1], [0]])).tolist())
        model[0].load_state_dict(layers[4].state_dict())
    process.join()
