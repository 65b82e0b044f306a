"""Checkpoints to save, and checks of what was saved."""

import json
import re
import warnings

import torch
import transformers

import bitkiln
from layers import Stored, awq, exl3, fp8, gptq, pack_words
from layers import relative_error as error_between
from models import PROMPT, logits, read_tensors, rewrite, write_pair


def compressed(k, n, bits=4):
    codes = torch.randint(0, 2**bits, (n, k))
    scales = ((torch.rand(n, k // 32) + 0.5) * 3 / (2**bits * k**0.5)).half()
    tensors = {"weight_packed": pack_words(codes, bits), "weight_scale": scales}
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    weight = (codes - 2 ** (bits - 1)) * scales.float().repeat_interleave(32, 1)
    tensors["weight_shape"] = torch.tensor([n, k])
    return Stored(tensors, config | {"ignore": ["lm_head"]}, weight)


def padded_exl3(k, n):
    stored = exl3(k, -(-n // 128) * 128)
    return Stored(stored.tensors, stored.config, stored.weight[:n])


FORMATS = {"gptq": gptq, "awq": awq, "compressed": compressed, "fp8": fp8, "exl3": padded_exl3}


def write(root, format="gptq", family="llama", **settings):
    def make(_name, k, n):
        return None if family == "gpt_oss" else FORMATS[format](k, n)

    return write_pair(root, family, make, **settings)[0]


def as_bytes(directory):
    tensors = read_tensors(directory).items()
    return {
        k: (v.dtype, v.shape, v.flatten().view(torch.uint8).numpy().tobytes()) for k, v in tensors
    }


def config_in(directory):
    return json.loads((directory / "config.json").read_text())


def packed_names(model):
    kinds = bitkiln.Linear, bitkiln.Experts
    modules = model.named_modules(remove_duplicate=False)
    return {name for name, module in modules if isinstance(module, kinds)}


def assert_round_trip(model, directory, **keywords):
    """The model comes back with the same layers packed and the same logits, and saves alike."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.save_pretrained(directory, **keywords)
    again = bitkiln.from_pretrained(directory, device_map=str(model.device))
    assert packed_names(again) == packed_names(model)
    assert error_between(logits(again), logits(model)) < (
        1e-5 if model.dtype.itemsize > 2 else 2e-2
    )
    again.save_pretrained(twice := directory.with_name(f"{directory.name}-twice"))
    assert as_bytes(twice) == as_bytes(directory)
    return again


def quantize_in_place(directory, pattern):
    tensors = read_tensors(directory)
    for key in [key for key in tensors if re.search(rf"{pattern}\.weight$", key)]:
        stored = compressed(*tensors.pop(key).T.shape)
        tensors |= {key.replace(".weight", f".{leaf}"): v for leaf, v in stored.tensors.items()}
    rewrite(directory, tensors, quantization_config=stored.config)
    return directory


def write_gemma3(directory):
    text = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(directory)
    return quantize_in_place(directory, "language_model.*_proj")


def write_with_unused_tensors(root):
    """Two blocks with KV-cache scales, and a third for speculation."""
    sizes = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    sizes |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    source = write(root, "compressed", "glm4_moe", **sizes, num_nextn_predict_layers=1)
    tensors = read_tensors(source)
    tensors |= {k.replace("layers.1.", "layers.2."): v for k, v in tensors.items()}
    for block in (0, 1):
        tensors[f"model.layers.{block}.self_attn.k_scale"] = torch.tensor([block + 1.0])
        tensors[f"model.layers.{block}.self_attn.o_proj.input_scale"] = torch.tensor([block + 1.0])
    rewrite(source, tensors)
    return source


def swap(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def rounded(n, k, bias=None, **scheme):
    return bitkiln.Linear.from_float(torch.randn(n, k) / k**0.5, bias, **scheme)


def assert_same_part(part, directory):
    part.save_pretrained(directory)
    again = bitkiln.from_pretrained(directory)
    assert type(again) is type(part)
    assert packed_names(again) == packed_names(part)
    assert error_between(again(PROMPT).last_hidden_state, part(PROMPT).last_hidden_state) < 1e-5
