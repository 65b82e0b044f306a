import json
import pickle
import struct

import pytest
import torch

import bitkiln
from bitkiln._binding.layer_type import LayerType
from bitkiln._commands import main
from bitkiln._nn.fusion import FusedPart
from bitkiln.integrations.transformers._outlines import model_outlines
from bitkiln.integrations.transformers._request import Request
from gguf_families import FAMILIES, WIDE
from layers import VECTORS, layer_vector, relative_error
from models import PROMPT, assert_same_logits, load_dense, logits, placement

# llama-quantize made it from a random model, with a K-quant or IQ4_XS for each matrix.
K_QUANTS = VECTORS.parent / "k-quants.gguf"
CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@pytest.fixture
def files():
    pytest.importorskip("gguf")
    import gguf_files

    return gguf_files


@pytest.fixture
def llama(files, tmp_path):
    model = files.random_model()
    return files.write_gguf(tmp_path / "model.gguf", model, "Q8_0"), model


def greedy(model):
    return model.generate(PROMPT[:1].to(model.device), max_new_tokens=6, do_sample=False).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_gives_its_models_logits(files, tmp_path, family, device):
    twin = files.random_model(family)
    path = files.write_gguf(tmp_path / "model.gguf", twin, "Q8_0")
    model = bitkiln.from_pretrained(path, **placement(device), attn_implementation="eager")
    assert type(model) is type(twin)
    assert isinstance(model.lm_head, bitkiln.Linear)
    assert_same_logits(model, twin)
    assert "native decoder" in bitkiln.explain(model).splitlines()[0]
    if device == "cpu":
        assert relative_error(logits(model), logits(twin)) <= 2e-5
        assert greedy(model) == greedy(twin)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_moe_text", "gpt_oss"])
def test_each_matrix_may_have_a_type_of_its_own(files, tmp_path, family, device):
    path, twin = files.write_mixed_pair(tmp_path, family)
    model = bitkiln.from_pretrained(path, **placement(device), attn_implementation="eager")
    assert_same_logits(model, twin)
    assert "native decoder" in bitkiln.explain(model).splitlines()[0]
    prompt = PROMPT[:1].to(device)
    scores = model.generate(
        prompt, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    expected = model(scores.sequences).logits[0, prompt.shape[1] - 1 : -1]
    assert relative_error(torch.cat(scores.logits), expected) <= (2e-5 if device == "cpu" else 3e-2)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_dense_tensors_are_put_in_order_too(files, tmp_path, family):
    twin = files.random_model(family)
    path = files.write_gguf(tmp_path / "model.gguf", twin)
    with pytest.warns(UserWarning, match="not quantized"):
        model = bitkiln.from_pretrained(path, dtype=torch.float32)
    assert relative_error(logits(model), logits(twin)) <= 2e-5


def test_k_quants_give_the_logits_of_their_dense_twin(tmp_path, device):
    assert main(["dequantize", str(K_QUANTS), str(tmp_path / "dense"), "--dtype", "float32"]) == 0
    assert {path.name for path in (tmp_path / "dense").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    twin = load_dense(tmp_path / "dense")
    model = bitkiln.from_pretrained(K_QUANTS, **placement(device))
    assert_same_logits(model, twin)
    attention = model.model.layers[0].self_attn
    assert type(attention.q_proj) is type(attention.k_proj) is FusedPart
    assert type(attention.v_proj) is bitkiln.Linear
    prompt = PROMPT[:1].to(device)
    steps = model.generate(prompt, max_new_tokens=6, do_sample=False)
    expected = twin(steps.cpu()).logits[0, prompt.shape[1] - 1 : -1]
    chosen = expected.gather(1, steps[0, prompt.shape[1] :, None].cpu())
    assert (expected.amax(1, keepdim=True) - chosen).max() <= 2e-2 * expected.abs().max()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_dequantized_experts_are_as_transformers_takes_them(files, tmp_path, family):
    twin = files.random_model(family)
    path = files.write_gguf(tmp_path / "model.gguf", twin, "Q8_0")
    assert main(["dequantize", str(path), str(tmp_path / "dense"), "--dtype", "float32"]) == 0
    assert relative_error(logits(load_dense(tmp_path / "dense")), logits(twin)) <= 2e-5


def test_dense_experts_of_gpt_oss_are_refused_by_name(files, tmp_path):
    path = files.write_gguf(tmp_path / "model.gguf", files.random_model("gpt_oss"))
    with pytest.raises(bitkiln.FormatError, match="gpt-oss's experts are dense"):
        bitkiln.from_pretrained(path)


def test_a_file_is_found_by_its_directory_or_by_gguf_file(llama):
    path, twin = llama
    (path.parent / "mmproj-model.gguf").write_bytes(b"a vision tower")
    assert_same_logits(bitkiln.from_pretrained(path.parent, dtype=torch.float32), twin)
    (path.parent / "other.gguf").write_bytes(path.read_bytes())
    with pytest.raises(bitkiln.FormatError, match=r"2 GGUF models, such as model\.gguf and other"):
        bitkiln.from_pretrained(path.parent)
    model = bitkiln.from_pretrained(
        path.parent, gguf_file="model.gguf", max_position_embeddings=9000
    )
    assert (model.dtype, model.config.max_position_embeddings) == (torch.bfloat16, 9000)
    with pytest.raises(bitkiln.FormatError, match=r"absent\.gguf does not exist"):
        bitkiln.from_pretrained(path.parent, gguf_file="absent.gguf")


def test_every_part_is_fetched_from_the_hub(files, tmp_path, monkeypatch):
    twin, fetched = files.random_model(), []
    files.write_gguf(tmp_path / "model.gguf", twin, "Q8_0", split_max_tensors=12)

    def download(repository, file, subfolder, revision):
        fetched.append((repository, file, revision))
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    parts = sorted(path.name for path in tmp_path.iterdir())
    model = bitkiln.from_pretrained("a/b", gguf_file=parts[1], revision="v2", dtype=torch.float32)
    assert fetched == [("a/b", part, "v2") for part in parts]
    assert_same_logits(model, twin)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_adapter_trains_as_on_the_dense_model(files, tmp_path, family, device):
    peft = pytest.importorskip("peft")
    path, twin = files.write_mixed_pair(tmp_path, family, tie_word_embeddings=False)
    targets = {"target_modules": ["embed_tokens", "q_proj", "v_proj"]}
    if family == "qwen3_moe":
        targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    gradients = []
    for base in (bitkiln.from_pretrained(path, **placement(device)), twin):
        torch.manual_seed(0)
        settings = peft.LoraConfig(**targets, init_lora_weights=False)
        model = peft.get_peft_model(base, settings)
        adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        torch.manual_seed(1)
        for parameter in adapters:
            parameter.data.copy_(torch.randn(parameter.shape) / 16)
        prompt = PROMPT.to(base.device)
        model(prompt, labels=prompt).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in adapters]))
    assert relative_error(*gradients) <= (1e-4 if device == "cpu" else 3e-2)


