"""The quantized embeddings of GGUF and MLX, and the heads that are tied to them."""

from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from bitkiln._nn.embedding import can_be_packed
from bitkiln._nn.operators import look_up
from bitkiln.integrations.vllm._catalog import Catalog
from bitkiln.integrations.vllm._linear import LinearMethod


class EmbeddingMethod(LinearMethod):
    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        (part,) = layer.packed_parts
        like = ids.new_empty(0, dtype=self._dtype)
        rows: torch.Tensor = look_up(ids, part._packed, like, part._type.id)
        return rows


def pack_embeddings(model: Any, catalog: Catalog, vllm_config: Any) -> None:
    """Many models ask no quantization method about their embedding, and some not about their head,
    so this follows the building."""
    checkpoint = catalog.checkpoint
    if checkpoint is None or catalog.config.get("quant_method") not in ("gguf", "mlx"):
        return
    rename = getattr(getattr(model, "hf_to_vllm_mapper", None), "_map_name", str)
    modules = {rename(f"{m}.weight"): m for m in checkpoint.modules if ".layers." not in m}
    tables = {n: m for n, m in model.named_modules() if isinstance(m, VocabParallelEmbedding)}
    for name, layer in tables.items():
        module = modules.get(f"{name}.weight")
        if module is None or isinstance(layer.quant_method, LinearMethod):
            continue
        users = [other for other in tables.values() if other.weight is layer.weight]
        is_plain = layer.num_added_embeddings == 0 and layer.num_org_embeddings_per_partition > 0
        if users[0] is not layer or not is_plain:
            continue
        if can_be_packed(checkpoint._read(module, without_codes=True)):
            method = EmbeddingMethod([module], name, catalog, vllm_config)
            method.create_weights(layer)
            for user in users:
                user.quant_method, user.weight = method, layer.weight
                user.use_fused_embedding = False
