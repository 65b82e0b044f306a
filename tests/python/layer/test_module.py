"""A layer as an nn.Module: moving, saving, copying, cutting and joining."""

import copy
import io
import itertools
import pickle

import accelerate
import pytest
import torch

import bitkiln
from layers import VECTORS, activations, assert_matches, gptq, layer_vector, layer_vector_names


def assert_is(layer, stored, device):
    x = activations(3, layer.in_features, device=device)
    assert torch.equal(layer.dequantize().cpu(), stored.weight)
    assert_matches(layer(x), stored.expected(x))


def test_moving(device):
    stored = gptq(act_order=True).with_bias()
    model = torch.nn.Sequential(stored.layer())
    assert_is(model.to(device)[0], stored, device)
    assert model[0].weight.device.type == device
    assert_is(model.cpu()[0], stored, "cpu")


@pytest.mark.parametrize("cast", ["half", "bfloat16", "float"])
def test_casting_changes_only_the_bias(device, cast):
    stored = gptq()
    assert_is(getattr(stored.layer(device), cast)(), stored, device)
    layer = getattr(stored.with_bias().layer(device), cast)()
    assert layer.bias.dtype == layer.weight.dtype == getattr(torch.zeros(1), cast)().dtype


def test_accelerate_moves_the_tensor_by_itself(gpu):
    stored = gptq().with_bias()
    model = accelerate.cpu_offload(torch.nn.Sequential(stored.layer()), gpu)
    x = activations(3, 256, device=gpu)
    for _ in range(2):
        assert_matches(model(x), stored.expected(x))


@pytest.mark.parametrize("other", [{}, {"bits": 8, "act_order": True}])
def test_state_dict(device, other):
    stored = gptq(**other).with_bias()
    file = io.BytesIO()
    torch.save(stored.layer().state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert set(state) == {"quantized_weight", "bias"}
    layer = gptq().with_bias().layer(device)
    layer(activations(1, 256, device=device))
    layer.load_state_dict(state)
    assert_is(layer, stored, device)
    assert torch.equal(layer.state_dict()["quantized_weight"], state["quantized_weight"])


def test_a_bad_state_changes_nothing():
    stored = gptq()
    layer = stored.layer()
    saved = layer.state_dict()["quantized_weight"]
    with pytest.raises(bitkiln.FormatError, match=r"quantized_weight.*\(32, 256\)"):
        layer.load_state_dict(gptq(n=32).layer().state_dict())
    for damaged in (saved[:-9], saved[:0], saved.float()):
        with pytest.raises(bitkiln.FormatError, match="quantized_weight"):
            layer.load_state_dict({"quantized_weight": damaged})
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*quantized_weight.*Unexpected.*weight"):
        layer.load_state_dict({"weight": stored.weight})
    assert_is(layer, stored, "cpu")


def test_through_the_meta_device(device):
    stored = gptq().with_bias()
    layer = gptq().with_bias().layer().to("meta")
    assert layer(activations(3, 256, device="meta")).shape == (3, 64)
    layer.to_empty(device=device).load_state_dict(stored.layer().state_dict())
    assert_is(layer, stored, device)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(device, duplicate):
    stored = gptq(act_order=True).with_bias()
    layer = stored.layer(device, batch_invariant=True)
    twin = duplicate(layer)
    assert twin.explain(300) == layer.explain(300)
    layer.load_state_dict(gptq(act_order=True).with_bias().layer().state_dict())
    assert_is(twin, stored, device)


def test_a_pickle_obeys_map_location(device):
    stored, file = gptq().with_bias(), io.BytesIO()
    torch.save(stored.layer(device), file)
    assert_is(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False), stored, "cpu")


def test_a_pickle_of_version_1_still_opens():
    layer, x, y = torch.load(VECTORS.parent / "layer_pickle_v1.pt", weights_only=False)
    assert_matches(layer(x), y)


def test_concat(device):
    parts = [gptq(n=64).with_bias(), gptq(n=8), gptq(n=24).with_bias()]
    layer = bitkiln.Linear.concat([part.layer(device) for part in parts])
    x = activations(5, 256, device=device)
    assert_matches(layer(x), torch.cat([part.expected(x) for part in parts], -1))


