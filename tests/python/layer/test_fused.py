"""The fused operations that vLLM gets, against their parts in double precision."""

import pytest
import torch
from torch.nn import functional

import bitkiln
from bitkiln._binding.weight import Weight
from bitkiln._layout import Options
from bitkiln._nn import fused
from layers import Stored, activations, assert_matches, gptq, mxfp4_blocks

SILU = fused.Gating.named("silu")
OSS = fused.Gating.named("clamped_swiglu", alternates=True, alpha=1.702, limit=2.0)
GATINGS = [SILU, fused.Gating.named("gelu_tanh"), OSS]


def layer_of(stored, gpu, gating=None, **options):
    options = Options(**options, gate_and_up=bool(gating) and not gating.alternates)
    weight = Weight.from_tensors(stored.tensors, stored.config, "layer")
    return bitkiln.Linear._of(weight, torch.device(gpu), options, "layer")


def mxfp4(k, n, act_order):
    (blocks,), (exponents,), (weight,) = mxfp4_blocks(1, k, n)
    tensors = {
        "weight": blocks.flatten(1).view(torch.int8),
        "scale": exponents.view(torch.float8_e8m0fnu),
    }
    return Stored(tensors, {"quant_method": "fp8"}, weight)


def product(stored, x):
    return x.cpu().double() @ stored.weight.double().T + stored.tensors.get("bias", 0)


def activated(y, gating):
    if gating == OSS:
        gate, up = y[..., ::2].clamp(max=OSS.limit), y[..., 1::2].clamp(-OSS.limit, OSS.limit)
        return gate * torch.sigmoid(OSS.alpha * gate) * (up + 1)
    gate, up = y.chunk(2, -1)
    return (
        functional.silu(gate) if gating == SILU else functional.gelu(gate, approximate="tanh")
    ) * up


class Mixture:
    def __init__(self, gpu, gating, experts, act_order=(False, False), make=gptq):
        self.gating = gating
        self.ups = [make(256, 768, act_order=act_order[0]).with_bias() for _ in range(3)]
        self.downs = [make(384, 256, act_order=act_order[1]).with_bias() for _ in range(3)]
        self.stacks = [
            bitkiln.Experts(([layer_of(one, gpu, own) for one in stored] * experts)[:experts])
            for stored, own in ((self.ups, gating), (self.downs, None))
        ]

    def __call__(self, x, ids, weights):
        return fused.mixture(x, ids, weights, *self.stacks, self.gating)

    def expected(self, x, ids, weights):
        ids, total = ids.cpu(), 0
        for index, (up, down) in enumerate(zip(self.ups, self.downs, strict=True)):
            share = (weights.cpu() * ((ids >= 0) & (ids % 3 == index))).sum(1, keepdim=True)
            total = total + share * product(
                down, activated(product(up, x), self.gating).to(x.dtype)
            )
        return total


def routes(tokens, top_k, experts, gpu):
    return torch.randint(-1, experts, (tokens, top_k), device=gpu), torch.rand(
        tokens, top_k, device=gpu
    )


