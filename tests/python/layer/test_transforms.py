import pytest
import torch
from safetensors import safe_open

import bitkiln
from bitkiln import ops
from layers import VECTORS, assert_matches, relative_error


def vectors(folder, pattern="*"):
    paths = sorted((VECTORS / folder).glob(f"{pattern}.safetensors"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def read(path):
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata()


def hadamard_of(metadata):
    if metadata["family"] != "fast":
        return ops.hadamard_rotation
    return lambda x: ops.hadamard(x, float(metadata["scale"]), int(metadata["multiple"]))


def random_rotation(k=256, group=128, rounds=3):
    pairs = torch.rand(rounds, k // group, group).argsort().flatten(1).short()
    return pairs, torch.randn(rounds, k // 2), torch.randn(k)


@vectors("hadamard", "*_n*")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_hadamard_vector(path, dtype):
    tensors, metadata = read(path)
    x = tensors["x"].to(dtype)
    y = hadamard_of(metadata)(x)
    assert y.dtype == dtype
    assert_matches(y, tensors["expected.y"])
    assert dtype != torch.float32 or relative_error(y, tensors["expected.y"]) <= 1e-5


@vectors("paroquant-rotation")
def test_rotation_vector_and_its_gradients(path, device):
    tensors, metadata = read(path)
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    names = [name for name in ("x", "theta", "channel_scales") if name in tensors]
    inputs = {name: tensors[name].float().requires_grad_() for name in names}
    y = ops.rotate(pairs=tensors["pairs"], group_size=int(metadata["group_size"]), **inputs)
    assert relative_error(y, tensors["expected.y"]) <= 1e-5
    y.backward(tensors["grad_y"])
    for name, tensor in inputs.items():
        assert relative_error(tensor.grad, tensors[f"expected.grad_{name}"]) <= 1e-5


@pytest.mark.parametrize(
    ("transform", "n"),
    [
        (lambda x: ops.hadamard(x, 0.5), 37),
        (lambda x: ops.hadamard(x, 0.5, 12), 100),
        (ops.hadamard_rotation, 160),
    ],
)
def test_hadamard_gradient_is_the_transpose(transform, n):
    matrix = transform(torch.eye(n))
    x, weights = torch.randn(2, 3, n, requires_grad=True), torch.randn(2, 3, n, requires_grad=True)
    (gradient,) = torch.autograd.grad(transform(x), x, weights, create_graph=True)
    assert relative_error(gradient, weights @ matrix.T) <= 1e-5
    (second,) = torch.autograd.grad(gradient, weights, x.detach())
    assert relative_error(second, x @ matrix) <= 1e-5


def test_strided_and_empty_inputs(device):
    pairs, theta, scales = (table.to(device) for table in random_rotation())
    x = torch.randn(256, 5, device=device).T
    for transform in (ops.hadamard, lambda x: ops.rotate(x, pairs, theta, scales[None])):
        assert torch.equal(transform(x), transform(x.contiguous()))
        assert transform(x[:0]).shape == (0, 256)
    theta.requires_grad_()
    ops.rotate(x[:0], pairs, theta).sum().backward()
    assert torch.equal(theta.grad, torch.zeros_like(theta))


def test_transforms_compile_whole():
    pairs, theta, scales = random_rotation()
    theta.requires_grad_()

    def chain(x):
        return ops.hadamard_rotation(ops.rotate(ops.hadamard(x, 0.1), pairs, theta, scales))

    x, weights = torch.randn(4, 256), torch.randn(4, 256)
    outputs = [chain(x), torch.compile(chain, fullgraph=True, backend="aot_eager")(x)]
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(y, theta, weights)[0] for y in outputs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, p, t: ops.hadamard(x, multiple=7), "multiple 7"),
        (lambda x, p, t: ops.hadamard(x, multiple=2**32 + 1), "multiple 4294967297"),
        (lambda x, p, t: ops.hadamard(x.double()), "x is float64"),
        (lambda x, p, t: ops.hadamard(x[0, 0]), r"shape \[\]"),
        (lambda x, p, t: ops.hadamard([1.0]), "x is a list"),
        (lambda x, p, t: ops.hadamard_rotation(x[:, :11]), "11"),
        (lambda x, p, t: ops.rotate(x, p, t, group_size=96), "group_size is 96"),
        (lambda x, p, t: ops.rotate(x, p, t, group_size=64), "each of 0 to 63 once"),
        (lambda x, p, t: ops.rotate(x, p.int(), t), "pairs is int32"),
        (lambda x, p, t: ops.rotate(x, p, t[1:]), r"theta has shape \[2, 128\]"),
        (lambda x, p, t: ops.rotate(x, p, t, torch.ones(3)), r"channel_scales has shape \[3\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(bitkiln.Error, match=message):
        call(torch.randn(2, 256), *random_rotation()[:2])