def test_any_part_of_a_split_file_stands_for_all(files, tmp_path):
    twin = files.random_model()
    files.write_gguf(tmp_path / "model.gguf", twin, "Q8_0", split_max_tensors=12)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (second, tmp_path):
        assert_same_logits(bitkiln.from_pretrained(path, dtype=torch.float32), twin)
    third.write_bytes(second.read_bytes())
    with pytest.raises(bitkiln.FormatError, match="is not part 3 of 3"):
        bitkiln.Checkpoint(first)
    third.unlink()
    with pytest.raises(bitkiln.FormatError, match=f"{third.name} is missing"):
        bitkiln.Checkpoint(first)


def test_a_model_is_kept_by_pickling_or_as_a_dense_checkpoint(llama, tmp_path):
    path, twin = llama
    model = bitkiln.from_pretrained(path, dtype=torch.float32)
    path.unlink()
    assert_same_logits(pickle.loads(pickle.dumps(model)), twin)
    with pytest.raises(bitkiln.Error, match="does not write GGUF"):
        model.save_pretrained(tmp_path / "saved")
    model.dequantize().save_pretrained(tmp_path / "saved")
    assert_same_logits(load_dense(tmp_path / "saved"), twin)


def test_warm_finds_the_layers_that_loading_makes():
    model = bitkiln.from_pretrained(K_QUANTS)
    packed = {m._type.describe() for m in model.modules() if isinstance(m, bitkiln.Linear)}
    outlines = model_outlines(bitkiln.Checkpoint(K_QUANTS), Request(), models := [])
    assert {LayerType.of(w, "cpu", use.options).describe() for w, use in outlines} == packed
    assert isinstance(models[0].lm_head, bitkiln.Linear)


@pytest.mark.parametrize("kind", CODEBOOK_TYPES)
def test_every_point_of_a_codebook_is_the_gguf_packages(files, kind):
    import gguf

    number = gguf.GGMLQuantizationType[kind]
    blocks = torch.randint(256, (512, 4 * gguf.GGML_QUANT_SIZES[number][1]), dtype=torch.uint8)
    blocks.view(512, 4, -1)[..., -1 if kind == "IQ1_M" else 1] &= 0xBF  # keeps the scale finite
    tensors = {"ggml_blocks": blocks, "ggml_type": torch.tensor([number])}
    layer = bitkiln.Linear.from_tensors(tensors, {"quant_method": "gguf"})
    assert torch.equal(layer.dequantize(), torch.tensor(gguf.dequantize(blocks.numpy(), number)))


