"""The transforms on a GPU, against the CPU's results in fp32."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from test_transforms import hadamard_of, random_rotation, read

import bitkiln
from bitkiln import ops
from layers import VECTORS, relative_error

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_none_fails(check, cases):
    """Most cases have a kernel of their own, so they are compiled side by side."""
    with ThreadPoolExecutor() as pool:
        outcomes = [(case, pool.submit(check, *case)) for case in cases]
    assert [(case, repr(o.exception())) for case, o in outcomes if o.exception()] == []


def assert_as_on_the_cpu(transform, *inputs):
    """The result, and the gradient of each input that has one."""

    def results(tensors, gradient):
        leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        y = transform(*tensors)
        return y, *torch.autograd.grad(y, leaves, gradient)

    gradient = torch.randn_like(inputs[0])
    actual = results([tensor.cuda() for tensor in inputs], gradient.cuda())
    widened = [t.to(torch.float32, copy=True) if t.is_floating_point() else t for t in inputs]
    for ours, expected in zip(actual, results(widened, gradient.float()), strict=True):
        assert ours.dtype == gradient.dtype
        assert relative_error(ours, expected) <= TOLERANCE[ours.dtype]


def test_hadamard_vectors(gpu):
    def check(path):
        tensors, metadata = read(path)
        y = hadamard_of(metadata)(tensors["x"].to(gpu, torch.float32))
        assert relative_error(y, tensors["expected.y"]) <= 1e-5

    assert_none_fails(check, [(path,) for path in (VECTORS / "hadamard").glob("*_n*")])


def test_hadamard_and_its_gradient(gpu):
    def check(rows, length, multiple, dtype):
        fast = functools.partial(ops.hadamard, scale=length**-0.5, multiple=multiple)
        x = torch.randn(rows, length).to(dtype)
        assert_as_on_the_cpu(fast if multiple else ops.hadamard_rotation, x)

    cases = [
        (70000, 3, 1, torch.float32),
        (1000, 128, 1, torch.float16),
        (7, 777, 1, torch.bfloat16),
        (300, 4096, 1, torch.float16),
        (3, 32768, 1, torch.float16),
        (9, 1001, 12, torch.bfloat16),
        (5, 5120, 40, torch.float32),
        (300, 14336, 28, torch.float16),
        (5, 11008, None, torch.float16),
        (5, 36, None, torch.float32),
    ]
    longest = torch.cuda.get_device_properties(gpu).shared_memory_per_block_optin // 4
    assert_none_fails(check, [case for case in cases if case[1] < longest])


def test_rotate_and_its_gradients(gpu):
    def check(length, group, rounds, scaled, dtype):
        pairs, theta, scales = random_rotation(length, group, rounds)
        tables = [pairs, theta.to(dtype), scales.to(dtype)][: 2 + scaled]
        for rows in (1, 7, 60, 2**22 // length + 1):
            x = torch.randn(rows, length).to(dtype)
            assert_as_on_the_cpu(functools.partial(ops.rotate, group_size=group), x, *tables)

    cases = [
        (4096, 128, 8, True, torch.float16),
        (4096, 128, 8, True, torch.float32),
        (1984, 64, 3, False, torch.bfloat16),
        (1026, 6, 3, True, torch.float32),
        (1024, 128, 20, False, torch.float32),
        (4096, 2048, 2, True, torch.float16),
    ]
    assert_none_fails(check, cases)


def test_rows_keep_their_bits_in_small_batches_and_at_any_address(gpu):
    pairs, theta, scales = (table.to(gpu) for table in random_rotation(4096, 128, 8))
    theta, scales = theta.half(), scales.half()
    x = torch.randn(200, 4096, dtype=torch.float16, device=gpu)
    shifted = torch.cat([x[0, :1], x[:3].flatten()])[1:].view(3, -1)
    for transform in (ops.hadamard, lambda x: ops.rotate(x, pairs, theta, scales)):
        y = transform(x)
        assert all(torch.equal(transform(x[:rows]), y[:rows]) for rows in (0, 1, 7, 60))
        assert torch.equal(transform(shifted), y[:3])


def test_a_chain_in_a_cuda_graph(gpu):
    pairs, theta, scales = (table.to(gpu) for table in random_rotation(4096, 128, 8))
    theta, scales = theta.half(), scales.half()
    x = torch.zeros(16, 4096, dtype=torch.float16, device=gpu)

    def chain(after_each=lambda: None):
        y = x
        for _ in range(3):
            y = ops.hadamard(y, 1 / 64)
            after_each()
            y = ops.rotate(y, pairs, theta, scales)
            after_each()
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain()
    x.normal_()
    graph.replay()
    assert torch.equal(y, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("scale", [2.0**-14, 2.0**12])
def test_many_rows_meet_scales_of_any_size(gpu, scale):
    pairs, theta, scales = random_rotation(4096, 128, 8)
    x, theta, scales = (
        (torch.randn(2001, 4096) / scale**0.5).half(),
        theta.half(),
        (scales * scale).half(),
    )
    y = ops.rotate(*(tensor.to(gpu) for tensor in (x, pairs, theta, scales)))
    assert relative_error(y, ops.rotate(x.float(), pairs, theta, scales)) <= TOLERANCE[y.dtype]


@pytest.mark.parametrize(("entry", "rows"), [(-1, 3), (128, 2000), (None, 300)])
def test_wrong_pairs_give_nan(gpu, entry, rows):
    pairs, theta, scales = random_rotation(4096, 128, 8)
    pairs[5, 1] = pairs[5, 0] if entry is None else entry
    x = torch.randn(rows, 4096, dtype=torch.float16, device=gpu, requires_grad=True)
    y = ops.rotate(x, pairs.to(gpu), theta.to(x), scales.to(x))
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert y[:, :128].isnan().all()
    assert gradient[:, :128].isnan().all()


def test_refusals(gpu):
    with pytest.raises(bitkiln.Error, match=r"pairs is on .*, but x is on"):
        ops.rotate(torch.ones(256, device=gpu), *random_rotation())
    with pytest.raises(bitkiln.Error, match=r"131072 entries needs .* shared memory"):
        ops.hadamard(torch.ones(2**17, device=gpu))
