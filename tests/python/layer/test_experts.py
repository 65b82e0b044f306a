import copy
import pickle
import subprocess
import sys

import pytest
import torch

import bitkiln
from layers import activations, assert_matches, fp8, gptq

IDS = torch.tensor([[0, 3], [3, 3], [-1, 1], [3, 0], [-1, -1]])


@pytest.fixture
def stored():
    return [gptq(act_order=True).with_bias() for _ in range(4)]


def stack(stored, device):
    return bitkiln.Experts([one.layer(device) for one in stored])


def expected(stored, x, ids):
    x = x.cpu().double()
    x = x.unsqueeze(1).expand(-1, ids.shape[1], -1) if x.ndim == 2 else x
    every = [x @ one.weight.double().T + one.tensors.get("bias", 0) for one in stored]
    return sum(y * (ids == index).unsqueeze(-1) for index, y in enumerate(every))


@pytest.mark.parametrize("shape", [(5, 256), (5, 2, 256)])
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_routing(stored, device, shape, id_dtype):
    experts, x = stack(stored, device), activations(*shape, device=device)
    ids, weights = IDS.to(device, id_dtype), torch.rand(5, 2)
    assert_matches(experts(x, ids), expected(stored, x, IDS))
    assert not experts(x, ids)[4].any()
    total = (expected(stored, x, IDS) * weights.unsqueeze(-1)).sum(1)
    assert_matches(experts(x, ids, weights.to(device)), total)
    assert experts(x[:0], ids[:0]).shape == (0, 2, 64)


@pytest.mark.parametrize("tokens", [1, 16, 40, 70, 100, 250, 700, 11000])
def test_any_number_of_tokens(gpu, tokens):
    stored = [gptq(256, 416).with_bias() for _ in range(9)]
    x, ids = activations(tokens, 256, device=gpu), torch.randint(-1, 9, (tokens, 3))
    ids[: tokens // 3, 0] = 5
    assert_matches(stack(stored, gpu)(x, ids.to(gpu)), expected(stored, x, ids))


def test_few_routes_need_no_sorting(gpu):
    stored = [gptq(256, 416).with_bias() for _ in range(4)] * 16
    experts = bitkiln.Experts([one.layer(gpu) for one in stored[:4]] * 16)
    for tokens, top_k in [(1, 1), (1, 3), (2, 4), (1, 11), (2, 8)]:
        ids = torch.randint(64, (tokens, top_k))
        ids[0, 1:2] = -1
        for shape in [(tokens, 256), (tokens, top_k, 256)]:
            x = activations(*shape, device=gpu)
            assert_matches(experts(x, ids.to(gpu)), expected(stored, x, ids))
    y = experts(x, torch.tensor([[0, 64, -2, 2**40, 1, 1, 1, 1]] * 2, device=gpu))
    assert y.isnan().all(-1)[0, :5].tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("k", [192, 200])
def test_a_row_of_x_for_each_route(gpu, k):
    stored = [gptq(k, 104, group_size=8) for _ in range(3)]
    x, ids = activations(300, 2, k + 8, device=gpu)[..., :k], torch.randint(-1, 3, (300, 2))
    assert_matches(stack(stored, gpu)(x, ids.to(gpu)), expected(stored, x, ids))


def unchanged_by_rounding(kind, tokens, k):
    if kind == "int8":
        x, largest = torch.randint(-127, 128, (tokens, k)).half(), 127
    else:
        x, largest = (torch.randn(tokens, k) * 60).to(torch.float8_e4m3fn).half(), 448
    x[:, 0] = largest
    return x


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("portable", ["0", "1"])
def test_rounded_activations(gpu, kind, batch_invariant, portable, monkeypatch):
    if kind == "fp8" and torch.cuda.get_device_capability() not in [(8, 9), (9, 0)]:
        pytest.skip("this GPU does not round to FP8")
    monkeypatch.setenv("BITKILN_CUDA_PORTABLE", portable)
    stored = [(gptq if kind == "int8" else fp8)(384, 384) for _ in range(3)]
    settings = {"activations": kind, "batch_invariant": batch_invariant}
    experts = bitkiln.Experts(one.layer(gpu, **settings) for one in stored)
    for tokens in (1, 3, 17, 70, 200, 20000):
        x, ids = unchanged_by_rounding(kind, tokens, 384), torch.randint(-1, 3, (tokens, 2))
        ids[0, 0] = 1
        assert_matches(experts(x.to(gpu), ids.to(gpu)), expected(stored, x, ids))


def test_a_graph_follows_new_ids(stored, gpu):
    experts, x, ids = stack(stored, gpu), activations(5, 256, device=gpu), IDS.to(gpu)
    experts(x, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(x, ids)
    ids.copy_(IDS.flip(0))
    graph.replay()
    assert_matches(y, expected(stored, x, IDS.flip(0)))


def test_an_unknown_id_gives_nan_on_a_gpu(stored, gpu):
    ids = torch.tensor([[0, 4], [-2, 2**40]], device=gpu)
    y = stack(stored, gpu)(activations(2, 256, device=gpu), ids)
    assert y.isnan().all(-1).tolist() == [[False, True], [True, True]]


def test_strided_inputs(stored, device):
    x = activations(5, 300, device=device)[:, 3:259]
    ids = IDS.to(device).T.contiguous().T
    assert_matches(stack(stored, device)(x, ids), expected(stored, x, IDS))


@pytest.mark.parametrize("shape", [(5, 256), (5, 2, 256)])
def test_gradients(stored, device, shape):
    x, weights = activations(*shape).requires_grad_(), torch.rand(5, 2, requires_grad=True)
    dy, experts = activations(5, 64), stack(stored, device)
    y = experts(x.to(device), IDS.to(device), weights.to(device))
    actual = torch.autograd.grad(y, (x, weights), dy.to(device))
    y = (expected(stored, x, IDS) * weights.unsqueeze(-1)).sum(1)
    for ours, theirs in zip(actual, torch.autograd.grad(y, (x, weights), dy.double()), strict=True):
        assert_matches(ours, theirs)


def test_compiles_whole(stored, device):
    compiled = torch.compile(stack(stored, device), fullgraph=True, backend="aot_eager")
    x = activations(5, 256, device=device)
    assert_matches(compiled(x, IDS.to(device)), expected(stored, x, IDS))


def test_moving_saving_and_copying(stored, device):
    experts, x = stack(stored, "cpu").to(device), activations(5, 256, device=device)
    other = stack(stored[::-1], device)
    other.load_state_dict(experts.state_dict())
    for twin in (experts, other, copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))):
        assert_matches(twin(x, IDS.to(device)), expected(stored, x, IDS))