def test_the_largest_scale_of_q1_0_is_exact():
    stored = layer_vector("gguf/q1_0").stored
    stored.tensors["ggml_blocks"][3, :2] = torch.tensor([65504.0]).half().view(torch.uint8)
    assert stored.layer().dequantize()[3, :128].unique().tolist() == [-65504, 65504]


def test_inspect_says_which_layers_are_widened(files, tmp_path, capsys):
    twin = files.random_model(**WIDE)
    path = files.write_gguf(tmp_path / "model.gguf", twin, files.by_name(attn_q="IQ2_XS"))
    assert main(["inspect", str(path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[2:5] for line in lines if ", widened" in line] == [
        ["gguf-iq2_xs,", "widened", "4"]
    ]
    assert lines[-1] == "2 layers are widened without loss, from 39.0 KiB to 76.5 KiB"


def test_inspect_names_the_types(capsys):
    assert main(["inspect", str(K_QUANTS), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["tensors"] == 11
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert {f"gguf-{name}" for name in ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs")} == {
        layer["format"] for layer in layers.values()
    }
    assert layers["model.layers.0.self_attn.q_proj"]["bytes"] == 256 * 144


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"keys": {"attention.max_alibi_bias": 8.0}},
            "llama.attention.max_alibi_bias .* not supported",
        ),
        ({"keys": {"rope.dimension_count": 16}}, "llama.rope.dimension_count is 16; expected 32"),
        ({"keys": {"attention.head_count": [4, 2]}}, r"head_count is \[4, 2\]; expected a size"),
        ({"keys": {"block_count": 4000}}, "block_count is 4000"),
        ({"keys": {"block_count": 1}}, "blk.1.* no such tensor"),
        ({"keys": {"feed_forward_length": 512}}, "mlp.* 256 .* 512"),
        ({"edit": lambda t: t.update({"blk.0.attn_q.scale": torch.ones(1)})}, "attn_q.scale"),
        (
            {"edit": lambda t: t.pop("blk.1.ffn_up.weight")},
            "no weight.* model.layers.1.mlp.up_proj",
        ),
        ({"edit": lambda t: t["rope_freqs.weight"][3].mul_(2)}, "not Llama 3's scaling"),
    ],
)
def test_a_contradictory_file_is_refused(files, tmp_path, change, message):
    path = files.write_gguf(tmp_path / "model.gguf", files.random_model(), "Q8_0", **change)
    with pytest.raises(bitkiln.FormatError, match=message):
        bitkiln.from_pretrained(path)


def _set(data, after, skip, pattern, value):
    at = data.index(after) + len(after) + skip
    return data[:at] + struct.pack(pattern, value) + data[at + struct.calcsize(pattern) :]


UP = b"blk.0.ffn_up.weight"  # followed by its rank, two dimensions, type and offset


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], r"\.weight: it ends at byte .* is the download complete"),
        (lambda data: data[:60], "general.architecture: the file ends after 60 bytes"),
        (lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (lambda data: _set(data, b"GGUF", 0, "<I", 1), "version is 1"),
        (lambda data: _set(data, b"GGUF", 0, ">I", 3), "big-endian"),
        (
            lambda data: _set(data, b"GGUF", 4, "<Q", 2**63),
            "number of tensors is .* limit of 65536",
        ),
        (lambda data: _set(data, b"GGUF", 20, "<Q", 2**40), "length of a name is .* limit of 1024"),
        (lambda data: _set(data, UP, 4, "<Q", 100), "ffn_up.weight: .* blocks of 256"),
        (lambda data: _set(data, UP, 12, "<Q", 2**62), "ffn_up.weight: a dimension is"),
        (lambda data: _set(data, UP, 20, "<I", 99), "ffn_up.weight: its type, 99, is unknown"),
        (
            lambda data: _set(_set(data, UP, 20, "<I", 9), UP, 12, "<Q", 1),
            "ffn_up.weight: its type, Q8_1, is not",
        ),
        (lambda data: _set(data, UP, 24, "<Q", 32), "ffn_up.weight: it overlaps"),
        (lambda data: data.replace(b"llama", b"mamba"), 'architecture "mamba" is not supported'),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    (path := tmp_path / "model.gguf").write_bytes(damage(K_QUANTS.read_bytes()))
    with pytest.raises(bitkiln.FormatError, match=f"model.gguf.*{message}"):
        bitkiln.from_pretrained(path)
