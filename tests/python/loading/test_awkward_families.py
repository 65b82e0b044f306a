"""Awkward families: part of what sweep.py runs on every class of Transformers."""

import pytest
import transformers

import families
import shrinking

_AWKWARD = {
    "DeepseekV4ForCausalLM": "a subclass of nn.Linear that multiplies group by group",
    "DiffusionGemmaForBlockDiffusion": "an encoder that is tied to the decoder",
    "Ernie4_5_VLMoeForConditionalGeneration": "one list of experts that becomes two modules",
    "ErgoForCausalLM": "transposed experts with a norm and no gate",
    "FalconForCausalLM": "a subclass of nn.Linear that is known",
    "GPT2LMHeadModel": "transposed weights",
    "GraniteMoeForCausalLM": "stacked experts under other names",
    "HrmTextForCausalLM": "weights that are split",
    "Kimi_K25ForConditionalGeneration": "outputs that are reordered",
    "Llama4ForCausalLM": "experts that take sorted rows, and a router with its own code",
    "MambaForCausalLM": "a weight that the model reads",
    "MiniMaxM3SparseForConditionalGeneration": "weights that are joined",
    "MobileBertForMaskedLM": "a head whose weights the model reads",
    "RwkvForCausalLM": "weights that the model rescales in place",
    "T5ForConditionalGeneration": "an encoder, and tied weights",
}


@pytest.mark.filterwarnings("ignore:.*no packed layer can stand for")
@pytest.mark.parametrize("name", _AWKWARD)
def test_a_family_gives_its_twins_logits(tmp_path, name):
    if not hasattr(transformers, name):
        pytest.skip(f"Transformers {transformers.__version__} has no {name}")
    model = shrinking.tiny_model(name)
    model.save_pretrained(tmp_path / "dense")
    for way in families.WAYS:
        families.check(model, tmp_path / "dense", way)
