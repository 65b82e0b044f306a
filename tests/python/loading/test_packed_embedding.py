"""The quantized embeddings of GGUF and MLX, which stay packed, once for a tied head too."""

import copy
import pickle

import pytest
import torch

import bitkiln
from bitkiln._binding.weight import Weight
from bitkiln._nn.embedding import Embedding, TiedEmbedding, can_be_packed
from layers import layer_vector, layer_vector_names, relative_error
from models import PROMPT, assert_same_logits, load_dense, logits, placement

WITH_EMBEDDINGS = [name for name in layer_vector_names() if name.startswith(("gguf/", "mlx/"))]


def embedding_of(weight, device, dtype):
    original = torch.nn.Embedding(*weight.shape, device="meta")
    embedding = Embedding._empty_for(original, "table", torch.device(device), dtype)
    embedding._pack([weight], torch.device(device))
    return embedding


def weight_of(name):
    stored = layer_vector(name).stored
    return Weight.from_tensors(stored.tensors, stored.config, "layer").with_bias(None)


@pytest.mark.parametrize("name", WITH_EMBEDDINGS)
def test_a_lookup_gives_the_exact_rows(name, device):
    weight = Weight.concat([weight_of(name)] * 5)  # passes the end of a panel and of a strip
    assert can_be_packed(weight)
    ids = torch.randperm(weight.shape[0]).view(5, -1).T
    for dtype in (torch.float32, torch.bfloat16):
        rows = embedding_of(weight, device, dtype)(ids.to(device))
        assert torch.equal(rows.cpu(), weight.dequantize(dtype)[ids])


def test_bad_ids_and_weights(device):
    embedding = embedding_of(weight_of("gguf/q4_k"), device, torch.float16)
    assert embedding(torch.zeros(0, 3, dtype=torch.int32, device=device)).shape == (0, 3, 512)
    with pytest.raises(bitkiln.Error, match=r"table: the ids are torch\.float32"):
        embedding(torch.zeros(1, device=device))
    for wrong in (-1, 18, 2**32):
        ids = torch.tensor([17, wrong], device=device)
        if device == "cpu":
            with pytest.raises(bitkiln.Error, match=f"the id {wrong} is not among the 18 rows"):
                embedding(ids)
        else:
            assert embedding(ids).isnan().sum(1).tolist() == [0, 512]
    transformed = weight_of("exl3-cpu/b3_mcg")
    assert not can_be_packed(transformed)
    with pytest.raises(bitkiln.Error, match="cannot be looked up"):
        embedding_of(transformed, device, torch.float16)(torch.tensor([0], device=device))


def write_pair(root, is_tied):
    """Gemma scales its rows, and this Llama has biases in float32."""
    pytest.importorskip("gguf")
    from gguf_files import write_mixed_pair

    return write_mixed_pair(root, "gemma2" if is_tied else "llama", tie_word_embeddings=is_tied)


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def pair(request, tmp_path):
    return write_pair(tmp_path, request.param)


def load(pair, device="cpu"):
    return bitkiln.from_pretrained(pair[0], **placement(device), attn_implementation="eager")


def is_tied(model):
    embedding = model.model.embed_tokens
    return type(embedding) is TiedEmbedding and embedding._head is model.lm_head


@pytest.mark.filterwarnings("error:.*no packed layer can stand")
def test_no_matrix_is_dense_and_a_tied_one_is_held_once(pair, device):
    model, twin = load(pair, device), pair[1]
    assert is_tied(model) == twin.config.tie_word_embeddings
    assert "Dense: 0.00 MB" in bitkiln.explain(model)
    assert ("model.embed_tokens._packed" in dict(model.named_buffers())) != is_tied(model)
    for excludes in (False, True):
        assert model.num_parameters(False, excludes) == twin.num_parameters(False, excludes)
    expected = copy.deepcopy(twin.model.embed_tokens).to(model.dtype)(PROMPT)
    assert torch.equal(model.get_input_embeddings()(PROMPT.to(device)).cpu(), expected)


