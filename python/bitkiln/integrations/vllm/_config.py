"""What vLLM asks of a quantization method before and while it builds a model."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

if TYPE_CHECKING:
    from bitkiln.integrations.vllm._catalog import Catalog

METHOD = "bitkiln"


class BitkilnConfig(QuantizationConfig):  # type: ignore[misc]
    """Holds little but the model's name: the checkpoint's own files say how it is quantized."""

    def __init__(self, declared: dict[str, Any] | None = None) -> None:
        """`declared` is the quantization config as vLLM found it in config.json."""
        super().__init__()
        self._declared = declared or {}
        self._model, self._revision = "", None
        self._has_tied_head = False
        self._catalog: Catalog | None = None
        self._renamings: list[Any] = []

        # vLLM reads these of a compressed-tensors config, to choose the cache and cut its scales.
        is_compressed_tensors = self._declared.get("quant_method") == "compressed-tensors"
        scheme = (is_compressed_tensors and self._declared.get("kv_cache_scheme")) or {}
        is_fp8 = scheme.get("type") == "float" and scheme.get("num_bits") == 8
        self.kv_cache_scheme = scheme if is_fp8 else None
        self.total_num_heads = self._declared.get("total_num_heads")
        self.total_num_kv_heads = self._declared.get("total_num_kv_heads")

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        from vllm.platforms import current_platform

        return [torch.float16, torch.bfloat16, *([torch.float32] * current_platform.is_cpu())]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BitkilnConfig:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return METHOD if user_quant == METHOD else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: Any = None
    ) -> None:
        self._model, self._revision = model_name, revision
        self._has_tied_head = getattr(hf_config, "tie_word_embeddings", False)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._renamings.append(hf_to_vllm_mapper._map_name)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from bitkiln.integrations.vllm._cache_scales import has_quantized_cache
        from bitkiln.integrations.vllm._experts import ExpertsMethod, find_experts
        from bitkiln.integrations.vllm._linear import LinearMethod

        _watch_for_built_models()
        catalog = self._open()
        context = prefix, catalog, get_current_vllm_config()
        if has_quantized_cache(layer):
            return self._cache_method() if self._has_cache_scales else None
        if isinstance(layer, RoutedExperts):
            experts = find_experts(layer, catalog)
            return ExpertsMethod(layer, experts, *context) if experts else None
        is_head = isinstance(layer, ParallelLMHead) and not self._has_tied_head
        if is_head or isinstance(layer, LinearBase):
            modules = catalog.modules_of(prefix, self.packed_modules_mapping)
            if any(modules):
                return LinearMethod(modules, *context)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    @functools.cached_property
    def _has_cache_scales(self) -> bool:
        from bitkiln.integrations.vllm._cache_scales import stored_scales

        checkpoint = self._open().checkpoint
        return bool(self.kv_cache_scheme or (checkpoint and stored_scales(checkpoint)))

    def _cache_method(self) -> Any:
        from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

        if self.kv_cache_scheme:  # which may have a scale for each head
            return compressed_tensors.CompressedTensorsKVCacheMethod(self)
        return BaseKVCacheMethod(self)

    def _open(self) -> Catalog:
        from bitkiln.integrations.vllm._catalog import StoredCatalog
        from bitkiln.integrations.vllm._dummy import DummyCatalog
        from bitkiln.integrations.vllm._method import is_dummy

        if self._catalog is None:
            vllm_config = get_current_vllm_config()
            path, dummy = _locate(self._model, self._revision, vllm_config), is_dummy(vllm_config)
            if dummy and not any(
                f.suffix in (".safetensors", ".gguf") for f in Path(path).iterdir()
            ):
                self._catalog = DummyCatalog(path)
            else:
                self._catalog = StoredCatalog(path, only_outlines=dummy)
        while self._renamings:
            self._catalog.rename(self._renamings.pop(0))
        return self._catalog


def _locate(model: str, revision: str | None, vllm_config: Any) -> str:
    from huggingface_hub import snapshot_download

    if os.path.exists(model):
        return model
    settings = vllm_config.load_config
    return snapshot_download(
        model,
        revision=revision,
        cache_dir=settings.download_dir,
        allow_patterns=["*.json"] + ["*.safetensors"] * (settings.load_format != "dummy"),
        ignore_patterns=settings.ignore_patterns,
    )


@functools.cache
def _watch_for_built_models() -> None:
    """vLLM shows a quantization method each layer, but never the model, whose loading we must see.

    Every loader builds its model with one function, whose last step is wrapped here.
    """
    from vllm.model_executor.model_loader import utils

    record_metadata = utils.record_metadata_for_reloading

    def after_building(model: torch.nn.Module) -> None:
        _adopt(model, get_current_vllm_config())
        record_metadata(model)

    utils.record_metadata_for_reloading = after_building


def _adopt(model: torch.nn.Module, vllm_config: Any) -> None:
    from bitkiln.integrations.vllm._embedding import pack_embeddings
    from bitkiln.integrations.vllm._fusing import fuse_blocks
    from bitkiln.integrations.vllm._loading import attach
    from bitkiln.integrations.vllm._method import PackedMethod

    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    packed = next((method for method in methods if isinstance(method, PackedMethod)), None)
    config, speculative = vllm_config.quant_config, vllm_config.speculative_config
    is_ours = isinstance(config, BitkilnConfig)
    # A draft is built after its target has loaded, under the target's config.
    is_draft = speculative is not None and (not is_ours or config._open().is_loaded)
    if packed is None and (is_draft or not is_ours):
        return

    def locate() -> str:
        settings = vllm_config.model_config
        return _locate(settings.model, settings.revision, vllm_config)

    catalog = packed._catalog if packed else config._open()
    if speculative is None:  # a draft may read its target's embedding as a dense weight
        pack_embeddings(model, catalog, vllm_config)
    if packed is not None:
        fuse_blocks(model, vllm_config)
    attach(model, catalog, vllm_config, locate, is_draft)