@pytest.mark.parametrize("other", [{"k": 128}, {"bits": 8}, {"act_order": True}])
def test_concat_refuses_unlike_layers_by_name(other):
    def named(name, stored):
        return bitkiln.Linear.from_tensors(stored.tensors, stored.config, name)

    with pytest.raises(bitkiln.Error, match=r"q_proj\+k_proj"):
        bitkiln.Linear.concat([named("q_proj", gptq()), named("k_proj", gptq(**other))])


def sum_of_shards(layer, x, cuts):
    return sum(layer.shard(1, a, b)(x[:, a:b]).double() for a, b in itertools.pairwise(cuts))


@pytest.mark.parametrize("shards", [2, 4, 8])
def test_cuts_inside_a_group(device, shards):
    stored = gptq(29568, 64).with_bias()
    x = activations(3, 29568, device=device)
    total = sum_of_shards(stored.layer(device), x, range(0, 29569, 29568 // shards))
    assert_matches(total.half(), stored.expected(x))


def test_cuts_with_act_order(device):
    stored = gptq(512, 64, act_order=True)
    x = activations(3, 512, device=device)
    assert_matches(sum_of_shards(stored.layer(device), x, [0, 256, 512]).half(), stored.expected(x))


@pytest.mark.parametrize("group_size", [32, 128])
def test_eighths_of_act_order_hold_little_but_their_codes_and_the_tables(device, group_size):
    stored = gptq(8192, 512, group_size=group_size, act_order=True)
    layer, x = stored.layer(device), activations(3, 8192, device=device)
    assert_matches(sum_of_shards(layer, x, range(0, 8193, 1024)).half(), stored.expected(x))
    sizes = {name: tensor.nbytes for name, tensor in stored.tensors.items()}
    least = (sizes["qweight"] + sizes["g_idx"]) / 8 + sizes["scales"] + sizes["qzeros"]
    assert layer.shard(1, 1024, 2048).nbytes <= (1.05 if device == "cpu" else 1.2) * least


def test_halves_of_act_order_tensors_with_the_whole_tables(device):
    stored = gptq(512, 64, act_order=True)
    x, total = activations(3, 512, device=device), 0
    for half in range(2):
        tensors = {name: stored.tensors[name].chunk(2)[half] for name in ("qweight", "g_idx")}
        layer = bitkiln.Linear.from_tensors(stored.tensors | tensors, stored.config, device=device)
        total += layer(x.chunk(2, 1)[half]).double()
    assert_matches(total.half(), stored.expected(x))


@pytest.mark.parametrize("name", layer_vector_names())
@pytest.mark.parametrize("dim", [0, 1])
def test_shards_of_every_format_make_the_whole(name, dim):
    layer = layer_vector(name).stored.layer()
    size = layer.weight.shape[dim]
    has_blocks = name.startswith(("exl3", "paroquant", "compressed-tensors/hadamard"))
    cuts = sorted({0, 128 if has_blocks else int(torch.randint(1, size, ())), size})
    shards = [layer.shard(dim, a, b).dequantize() for a, b in itertools.pairwise(cuts) if b <= size]
    torch.testing.assert_close(torch.cat(shards, dim), layer.dequantize(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["exl3-cpu/b3_mcg", "paroquant/g128_krot8"])
def test_a_forbidden_cut_names_those_that_work(name):
    with pytest.raises(bitkiln.Error, match="multiple of 128, such as 0 or 128"):
        layer_vector(name).stored.layer().shard(1, 0, 100)


@pytest.mark.parametrize("cut", [(2, 0, 8), (0, -1, 8), (0, 8, 8), (1, 0, 257)])
def test_impossible_cuts(cut):
    with pytest.raises(bitkiln.Error, match="layer"):
        gptq().layer().shard(*cut)


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
@pytest.mark.parametrize("on_every_module", [False, True])
def test_hooks_run(kind, on_every_module):
    layer, seen = gptq().layer(), []
    if on_every_module:
        register = getattr(torch.nn.modules.module, f"register_module_{kind}")
    else:
        register = getattr(layer, f"register_{kind}")
    with register(lambda module, *_: seen.append(module)):
        layer(torch.randn(2, layer.in_features, requires_grad=True)).sum().backward()
    assert seen == [layer]