@pytest.mark.parametrize("shards", [4, 8])
@pytest.mark.parametrize("act_order", [False, True])
def test_narrow_shards(device, shards, act_order):
    sizes = [(2048, 768), (768, 2048)]
    ups, downs = ([gptq(k, n, act_order=act_order) for _ in range(4)] for k, n in sizes)
    x, ids = activations(5, 2048, device=device), IDS.to(device)

    def share(stored, dim, start):
        return bitkiln.Experts(s.layer(device).shard(dim, start, start + width) for s in stored)

    width = 768 // shards
    starts = range(0, 768, width)
    total = sum(share(downs, 1, s)(share(ups, 0, s)(x, ids), ids).double() for s in starts)
    assert_matches(total.half(), expected(downs, expected(ups, x, IDS), IDS))


def test_bad_input(stored):
    experts, x = stack(stored, "cpu"), activations(5, 256)
    for arguments, message in [
        ((x, IDS + 1), "id is 4"),
        ((x, IDS - 1), "id is -2"),
        ((x, IDS.float()), "float32"),
        ((x, IDS[:4]), r"\[4, 2\]"),
        ((x[:, :255], IDS), r"\[5, 255\]"),
        ((x, IDS, torch.ones(5)), r"\[5\]"),
    ]:
        with pytest.raises(bitkiln.Error, match=message):
            experts(*arguments)
    with pytest.raises(bitkiln.Error, match=r"expert 1 is \[64, 256\].*8-bit"):
        bitkiln.Experts([gptq().layer(), gptq(bits=8).layer()])
    with pytest.raises(bitkiln.Error, match="one or more"):
        bitkiln.Experts([])


_MEASURE_MEMORY = """
import resource, torch, bitkiln
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
words = torch.randint(-2**31, 2**31, (256, 4096), dtype=torch.int32)
tensors = {"qweight": words, "qzeros": words[:16, :512], "scales": torch.ones(16, 4096).half()}
layer = bitkiln.Linear.from_tensors(tensors, {"sym": False})
before = peak()
for _ in range(2):
    size = bitkiln.Experts([layer] * 256).nbytes
print(size, peak() - before)
"""


def test_stacking_takes_no_memory_but_the_stack():
    output = subprocess.run(
        [sys.executable, "-c", _MEASURE_MEMORY], capture_output=True, check=True
    )
    size, growth = map(int, output.stdout.split())
    assert size > 1 << 30
    assert growth < 1.03 * size
