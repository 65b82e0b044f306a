"""Small random checkpoints, each with a dense twin that has exactly the same weights."""

import contextlib
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from layers import gptq, mxfp4_blocks, relative_error

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
PROMPT = torch.tensor([[1, 17, 5, 80, 33, 9, 61], [1, 4, 4, 50, 12, 90, 7]])


def write_dense(directory, family="llama", **settings):
    sizes = _SIZES | _EXPERTS.get(family, {}) | settings
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.half().float().save_pretrained(directory)
    return directory


def read_tensors(directory):
    return {k: v for file in directory.glob("*.safetensors") for k, v in load_file(file).items()}


def rewrite(directory, tensors=None, **config_changes):
    if tensors is not None:
        contiguous = {key: value.contiguous().clone() for key, value in tensors.items()}
        save_file(contiguous, directory / "model.safetensors", {"format": "pt"})
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config_changes))


def write_pair(root, family="llama", make=lambda name, k, n: gptq(k, n), config=None, **settings):
    """The directories of a quantized model and its twin. `make` may leave a module dense."""
    twin = write_dense(root / "twin", family, **settings)
    quantized = write_dense(root / "quantized", family, **settings)
    dense = read_tensors(twin)
    tensors = dict(dense)
    for key, value in sorted(dense.items()):
        module = key.removesuffix(".weight")
        if re.search(r"(_proj|\.w\d)\.weight$", key) and (stored := make(module, *value.T.shape)):
            del tensors[key]
            tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in stored.tensors.items()}
            dense[key], config = stored.weight, config or stored.config
        elif family == "gpt_oss" and key.endswith(("gate_up_proj", "down_proj")):
            del tensors[key]
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"], weight = mxfp4_blocks(*value.shape)
            dense[key], config = weight.mT, {"quant_method": "mxfp4"}
    rewrite(twin, dense)
    rewrite(quantized, tensors, quantization_config=config)
    return quantized, twin


def placement(device):
    """Keywords for from_pretrained, with the widest type that the device computes in."""
    return {"device_map": device, "dtype": torch.float32 if device == "cpu" else torch.float16}


def load_dense(directory, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(
        directory, **placement(device), experts_implementation="eager"
    )


def logits(model):
    with torch.no_grad():
        return model(PROMPT.to(model.device)).logits


@contextlib.contextmanager
def router_margins(model):
    """For each call of a 16-bit router, by how many roundings of its largest logit each token's
    last expert beats the next."""
    margins = []

    def note(router, arguments):
        x = arguments[0].flatten(0, -2)
        logits = torch.nn.functional.linear(x, router.weight, getattr(router, "bias", None)).float()
        best = logits.topk(min(router.top_k + 1, logits.shape[1])).values
        rounding = logits.abs().max() * torch.finfo(x.dtype).eps
        margins.append(((best[:, -2] - best[:, -1]) / rounding).cpu())

    routers = (m for m in model.modules() if type(m).__name__.endswith("TopKRouter"))
    hooks = [m.register_forward_pre_hook(note) for m in routers if m.weight.itemsize == 2]
    yield margins
    for hook in hooks:
        hook.remove()


def assert_same_logits(model, twin):
    # In float16 the twin rounds too, at every step of both layers.
    limit = 2e-3 if model.dtype == torch.float32 else 2e-2
    with router_margins(twin) as margins:
        expected = logits(twin)
    # Where a router is at a tie, either expert is a right choice.
    is_decided = torch.ones(PROMPT.numel(), dtype=torch.bool)
    for margin in margins:
        is_decided &= margin > 2
    assert is_decided.float().mean() > 0.5
    actual, expected = (x.flatten(0, 1)[is_decided.to(x.device)] for x in (logits(model), expected))
    assert relative_error(actual, expected) <= limit


def write_tokenizer(directory):
    """Reads the words w0 to w95, and puts w1 before and w3 after a chat's message."""
    import tokenizers

    words = {f"w{index}": index for index in range(_SIZES["vocab_size"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.chat_template = "w1 {{ messages[0]['content'] }} w3"
    tokenizer.save_pretrained(directory)
