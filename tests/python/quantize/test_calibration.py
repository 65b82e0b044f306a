import copy
import pickle
import threading

import pytest
import torch
from torch import nn

import bitkiln
from bitkiln._binding.rounding import solve_columns
from bitkiln._commands import main
from bitkiln.integrations.transformers._request import Scheme
from bitkiln.integrations.transformers.rounding._solver import gram_matrix, solve
from models import load_dense, logits, placement, write_dense, write_tokenizer
from stand_ins import operators


def column_block(rows, columns, groups=3):
    """As GPTQModel's block_update takes them, with the factor in LAPACK's order."""
    factor = (torch.randn(columns, columns).triu() / 8 + torch.eye(columns)).T.contiguous().T
    scales = (torch.rand(groups, rows) + 0.1) * torch.randn(groups, rows).sign() / 2
    zeros = torch.randint(6, 10, (groups, rows)).float()
    group_of = torch.randint(0, groups, (columns,), dtype=torch.int32)
    return torch.randn(rows, columns + 5)[:, :columns], factor, scales, zeros, group_of


def solved_by_torch(work, factor, scales, zeros, group_of):
    work, rounded, errors, losses = (work.clone() for _ in range(4))
    for column, group in enumerate(group_of):
        scale, zero, value = scales[group], zeros[group], work[:, column].clone()
        rounded[:, column] = scale * (((value / scale).round() + zero).clamp(0, 15) - zero)
        miss, diagonal = value - rounded[:, column], factor[column, column]
        errors[:, column], losses[:, column] = miss / diagonal, miss**2 / diagonal**2
        work[:, column:] -= errors[:, column, None] * factor[column, column:]
    return work, rounded, errors, losses


@pytest.mark.parametrize(("rows", "columns"), [(37, 128), (5, 70), (1, 1)])
def test_the_column_solver_gives_torchs_bits(device, rows, columns):
    block = column_block(rows, columns)
    expected = solved_by_torch(*block)
    inputs = [tensor.to(device) for tensor in block]
    outputs = [torch.empty(rows, 2 * columns, device=device)[:, columns:] for _ in range(3)]
    operators("gptq_block").block_update(*inputs, *outputs, 15)
    for actual, wanted in zip((inputs[0], *outputs), expected, strict=True):
        assert torch.equal(actual.cpu(), wanted)


def test_the_column_solver_checks_its_tensors(device):
    work, factor, scales, zeros, group_of = (t.to(device) for t in column_block(4, 8))
    outputs = torch.empty_like(work), torch.empty_like(work), None, 15
    with pytest.raises(bitkiln.Error, match=r"factor is float32 \[7, 8\].*\[8, 8\]"):
        solve_columns(work, factor[1:], scales, zeros, group_of, *outputs)
    with pytest.raises(bitkiln.Error, match="scales is float16"):
        solve_columns(work, factor, scales.half(), zeros, group_of, *outputs)
    solve_columns(work, factor, scales, zeros, group_of + 3, *outputs)
    assert outputs[0].isnan().all()


@pytest.mark.parametrize(("bits", "group_size", "symmetric"), [(4, 32, True), (3, -1, False)])
def test_solving_halves_the_error_on_unseen_inputs(device, bits, group_size, symmetric):
    mixing = torch.randn(300, 300) / torch.arange(1, 301)[:, None] ** 0.8
    dtype = placement(device)["dtype"]
    seen, unseen = (torch.randn(2, 3000, 300) @ mixing).to(device, dtype)
    weight = torch.randn(40, 300).to(device, dtype)
    scheme = Scheme(bits, group_size, symmetric, {})
    solved = solve(weight, gram_matrix(seen), len(seen), scheme)
    assert solved.integer_scheme() == scheme.round(weight, None).integer_scheme()
    errors = [
        (unseen.float() @ (each.dequantize(torch.float32).to(device) - weight).T).square().mean()
        for each in (solved, scheme.round(weight, None))
    ]
    assert errors[0] < errors[1] / 2


def words(count, vocabulary=12):
    """From so few words, a small model's activations have structure to make use of."""
    return " ".join(f"w{index}" for index in torch.randint(4, 4 + vocabulary, (count,)).tolist())


@pytest.mark.filterwarnings("ignore:.*no input from the calibration")
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss", "llama4_text", "gpt2"])
def test_calibration_brings_a_model_closer(tmp_path, family, device):
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 256} if "llama4" in family else {}
    dense = write_dense(tmp_path / "dense", family, max_position_embeddings=64, **sizes)
    write_tokenizer(dense)
    settings = {"group_size": 32, "calibration": [words(300), words(300)]}
    plain = bitkiln.from_pretrained(dense, quantize={"group_size": 32}, **placement(device))
    model = bitkiln.from_pretrained(dense, quantize=settings, **placement(device))
    original, ids = load_dense(dense, device).eval(), torch.randint(4, 16, (4, 64), device=device)
    with torch.no_grad():
        exact = original(ids).logits
        errors = [
            (m(ids).logits - exact).float().square().mean(-1).median() for m in (model, plain)
        ]
        assert errors[0] < 0.7 * errors[1]
        bitkiln.quantize(original, **settings)
        assert (original(ids).logits - exact).float().square().mean(-1).median() < 0.7 * errors[1]
    assert settings["calibration"][0].encode() not in pickle.dumps(model)
    assert not any(thread.name.startswith("bitkiln") for thread in threading.enumerate())


def test_the_command_writes_what_loading_gives(tmp_path):
    dense = write_dense(tmp_path / "dense", max_position_embeddings=64)
    write_tokenizer(dense)
    text = f"{words(100)}\n{words(100)}\n"
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    flags = ["--calibration", str(tmp_path / "text"), "--device", "cpu"]
    assert main(["quantize", str(dense), str(tmp_path / "out"), *flags]) == 0
    assert {file.name for file in dense.iterdir()} < {f.name for f in (tmp_path / "out").iterdir()}
    model = bitkiln.from_pretrained(dense, quantize={"calibration": [text]})
    assert torch.equal(logits(bitkiln.from_pretrained(tmp_path / "out")), logits(model))
    assert bitkiln.Checkpoint(tmp_path / "out").config["desc_act"] is False


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, fails=False):
        x = self.blocks[0](x)
        if fails:
            raise KeyError("the model's own fault")
        return x + self.blocks[1](x) + self.blocks[2](torch.zeros_like(x))


def test_layers_that_cannot_be_solved_are_reported_and_rounded():
    dense = Branches()
    with pytest.warns(UserWarning) as caught:
        model = bitkiln.quantize(copy.deepcopy(dense), calibration=[torch.randn(99, 32)])
    unseen, unsolved = (str(warning.message) for warning in caught)
    assert "no input" in unseen and unseen.endswith(": blocks.3")
    assert "does not factor" in unsolved and unsolved.endswith(": blocks.2")
    pairs = zip(model.blocks, bitkiln.quantize(dense).blocks, strict=True)
    is_plain = [torch.equal(ours.dequantize(), plain.dequantize()) for ours, plain in pairs]
    assert is_plain == [False, False, True, True]


def test_a_failure_leaves_the_module_as_it_was():
    model, x = Branches(), torch.randn(9, 32)
    expected, parameters = model(x), list(model.parameters())
    with pytest.raises(KeyError, match="own fault"):
        bitkiln.quantize(model, calibration=[(x,), {"x": x, "fails": True}])
    assert torch.equal(model(x), expected) and model.training
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert not any(thread.name.startswith("bitkiln") for thread in threading.enumerate())
