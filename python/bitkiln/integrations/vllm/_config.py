"""What vLLM asks of a quantization method before and while it builds a model."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

if TYPE_CHECKING:
    from bitkiln.integrations.vllm._catalog import Catalog

METHOD = "bitkiln"


class BitkilnConfig(QuantizationConfig):  # type: ignore[misc]
    """Holds only the model's name: the checkpoint's own files say how it is quantized."""

    def __init__(self) -> None:
        super().__init__()
        self._model, self._revision = "", None
        self._has_tied_head = False
        self._catalog: Catalog | None = None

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
        return cls()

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
        self._open().rename(hf_to_vllm_mapper._map_name)

    def get_cache_scale_mapper(self) -> Any:
        """The default would take EXL2's q_scale for the scale of attention's queries."""
        from vllm.model_executor.models.utils import WeightsMapper

        checkpoint = self._open().checkpoint
        first = checkpoint.modules[0]
        is_exl2 = f"{first}.q_scale_max" in checkpoint._tensor_names(first)
        return WeightsMapper() if is_exl2 else super().get_cache_scale_mapper()

    def get_checkpoint_weight_mapper(self) -> Any:
        """Unlike the default, keeps g_idx. A tied head stays the embedding, as it does in vLLM."""
        from vllm.model_executor.models.utils import WeightsMapper

        has_spare_head = self._has_tied_head and self._open().checkpoint._is_quantized("lm_head")
        return WeightsMapper(orig_to_new_prefix={"lm_head.": None} if has_spare_head else {})

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from bitkiln.integrations.vllm._experts import ExpertsMethod
        from bitkiln.integrations.vllm._linear import LinearMethod

        catalog = self._open()
        if isinstance(layer, RoutedExperts):
            return ExpertsMethod(layer, catalog) if catalog.has_experts(prefix) else None
        is_head = isinstance(layer, ParallelLMHead) and not self._has_tied_head
        if (is_head or isinstance(layer, LinearBase)) and (
            modules := catalog.modules_of(prefix, self.packed_modules_mapping)
        ):
            return LinearMethod(catalog.checkpoint, modules, prefix)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def _open(self) -> Catalog:
        from bitkiln.integrations.vllm._catalog import Catalog

        if self._catalog is None:
            self._catalog = Catalog(self._model if os.path.isdir(self._model) else self._download())
        return self._catalog

    def _download(self) -> str:
        from huggingface_hub import snapshot_download
        from vllm.config import get_current_vllm_config_or_none
        from vllm.config.load import LoadConfig

        current = get_current_vllm_config_or_none()
        settings = current.load_config if current else LoadConfig()
        return snapshot_download(
            self._model,
            revision=self._revision,
            cache_dir=settings.download_dir,
            allow_patterns=["*.safetensors", "*.json"],
            ignore_patterns=settings.ignore_patterns,
        )
