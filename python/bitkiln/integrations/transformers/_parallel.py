"""Tensor parallelism: each process keeps a share of each layer, by the model's own plan.

Embeddings, norms and the head stay whole in every process.
"""

from __future__ import annotations

import collections
import dataclasses
import os
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bitkiln._errors import Error
from bitkiln._nn.linear import Linear
from bitkiln.integrations.transformers._known_modules import experts_kind
from bitkiln.integrations.transformers._modules import PackedExperts
from bitkiln.integrations.transformers._sources import EXPERT, Source

_DIM_OF_STYLE = {"colwise": 0, "rowwise": 1}
_KEY_PROJECTIONS = ("k_proj", "v_proj")


def join_ranks(keywords: dict[str, Any]) -> tuple[int, int]:
    """Takes tp_plan out of the keywords; returns the rank, and the number of ranks."""
    if keywords.get("distributed_config") is not None or keywords.get("tp_size") is not None:
        raise Error("for tensor parallelism, pass tp_plan='auto' alone; it uses every rank")
    tp_plan = keywords.pop("tp_plan", None)
    if tp_plan is None:
        return 0, 1
    if tp_plan != "auto":
        raise Error(f"tp_plan is {tp_plan!r}, but must be 'auto'")
    on_gpu = torch.cuda.is_available() and keywords.get("device_map") != "cpu"
    if not dist.is_initialized() and "RANK" not in os.environ:
        raise Error("tp_plan='auto' needs torchrun, or a process group that is initialised already")
    if on_gpu and keywords.get("device_map") is None:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        keywords["device_map"] = torch.device("cuda", torch.cuda.current_device())
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    return dist.get_rank(), dist.get_world_size()


def _cut_dims(model: Any) -> dict[str, int]:
    """The dimension along which each linear layer is cut, for those that are.

    A block in which the plan does anything else (gathers an output, cuts a fused projection or a
    parameter of its own) stays whole, which is slower and still right.
    """
    styles = {
        name: style
        for name, _ in (*model.named_modules(), *model.named_parameters())
        if (style := (model._tp_plan or {}).get(re.sub(r"\.\d+(?=\.|$)", ".*", name)))
    }
    blocks: dict[str, dict[str, str]] = {}
    for name, style in styles.items():
        # Replicated norms, such as those of each head, need nothing from a forward pass.
        if not style.startswith("replicated"):
            blocks.setdefault(name.rpartition(".")[0], {})[name] = style
    return {
        name: _DIM_OF_STYLE[style]
        for members in blocks.values()
        if set(members.values()) == set(_DIM_OF_STYLE)
        for name, style in members.items()
    }


def _share(size: int, rank: int, ranks: int) -> tuple[int, int]:
    return size * rank // ranks, size * (rank + 1) // ranks


def _key_copies(model: Any, ranks: int) -> int:
    """With fewer key heads than ranks, this many neighbouring ranks have the same one."""
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None) or ranks
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    can_copy = ranks % key_heads == 0 and any(map(_groups_queries, model.modules()))
    for kind, count in (("query", heads), ("key", ranks if can_copy else key_heads)):
        if count % ranks != 0:
            raise Error(f"{ranks} ranks cannot share the model's {count} {kind} heads evenly")
    return ranks // key_heads if can_copy else 1


def _groups_queries(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("num_key_value_groups", *_KEY_PROJECTIONS))


def _place(name: str, rank: int, ranks: int, key_copies: int) -> tuple[int, int]:
    """Which share of a layer the rank has, and of how many."""
    copies = key_copies if name.endswith(_KEY_PROJECTIONS) else 1
    return rank // copies, ranks // copies


def cut_sources(model: Any, sources: list[Source], rank: int, ranks: int) -> list[Source]:
    key_copies = _key_copies(model, ranks)
    dims, modules = _cut_dims(model), dict(model.named_modules())

    parts = collections.Counter(source.name for source in sources)

    def with_cut(source: Source) -> Source:
        dim, step = dims.get(source.name), 1
        expert = EXPERT.fullmatch(source.name)
        if expert and (kind := experts_kind(modules.get(expert["stack"]))):
            if getattr(modules[expert["stack"]], "has_post_expert_norm", False):
                raise Error(f"{expert['stack']}: cannot share experts whose outputs are normalised")
            if expert["role"] == "gate_up_proj" and kind.is_concatenated:
                raise Error(f"{source.stored}: cannot share gate and up that are stored as one")
            dim = int(expert["role"] == "down_proj")
            step = 2 if expert["role"] == "gate_up_proj" else 1  # they alternate
        if dim is None:
            return source
        if dim == 0 and parts[source.name] > 1:
            raise Error(f"{source.name}: cannot share a layer that is stored in parts")
        start, stop = _share(
            source.taken_shape[dim] // step, *_place(source.name, rank, ranks, key_copies)
        )
        return dataclasses.replace(source, cut=(dim, start * step, stop * step))

    cut = [with_cut(source) for source in sources]
    if sources and not any(source.cut for source in cut):
        raise Error(f"{type(model).__name__} has no tensor-parallel plan that bitkiln can follow")
    return cut


def share_model(model: Any, rank: int, ranks: int) -> None:
    """Cuts the layers that are dense, and sums the outputs of all whose inputs are cut."""
    dims, key_copies = _cut_dims(model), _key_copies(model, ranks)
    for name, module in model.named_modules():
        if name in dims and not isinstance(module, Linear):
            _cut_dense(module, dims[name], *_place(name, rank, ranks, key_copies))
        if f"{name}.k_proj" in dims and _groups_queries(module):
            module.num_key_value_groups //= key_copies
        if dims.get(name) == 1 or isinstance(module, PackedExperts):
            module.register_forward_hook(_sum_over_ranks)


def _cut_dense(layer: nn.Linear, dim: int, rank: int, ranks: int) -> None:
    start, stop = _share(layer.weight.shape[dim], rank, ranks)
    layer.weight = nn.Parameter(layer.weight.detach().narrow(dim, start, stop - start).clone())
    layer.out_features, layer.in_features = layer.weight.shape
    if layer.bias is not None and dim == 0:
        layer.bias = nn.Parameter(layer.bias.detach()[start:stop].clone())
    elif start > 0:
        layer.register_parameter("bias", None)


def _refuse_gradient(_gradient: torch.Tensor) -> None:
    raise Error("a model loaded with tp_plan is for inference: its ranks do not share gradients")


def _sum_over_ranks(_module: nn.Module, _inputs: Any, output: torch.Tensor) -> None:
    dist.all_reduce(output.detach())
    if output.requires_grad:
        output.register_hook(_refuse_gradient)
