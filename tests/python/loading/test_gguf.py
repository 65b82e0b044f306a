import json
import pickle
import struct

import pytest
import torch
import transformers

import bitkiln
from bitkiln._binding.layer_type import LayerType
from bitkiln._commands import main
from bitkiln._nn.fusion import FusedPart
from bitkiln.integrations.transformers._outlines import model_outlines
from bitkiln.integrations.transformers._request import Request
from bitkiln.integrations.vllm._catalog import open_checkpoint
from layers import VECTORS, relative_error
from models import PROMPT, assert_same_logits, load_dense, logits, placement

pytestmark = pytest.mark.filterwarnings("ignore:.*no packed layer can stand for model.embed_tokens")

# llama-quantize made it from a random model, with a K-quant or IQ4_XS for each matrix.
K_QUANTS = VECTORS.parent / "k-quants.gguf"

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 16384,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 4096,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "long_factor": [2.0 + i for i in range(12)],
    "short_factor": [1 + i / 4 for i in range(12)],
}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
GEMMA = {"sliding_window": 4, "query_pre_attn_scalar": 32}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "tie_word_embeddings": True},
    "mixtral": LOCAL_EXPERTS,
    "granite": {
        "attention_multiplier": 0.25,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5_moe_text": DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 64},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 4096},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE},
    "gpt_oss": LOCAL_EXPERTS | {"sliding_window": 4, "rope_parameters": YARN | {"truncate": False}},
}


@pytest.fixture
def files():
    pytest.importorskip("gguf")
    import gguf_files

    return gguf_files


def random_model(files, family="llama", **settings):
    sizes = json.loads(json.dumps(SIZES | FAMILIES[family] | settings))
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="eager", attn_implementation="eager"
    )
    return files.fit_q8_0(model)


@pytest.fixture
def llama(files, tmp_path):
    model = random_model(files)
    return files.write_gguf(tmp_path / "model.gguf", model, "Q8_0"), model


def greedy(model):
    return model.generate(PROMPT[:1].to(model.device), max_new_tokens=6, do_sample=False).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_gives_its_models_logits(files, tmp_path, family, device):
    twin = random_model(files, family)
    path = files.write_gguf(tmp_path / "model.gguf", twin, "Q8_0")
    model = bitkiln.from_pretrained(path, **placement(device), attn_implementation="eager")
    assert type(model) is type(twin)
    assert isinstance(model.lm_head, bitkiln.Linear)
    assert_same_logits(model, twin)
    assert "native decoder" in bitkiln.explain(model).splitlines()[0]
    if device == "cpu":
        assert relative_error(logits(model), logits(twin)) <= 2e-5
        assert greedy(model) == greedy(twin)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_dense_tensors_are_put_in_order_too(files, tmp_path, family):
    twin = random_model(files, family)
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
    twin, fetched = random_model(files), []
    files.write_gguf(tmp_path / "model.gguf", twin, "Q8_0", split_max_tensors=12)

    def download(repository, file, subfolder, revision):
        fetched.append((repository, file, revision))
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    parts = sorted(path.name for path in tmp_path.iterdir())
    model = bitkiln.from_pretrained("a/b", gguf_file=parts[1], revision="v2", dtype=torch.float32)
    assert fetched == [("a/b", part, "v2") for part in parts]
    assert_same_logits(model, twin)


def test_an_adapter_trains_as_on_the_dense_model(llama, device):
    peft = pytest.importorskip("peft")
    path, twin = llama
    gradients = []
    for base in (bitkiln.from_pretrained(path, **placement(device)), twin):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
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
    twin = random_model(files)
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


def test_the_plugin_for_vllm_refuses_it_by_name():
    with pytest.raises(bitkiln.Error, match="format gguf, which the plugin for vLLM does not load"):
        open_checkpoint(str(K_QUANTS))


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
    path = files.write_gguf(tmp_path / "model.gguf", random_model(files), "Q8_0", **change)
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
        (lambda data: _set(data, UP, 20, "<I", 16), "ffn_up.weight: its type, IQ2_XXS, is not"),
        (lambda data: _set(data, UP, 24, "<Q", 32), "ffn_up.weight: it overlaps"),
        (lambda data: data.replace(b"llama", b"mamba"), 'architecture "mamba" is not supported'),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    (path := tmp_path / "model.gguf").write_bytes(damage(K_QUANTS.read_bytes()))
    with pytest.raises(bitkiln.FormatError, match=f"model.gguf.*{message}"):
        bitkiln.from_pretrained(path)