@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize(("n", "act_order"), [(832, False), (832, True), (16 * 531, False)])
def test_a_gated_layer(gpu, gating, n, act_order):
    stored = gptq(256, n, act_order=act_order).with_bias()
    layer = layer_of(stored, gpu, gating)
    for shape in [(1,), (2, 7), (200,), (3001,), (0,)]:
        x = activations(*shape, 256, device=gpu)
        y = fused.gated_linear(x, layer, layer.bias, gating)
        assert y.shape == (*shape, n // 2)
        if y.numel():
            assert_matches(y, activated(product(stored, x), gating))
            assert_matches(layer(x), product(stored, x))


@pytest.mark.parametrize("tokens", [1, 2, 5, 40, 300, 700, 1000, 1400, 2300, 11000])
@pytest.mark.parametrize("gating", [SILU, OSS])
def test_a_mixture(gpu, gating, tokens):
    mixture, x = Mixture(gpu, gating, 24), activations(tokens, 256, device=gpu)
    ids, weights = routes(tokens, 3, 24, gpu)
    assert_matches(mixture(x, ids, weights), mixture.expected(x, ids, weights))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_experts_with_rows_on_both_sides_of_each_height_of_tile(gpu, dtype):
    edges = [0, 64, 112, 144, 208, 256, 288, 400, 1000]
    rows = torch.tensor([edge + more for edge in edges for more in (0, 1)])
    ids = torch.arange(len(rows)).repeat_interleave(rows)[torch.randperm(rows.sum()), None].to(gpu)
    mixture, weights = Mixture(gpu, SILU, len(rows)), torch.ones(ids.shape, device=gpu)
    x = activations(len(ids), 256, device=gpu, dtype=dtype)
    assert_matches(mixture(x, ids, weights), mixture.expected(x, ids, weights))


@pytest.mark.parametrize("tokens", [1, 3, 58, 128])
def test_a_mixture_as_gpt_oss_has_it(gpu, tokens):
    mixture = Mixture(gpu, OSS, 4, make=mxfp4)
    x = activations(tokens, 256, device=gpu, dtype=torch.bfloat16)
    ids, weights = routes(tokens, 2, 4, gpu)
    assert_matches(mixture(x, ids.int(), weights), mixture.expected(x, ids, weights))


@pytest.mark.parametrize("act_order", [(True, False), (False, True)])
def test_only_one_product_needs_sorted_routes(gpu, act_order):
    mixture = Mixture(gpu, SILU, 64, act_order)
    for tokens, top_k in [(1, 10), (50, 4)]:
        x, (ids, weights) = activations(tokens, 256, device=gpu), routes(tokens, top_k, 64, gpu)
        assert_matches(mixture(x, ids.int(), weights), mixture.expected(x, ids, weights))


@pytest.mark.parametrize("tokens", [2, 60])
def test_a_graph_follows_routes_that_its_previous_kernel_makes(gpu, tokens):
    mixture, x = Mixture(gpu, SILU, 24), activations(tokens, 256, device=gpu)
    ids, weights = routes(tokens, 2, 24, gpu)
    mixture(x, ids, weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [mixture(x, ids.add_(1).remainder_(24), weights) for _ in range(6)]
    for _ in range(3):
        before = ids.clone()
        graph.replay()
        for step, y in enumerate(results, 1):
            assert_matches(y, mixture.expected(x, (before + step) % 24, weights))


@pytest.mark.parametrize("tokens", [2, 60])
def test_an_unknown_expert_gives_nan_to_its_token_alone(gpu, tokens):
    ids, weights = routes(tokens, 2, 24, gpu)
    ids[1, 1] = 24
    y = Mixture(gpu, SILU, 24)(activations(tokens, 256, device=gpu), ids, weights)
    assert y.isnan().any(1).nonzero().tolist() == [[1]] and y[1].isnan().all()


def test_what_cannot_be_fused_says_so(gpu):
    stored, x = gptq(256, 64), activations(1, 256, device=gpu)
    assert fused.prepare_gating(layer_of(stored, gpu, SILU), SILU, x.dtype)
    for layer in (layer_of(stored, gpu), layer_of(stored, gpu, SILU, batch_invariant=True)):
        assert not fused.prepare_gating(layer, SILU, x.dtype)
        with pytest.raises(RuntimeError, match="cannot apply a gated activation"):
            fused.gated_linear(x, layer, None, SILU)
    ids, weights = routes(1, 2, 4, gpu)
    with pytest.raises(RuntimeError, match=r"weights are float32 \[1, 1\]"):
        Mixture(gpu, SILU, 4)(x, ids, weights[:, :1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 4096), (3, 5, 72)])
def test_a_norm_with_its_residual(gpu, dtype, shape):
    x, residual = torch.randn(2, *shape, dtype=dtype, device=gpu)
    weight = torch.randn(shape[-1] + 1, dtype=dtype, device=gpu)[1:]
    y, total = fused.add_rms_norm(x, residual, weight, 1e-5)
    assert torch.equal(total, x + residual)
    assert_matches(y, functional.rms_norm(total.double(), shape[-1:], weight.double(), 1e-5).cpu())
    with pytest.raises(RuntimeError, match="does not suit"):
        fused.add_rms_norm(x, residual, weight[1:], 1e-5)


def test_they_compile_whole(gpu):
    stored, mixture = gptq(256, 512), Mixture(gpu, SILU, 4)
    layer, weight = layer_of(stored, gpu, SILU), activations(256, device=gpu)

    def block(x, ids, weights):
        y, total = fused.add_rms_norm(fused.gated_linear(x, layer, None, SILU), x, weight, 1e-5)
        return mixture(y, ids, weights) + total

    arguments = activations(9, 256, device=gpu), *routes(9, 2, 4, gpu)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.inference_mode():
        assert torch.equal(compiled(*arguments), block(*arguments))
