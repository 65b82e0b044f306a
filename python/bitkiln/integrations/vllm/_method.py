"""What the methods of linear layers and of experts have in common."""

from typing import Any

import torch

from bitkiln._binding.views import usable_device
from bitkiln.integrations.vllm._catalog import Catalog
from bitkiln.integrations.vllm._options import OptionChooser, Settings


def is_dummy(vllm_config: Any) -> bool:
    return bool(vllm_config.load_config.load_format == "dummy")


class PackedMethod:
    """It must not refer to its layer, which vLLM's records for reloading would then keep alive."""

    def __init__(self, name: str, catalog: Catalog, vllm_config: Any) -> None:
        self._name, self._catalog, self._is_dummy = name, catalog, is_dummy(vllm_config)
        self._device: torch.device = usable_device(
            vllm_config.load_config.device or vllm_config.device_config.device
        )
        self._options_for = OptionChooser(catalog.config, Settings.of(vllm_config), self._device)

    def check_nothing_is_pending(self) -> None:
        """Refuses, and forgets, weights that still wait for the rest of their layer."""
        raise NotImplementedError
