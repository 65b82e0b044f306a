"""Models of random 4-bit weights, and the timing of their generation on a CPU."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

GROUP, HEAD_DIM = 32, 64
SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS = 16, 256, 64


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    mlp_width: int
    blocks: int
    heads: int
    key_heads: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0

    def config(self) -> Any:
        mixture = {"num_local_experts": self.experts, "num_experts_per_tok": self.top_k}
        return transformers.AutoConfig.for_model(
            "mixtral" if self.experts else "llama",
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_hidden_layers=self.blocks,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            head_dim=HEAD_DIM,
            vocab_size=self.vocabulary,
            eos_token_id=None,
            tie_word_embeddings=False,
            **(mixture if self.experts else {}),
        )

    def attention_layers(self) -> Iterator[tuple[str, str, int, int]]:
        """Each one's name in Transformers and in GGUF, and its outputs and inputs."""
        yield "q_proj", "attn_q", self.heads * HEAD_DIM, self.width
        yield "k_proj", "attn_k", self.key_heads * HEAD_DIM, self.width
        yield "v_proj", "attn_v", self.key_heads * HEAD_DIM, self.width
        yield "o_proj", "attn_output", self.width, self.heads * HEAD_DIM

    def mlp_layers(self) -> Iterator[tuple[str, str, int, int]]:
        gate, down, up = (
            ("w1", "w2", "w3") if self.experts else ("gate_proj", "down_proj", "up_proj")
        )
        yield gate, "ffn_gate", self.mlp_width, self.width
        yield up, "ffn_up", self.mlp_width, self.width
        yield down, "ffn_down", self.width, self.mlp_width

    def bytes_per_token(self) -> float:
        attention = sum(n * k for *_, n, k in self.attention_layers())
        mlp = sum(n * k for *_, n, k in self.mlp_layers()) * (self.top_k or 1)
        return (self.blocks * (attention + mlp) + self.vocabulary * self.width) * (0.5 + 2 / GROUP)


SHAPES = {
    "smollm2-135m": Shape(576, 1536, 30, 9, 3, 49152),
    "llama-3.2-1b": Shape(2048, 8192, 16, 32, 8, 128256),
    "granite-3.1-1b-a400m": Shape(1024, 512, 24, 16, 8, 49152, experts=32, top_k=8),
}


def random_scales(*shape: int, inputs: int) -> torch.Tensor:
    return (torch.randn(shape) * 0.1 / inputs**0.5).half()


def write_gptq(shape: Shape, directory: Path) -> None:
    tensors = {}

    def add_layer(name: str, n: int, k: int) -> None:
        tensors[f"{name}.qweight"] = torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32)
        tensors[f"{name}.qzeros"] = torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32)
        tensors[f"{name}.scales"] = random_scales(k // GROUP, n, inputs=k)

    tensors["model.embed_tokens.weight"] = torch.randn(shape.vocabulary, shape.width).bfloat16()
    tensors["model.norm.weight"] = torch.ones(shape.width)
    add_layer("lm_head", shape.vocabulary, shape.width)
    for block in (f"model.layers.{index}" for index in range(shape.blocks)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{block}.{norm}.weight"] = torch.ones(shape.width)
        for name, _, n, k in shape.attention_layers():
            add_layer(f"{block}.self_attn.{name}", n, k)
        mlps = [f"block_sparse_moe.experts.{index}" for index in range(shape.experts)]
        for mlp in mlps or ["mlp"]:
            for name, _, n, k in shape.mlp_layers():
                add_layer(f"{block}.{mlp}.{name}", n, k)
        if shape.experts:
            router = torch.randn(shape.experts, shape.width) / shape.width**0.5
            tensors[f"{block}.block_sparse_moe.gate.weight"] = router
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    config = shape.config()
    config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
    config.quantization_config |= {"sym": True, "lm_head": True}
    config.save_pretrained(directory)


# Generates greedily from a prompt, and returns the time at which each new token came.
Generate = Callable[[list[int], int], list[float]]


class Stopwatch:
    """A streamer. It is given the prompt first."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def bitkiln_generate(model: Any, prompt: list[int], count: int) -> list[float]:
    watch = Stopwatch()
    model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, streamer=watch)
    return watch.times


def decoding_rate(generate: Generate) -> float:
    times = generate(list(range(SHORT_PROMPT)), 1 + NEW_TOKENS)
    return NEW_TOKENS / (times[-1] - times[0])


def prompt_rate(generate: Generate) -> float:
    start = time.perf_counter()
    return LONG_PROMPT / (generate(list(range(LONG_PROMPT)), 1)[0] - start)
