"""Describes a model of a known family to the native decoder, or says what stands in the way."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from bitkiln._binding import decoder as native
from bitkiln._nn.embedding import Embedding, TiedEmbedding
from bitkiln._nn.experts import Experts
from bitkiln._nn.fusion import FusedPart, Group
from bitkiln._nn.linear import Linear
from bitkiln._nn.mixed_experts import MixedExperts
from bitkiln.integrations.transformers._modules import PackedExperts
from bitkiln.integrations.transformers.generation._caches import EVERY_SLOT, RECURRENT_STATE
from bitkiln.integrations.transformers.generation._families import (
    ACTIVATIONS,
    FAMILIES,
    HEADS,
    KNOWN_SETTINGS,
    Family,
)
from bitkiln.integrations.transformers.generation._fused_blocks import original_class
from bitkiln.integrations.transformers.generation._request import Unserved
from bitkiln.integrations.transformers.generation._rotary import Rotary

_PLAIN_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")


@dataclasses.dataclass(frozen=True)
class Description:
    model: native.Model
    rotary: Rotary
    vocabulary: int
    # The only copies among the tensors: a fused layer's bias is joined from those of its parts.
    joined_biases: list[tuple[Group, torch.Tensor]]

    @property
    def needed_slots(self) -> list[int]:
        """What each block needs its cache to keep."""
        mixers = (block.mixer.body for block in self.model.blocks)
        return [m.window if isinstance(m, native.Attention) else RECURRENT_STATE for m in mixers]

    def refresh(self) -> None:
        for group, joined in self.joined_biases:
            joined.copy_(group.bias())  # type: ignore[arg-type]


def describe(model: Any) -> Description:
    head = HEADS.get(type(model).__name__)
    stack: Any = None if head is None else model.get_submodule(head.stack)
    family = FAMILIES.get(type(stack).__name__)
    if head is None or family is None:
        raise Unserved(f"{type(stack or model).__name__} is not in the table of families")
    reader = _Reader(model, stack, family)
    config = reader.config
    _check_settings(config)
    reader.expect(stack, "Model", "embed_tokens", "layers", "norm", "rotary_emb")
    layers = stack.layers[: config.num_hidden_layers]
    embedding, scale = reader.embedding(stack.embed_tokens)
    described = native.Model(
        embedding,
        tuple(reader.block(layer, index) for index, layer in enumerate(layers)),
        reader.norm(stack.norm),
        reader.matrix(model.lm_head),
        embedding_scale=scale * (stack.embedding_multiplier if family.multipliers else 1.0),
        logit_scale=1 / config.logits_scaling if head.divides_logits else 1.0,
        logit_cap=(config.final_logit_softcapping or 0.0) if head.caps_logits else 0.0,
    )
    reader.expect(stack.rotary_emb, "RotaryEmbedding")
    rotary = Rotary(stack.rotary_emb, family, reader.rotary_types)
    return Description(described, rotary, model.lm_head.out_features, reader.joined_biases)


def _check_settings(config: Any) -> None:
    general = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    for field in dataclasses.fields(config):
        is_known = field.name in KNOWN_SETTINGS or field.name in general
        if not is_known and getattr(config, field.name) != field.default:
            raise Unserved(f"the config's {field.name} is not known to the native decoder")
    if config._attn_implementation not in _PLAIN_ATTENTION:
        raise Unserved(f"the model's attention is {config._attn_implementation}")


class _Reader:
    def __init__(self, model: nn.Module, stack: Any, family: Family) -> None:
        self.config, self.joined_biases = stack.config, list[tuple[Group, torch.Tensor]]()
        self._model, self._family, self._source = model, family, type(stack).__module__
        self.rotary_types = sorted(set(self.config.layer_types)) if family.rotary_by_type else []

    def _refusal(self, module: nn.Module, predicate: str) -> Unserved:
        names = (name for name, each in self._model.named_modules() if each is module)
        return Unserved(f"{next(names, type(module).__name__)} {predicate}")

    def _wrong_class(self, module: nn.Module) -> Unserved:
        kind = original_class(module)
        return self._refusal(module, f"is a {kind.__module__}.{kind.__name__}")

    def expect(self, module: Any, role: str, *children: str) -> None:
        """The module must be the family's own class for this role, with just these children."""
        kind = original_class(module)
        if kind.__module__ != self._source or not kind.__name__.endswith(role):
            raise self._wrong_class(module)
        if module.training:
            raise self._refusal(module, "is in training mode")
        # Outside training, dropout does nothing.
        present = {
            name
            for name, child in module._modules.items()
            if type(child) is not nn.Dropout or child.training
        }
        if unusual := present ^ set(children):
            raise self._refusal(module, f"differs from its family in {min(unusual)}")

    def _borrow(self, module: nn.Module, tensor: Any) -> Any:
        """An alias, which keeps the memory even if the module is given another tensor."""
        if tensor is not None and type(tensor) not in (torch.Tensor, nn.Parameter):
            raise self._refusal(module, f"holds a {type(tensor).__name__}")
        return None if tensor is None else tensor.data

    # Matrices.

    def _packed(self, layer: Any, bias: torch.Tensor | None) -> native.Matrix:
        if layer._options.batch_invariant:
            raise Unserved("the layers are batch invariant, and the native decoder is not")
        is_misplaced = layer._device.type not in (layer._type.device_type, "meta")
        if layer._offloaded_from is not None or is_misplaced:
            raise self._refusal(layer, "is offloaded")
        return native.Matrix(layer._packed.data, layer._type.id, self._borrow(layer, bias))

    def _dense(self, module: Any) -> native.Matrix:
        weight, bias = module.weight, getattr(module, "bias", None)
        return native.Matrix(self._borrow(module, weight), None, self._borrow(module, bias))

    def matrix(self, layer: Any) -> native.Matrix:
        if type(layer) in (Linear, Experts):
            return self._packed(layer, layer.bias)
        if type(layer) is FusedPart:
            raise self._refusal(layer, "is apart from the layers that it was fused with")
        if type(layer) is not nn.Linear:
            raise self._wrong_class(layer)
        return self._dense(layer)

    def _stacks(self, layer: Any) -> native.Matrix | native.MixedStacks:
        if type(layer) is not MixedExperts:
            return self.matrix(layer)
        stacks = tuple(map(self.matrix, layer.stacks))
        return native.MixedStacks(stacks, self._borrow(layer, layer.places))

    def _side_by_side(self, block: nn.Module, *names: str) -> tuple[native.Matrix, ...]:
        layers = [block.get_submodule(name) for name in names]
        # An adapter is the likeliest obstacle, and the most useful one to name.
        for layer in layers:
            if type(layer) not in (FusedPart, Linear, nn.Linear):
                raise self._wrong_class(layer)
        group = Group.leading(layers)
        if group is None:
            return tuple(map(self.matrix, layers))
        if (bias := group.bias()) is not None:
            self.joined_biases.append((group, bias))
        rest = layers[len(group.parts) :]
        return self._packed(layers[0], bias), *map(self.matrix, rest)

    def embedding(self, module: Any) -> tuple[torch.Tensor | native.PackedEmbedding, float]:
        if type(module) in (Embedding, TiedEmbedding):
            matrix, shape = self._packed(module._holder, None), module.weight.shape
            packed = native.PackedEmbedding(matrix, module.like.dtype, shape)
            return packed, module._rounded_scale().item()
        scale = 1.0
        if type(module) is not nn.Embedding:
            self.expect(module, "ScaledWordEmbedding")
            factor = module.embed_scale.to(module.weight.dtype)
            scale = module.scalar_embed_scale if factor.is_meta else factor.item()
        if module.max_norm is not None:
            raise self._refusal(module, "has a max_norm")
        return self._borrow(module, module.weight), scale

    def norm(self, module: Any) -> native.Norm:
        self.expect(module, "RMSNorm")
        offset = self._family.norm_offset
        epsilon = module.eps if offset else module.variance_epsilon
        return native.Norm(self._borrow(module, module.weight), epsilon, offset)

    # Blocks.

    def block(self, layer: Any, index: int) -> native.Block:
        is_recurrent = "linear_attn" in layer._modules
        norms = ["input_layernorm", "post_attention_layernorm"]
        if self._family.norms_after:
            norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        mixer_name = "linear_attn" if is_recurrent else "self_attn"
        self.expect(layer, "DecoderLayer", mixer_name, "mlp", *norms)
        module = layer.get_submodule(mixer_name)
        if getattr(module, "layer_idx", index) != index:
            raise self._refusal(module, f"uses the cache of layer {module.layer_idx}")
        mixer = self._delta_rule(module) if is_recurrent else self._attention(module, index)
        mlp = self._mixture(layer.mlp) if "experts" in layer.mlp._modules else self._mlp(layer.mlp)
        first, second, *others = (self.norm(layer.get_submodule(name)) for name in norms)
        if others:
            return native.Block(
                native.Branch(first, mixer, second), native.Branch(others[0], mlp, others[1])
            )
        scale = layer.residual_multiplier if self._family.multipliers else 1.0
        return native.Block(
            native.Branch(first, mixer, scale=scale), native.Branch(second, mlp, scale=scale)
        )

    def _window(self, index: int) -> int:
        config, windows = self.config, self._family.windows
        layer_type = config.layer_types[index] if windows == "by type" else "full_attention"
        if layer_type not in ("full_attention", "sliding_attention"):
            raise Unserved(f"the config has a layer of type {layer_type}")
        slides = windows == "all" or layer_type == "sliding_attention"
        return (config.sliding_window or EVERY_SLOT) if slides else EVERY_SLOT

    def _attention(self, module: Any, index: int) -> native.Attention:
        family, config = self._family, self.config
        inputs = ("qkv_proj",) if family.joined_projections else ("q_proj", "k_proj", "v_proj")
        head_norms = ("q_norm", "k_norm") if family.head_norms else ()
        self.expect(module, "Attention", *inputs, "o_proj", *head_norms)
        matrices, output = self._side_by_side(module, *inputs), self.matrix(module.o_proj)
        heads = module.o_proj.in_features // module.head_dim
        # Where Transformers allows sdpa for such a model, sdpa leaves the cap out.
        is_capped = family.caps_attention and config._attn_implementation != "sdpa"
        return native.Attention(
            matrices,
            output,
            heads,
            heads // module.num_key_value_groups,
            module.head_dim,
            module.scaling,
            rotary=self.rotary_types.index(config.layer_types[index]) if self.rotary_types else 0,
            window=self._window(index),
            soft_cap=(module.attn_logit_softcapping or 0.0) if is_capped else 0.0,
            sinks=self._borrow(module, module.sinks) if family.sinks else None,
            query_norm=self.norm(module.q_norm) if head_norms else None,
            key_norm=self.norm(module.k_norm) if head_norms else None,
            gated=family.gated_attention,
        )

    def _delta_rule(self, module: Any) -> native.DeltaRule:
        inputs = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        self.expect(module, "GatedDeltaNet", *inputs, "out_proj", "conv1d", "norm")
        self.expect(module.norm, "RMSNormGated")
        convolution, norm = module.conv1d, module.norm
        if type(convolution) is not nn.Conv1d or convolution.bias is not None:
            raise self._refusal(convolution, "is not a plain convolution without a bias")
        if other := {module.activation, norm.activation} - {"silu", "swish"}:
            raise self._refusal(module, f"has the activation {other.pop()}")
        matrices = self._side_by_side(module, *inputs)
        # The model zeroes these layers' inputs at padding, and the decoder their outputs.
        if any(matrix.bias is not None for matrix in matrices):
            raise self._refusal(module, "has projections with a bias")
        return native.DeltaRule(
            matrices,
            self.matrix(module.out_proj),
            module.num_k_heads,
            module.num_v_heads,
            module.head_k_dim,
            module.head_v_dim,
            self._borrow(convolution, convolution.weight),
            self._borrow(module, module.A_log),
            self._borrow(module, module.dt_bias),
            native.Norm(self._borrow(norm, norm.weight), norm.variance_epsilon),
        )

    def _activation(self, module: Any) -> str:
        if type(module).__name__ not in ACTIVATIONS:
            raise self._wrong_class(module)
        return ACTIVATIONS[type(module).__name__]

    def _mlp(self, module: Any) -> native.Mlp:
        is_joined = self._family.joined_projections
        inputs = ("gate_up_proj",) if is_joined else ("gate_proj", "up_proj")
        activation = "activation_fn" if is_joined else "act_fn"
        self.expect(module, "MLP", *inputs, "down_proj", activation)
        return native.Mlp(
            self._side_by_side(module, *inputs),
            self.matrix(module.down_proj),
            self._activation(getattr(module, activation)),
        )

    def _experts(self, module: Any) -> native.Mlp:
        if type(module) is not PackedExperts:
            raise self._refusal(module, "is not a stack of quantized experts")
        original = module.activation
        inputs, output = tuple(map(self._stacks, module.inner)), self._stacks(module.down)
        if type(original).__module__ != self._source or "_apply_gate" in vars(original):
            raise self._refusal(module, "has an activation that is not its family's")
        if not self._family.clamped_experts:
            return native.Mlp(inputs, output, self._activation(original.act_fn))
        # Gates and ups that the checkpoint stores apart are packed one after the other.
        alternates = not module._interleaves
        return native.Mlp(
            inputs, output, "clamped_swiglu", original.alpha, original.limit, alternates
        )

    def _mixture(self, module: Any) -> native.Mixture:
        family = self._family
        shared = ("shared_expert", "shared_expert_gate") if family.shared_expert else ()
        role = "MLP" if family.clamped_experts else "SparseMoeBlock"
        self.expect(module, role, family.router, "experts", *shared)
        router = getattr(module, family.router)
        self.expect(router, "TopKRouter")
        return native.Mixture(
            self._dense(router),
            router.top_k,
            bool(getattr(router, "norm_topk_prob", True)),
            self._experts(module.experts),
            self._mlp(module.shared_expert) if shared else None,
            self.matrix(module.shared_expert_gate) if shared else None,
        )