def test_the_decoder_reads_the_rows_that_a_dense_embedding_has(pair, device):
    model, results = load(pair, device), []
    mask = torch.ones_like(PROMPT).index_put((torch.tensor(1), torch.tensor(0)), torch.tensor(0))
    for _ in range(2):
        output = model.generate(
            PROMPT.to(device),
            attention_mask=mask.to(device),
            max_new_tokens=5,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert bitkiln.explain(model).startswith("generate() uses the native decoder.\nPacked")
        results.append(torch.stack(output.logits))
        if isinstance(embedding := model.get_input_embeddings(), Embedding):
            model.set_input_embeddings(embedding.dense())
    assert torch.equal(*results)


def test_moves_copies_and_pickles_keep_the_tie(pair, device):
    model = load(pair)
    was_tied = is_tied(model)
    model.model.to(device, placement(device)["dtype"])
    assert (model.lm_head._device.type == device) >= was_tied
    model.to(device, placement(device)["dtype"])
    expected = logits(model)
    assert_same_logits(model, pair[1])
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_tied(other) == was_tied and other.lm_head is not model.lm_head
        assert torch.equal(logits(other), expected)
    assert model.to("cpu", torch.bfloat16).model.embed_tokens(PROMPT).dtype == torch.bfloat16


def test_a_state_loads_whether_its_embedding_is_packed_or_dense(pair, tmp_path):
    tie = pair[1].config.tie_word_embeddings
    model = load(pair)
    other = load(write_pair(tmp_path / "other", tie))
    other.load_state_dict(model.state_dict())
    assert is_tied(other) == tie and torch.equal(logits(other), logits(model))

    model.set_input_embeddings(model.get_input_embeddings().dense())
    model.model.embed_tokens.weight.data.mul_(2)
    other.load_state_dict(model.state_dict())
    assert type(other.model.embed_tokens) is type(pair[1].model.embed_tokens)
    assert torch.equal(logits(other), logits(model))


def test_a_dequantized_model_is_saved_whole(pair, tmp_path):
    load(pair).dequantize().save_pretrained(tmp_path / "saved")
    saved = load_dense(tmp_path / "saved")
    saved.set_attn_implementation("eager")
    assert torch.equal(saved.model.embed_tokens.weight, pair[1].model.embed_tokens.weight)
    assert relative_error(logits(saved), logits(pair[1])) <= 2e-5


def test_only_a_dense_embedding_is_trained(pair):
    model = load(pair).requires_grad_()
    with pytest.warns(UserWarning, match="embed_tokens is packed, and so is not trained"):
        model(PROMPT)
    model.set_input_embeddings(model.get_input_embeddings().dense())
    model(PROMPT, labels=PROMPT).loss.backward()
    assert model.get_input_embeddings().weight.grad[PROMPT[0, 1]].any()


def test_peft_trains_dense_copies_of_the_embedding_and_the_head(pair):
    peft = pytest.importorskip("peft", reason="PEFT is not installed")
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = peft.get_peft_model(load(pair), config)
    assert relative_error(logits(model), logits(pair[1])) <= 2e-5
    model(PROMPT, labels=PROMPT).loss.backward()
    copies = [p for name, p in model.named_parameters() if "modules_to_save" in name]
    assert len(copies) == 2 and all(copy.grad.any() for copy in copies)


def test_a_traced_embedding_gives_the_same_rows(pair):
    embedding = load(pair).get_input_embeddings()
    compiled = torch.compile(embedding, backend="eager", fullgraph=True)
    assert torch.equal(compiled(PROMPT), embedding(PROMPT))


def test_an_embedding_and_its_head_may_be_on_different_devices(pair, gpu):
    places = {"model.embed_tokens": "cpu", "lm_head": gpu}
    places |= {f"model.{part}": gpu for part in ("layers", "norm", "rotary_emb")}
    model = bitkiln.from_pretrained(
        pair[0], device_map=places, dtype=torch.float16, attn_implementation="eager"
    )
    assert type(model.model.embed_tokens) is Embedding
    assert_same_logits(model, pair[1])
