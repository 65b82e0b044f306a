"""The stand-ins for Marlin, Machete and Swordfish, whose scales arrive with each call."""

import pytest
import torch

from layers import assert_matches
from stand_ins import Integers, Marlin, operators

BF16 = torch.bfloat16


def each(*settings):
    return pytest.mark.parametrize("settings", settings, ids=str)


@each(
    {},
    {"k": 4224, "n": 1088},
    {"k": 192, "group_size": -1, "n": 64},
    {"k": 320, "group_size": 32, "act_order": True, "dtype": BF16},
    {"bits": 8, "group_size": 64},
    {"symmetric": False},
    {"symmetric": False, "bits": 8, "group_size": -1, "dtype": BF16},
)
def test_marlin(device, settings):
    weight = Integers(device, **settings)
    bias = torch.randn(weight.n).to(device, weight.dtype) / 8
    plain, biased = Marlin(weight), Marlin(weight, bias)
    for a in weight.inputs()[: 1 if device == "cpu" and weight.n > 1000 else None]:
        expected = a.double().cpu() @ weight.weight()
        assert_matches(plain(a), expected)
        assert_matches(biased(a), expected + bias.cpu())
    assert plain(a[:0]).shape == (0, weight.n)


def test_marlin_takes_strided_rows_and_fills_c(device):
    weight = Integers(device)
    a = torch.randn(3, weight.k + 9).to(device).half()[:, 1 : weight.k + 1]
    c = a.new_full((3, weight.n), torch.nan)
    assert Marlin(weight)(a, c=c).data_ptr() == c.data_ptr()
    assert_matches(c, a.double().cpu() @ weight.weight())


def test_nothing_is_kept_by_address(device):
    """Each call follows the kernel that changes its scales, which a graph replays too."""
    weight = Integers(device)
    marlin, a = Marlin(weight), weight.inputs()[0]
    expected = a.double().cpu() @ weight.weight()

    def calls():
        results = []
        for _ in range(4):
            marlin.arguments["b_scales"].neg_()
            results += [marlin(a), marlin(a)]
        return results

    results = calls()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results += calls()
        graph.replay()
    for index, y in enumerate(results):
        assert_matches(y, expected if index // 2 % 2 else -expected)


def test_the_portable_kernels(gpu, monkeypatch):
    monkeypatch.setenv("BITKILN_CUDA_PORTABLE", "1")
    weight = Integers(gpu, symmetric=False)
    for a in weight.inputs():
        assert_matches(Marlin(weight)(a), a.double().cpu() @ weight.weight())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size_k": 1024}, r"b_q_weight is int32 \[64, 128\] on cpu, but must be int32 \[128, 128"),
        ({"size_n": 0}, "cannot have 512 inputs and 0 outputs"),
        ({"size_m": 2}, "size_m is 2"),
        ({"b_q_type_id": 0xA000000010304}, "b_q_type_id is 0xa000000010304"),
        ({"b_scales": torch.ones(3, 128).half()}, "equal groups"),
        ({"b_scales": torch.ones(64, 128).half()}, "the group size is 8"),
        ({"b_scales": torch.ones(4, 128)}, "b_scales is float32"),
        ({"b_bias": torch.ones(64).half()}, r"b_bias is float16 \[64\]"),
        ({"b_zeros": torch.ones(4, 16).int()}, "b_zeros needs"),
        ({"perm": torch.arange(512).int()}, "together"),
        ({"perm": torch.ones(9).int(), "g_idx": torch.ones(9).int()}, r"perm is int32 \[9\]"),
        ({"c": torch.ones(2, 128).half()}, "must be 1 rows of 128"),
        ({"is_zp_float": True}, "is_zp_float"),
        ({"global_scale": torch.ones(1)}, "global_scale"),
    ],
)
def test_marlin_names_a_bad_argument(changes, message):
    weight = Integers("cpu")
    with pytest.raises(RuntimeError, match=message):
        Marlin(weight)(weight.inputs()[0], **changes)


def test_marlin_refuses_a_bad_order_and_needs_no_scratch(device):
    weight, marlin = Integers(device), operators("marlin_bf16")
    perm = torch.arange(1, 513, dtype=torch.int32, device=device)
    with pytest.raises(RuntimeError, match="perm holds 512"):
        marlin.gptq_marlin_repack(weight.gptq_words(), perm, 512, 128, 4)
    assert marlin.marlin_scratch_sizes(weight.inputs()[0], 1, 512, True, True) == (0, 0)


@each(
    {},
    {"k": 192, "group_size": 128, "n": 40},
    {"symmetric": False},
    {"symmetric": False, "group_size": 32, "dtype": BF16},
    {"symmetric": False, "bits": 8, "group_size": -1},
)
def test_machete(device, settings):
    weight, machete = Integers(device, **settings), operators("machete")
    by_columns = weight.gptq_words().T.contiguous().T
    packed = machete.machete_prepack_B(by_columns, torch.float16, weight.type_id, torch.float16)
    # Not whole multiples of the scales, and not always of their type.
    offsets = (-weight.scales * (weight.zeros.to(device) + 0.4)).half()
    offsets = None if weight.symmetric else offsets
    for a in weight.inputs():
        tables = weight.scales, offsets, weight.group_size
        y = machete.machete_mm(a, packed, weight.type_id, None, *tables, None, None, None)
        assert_matches(y, a.double().cpu() @ weight.weight(0, offsets))


def test_machetes_schedules_and_missing_scales(device):
    weight, machete = Integers(device), operators("machete")
    packed = machete.machete_prepack_B(weight.gptq_words(), BF16, weight.type_id)
    assert machete.machete_supported_schedules(torch.int8, weight.type_id) == []
    (schedule,) = machete.machete_supported_schedules(BF16, weight.type_id, BF16)
    a = weight.inputs()[0]
    y = machete.machete_mm(a, packed, weight.type_id, a.dtype, schedule=schedule)
    assert_matches(y, a.double().cpu() @ (weight.codes.double() - 8))
    for changes in ({"schedule": "x"}, {"out_type": BF16}, {"token_scales": a[0, :1]}):
        with pytest.raises(RuntimeError, match=r"no schedule 'x'|out_type|token scales"):
            machete.machete_mm(a, packed, weight.type_id, **changes)


@each({"act_order": True}, {"symmetric": False}, {"bits": 8, "group_size": 64})
def test_swordfish(device, settings):
    weight, swordfish = Integers(device, **settings), operators("swordfish")
    sizes, middle = (weight.k, weight.n), 2 ** (weight.bits - 1)
    packed = swordfish.swordfish_prepack_B(weight.gptq_words(), weight.perm, *sizes, weight.bits)
    offsets = None if weight.symmetric else (middle - weight.zeros.to(device)) * weight.scales
    arguments = packed, weight.scales, offsets, weight.bits, weight.group_size, *sizes
    order = torch.arange(weight.k) if weight.perm is None else weight.perm.cpu()
    expected = weight.weight(middle, offsets)
    a = weight.inputs()[0]
    for multiply in (swordfish.swordfish_mm, swordfish.swordfish_prefill_mm):
        assert_matches(multiply(a[:, order], *arguments), a.double().cpu() @ expected)
    dense = swordfish.swordfish_dequant_dense(*arguments, False)
    assert torch.equal(dense.cpu(), expected[order].half())
    assert torch.equal(swordfish.swordfish_dequant_dense(*arguments, True), dense.T)
    with pytest.raises(RuntimeError, match="no swordfish_moe_mm"):
        swordfish.swordfish_moe_mm(a, packed, a, a, a, a, None, 8, 2, False, 4, 128, *sizes)
