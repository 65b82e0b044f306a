"""Every stored tensor must be used by vLLM's model, or be known not to change its result."""

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import FormatError
from bitkiln.integrations.vllm._options import Settings
from bitkiln.integrations.vllm._sinks import METADATA

_STORED_NAME = "_bitkiln_stored_name"


class Ledger(TorchFunctionMode):
    """While it is entered, it sees which of the watched tensors are read.

    vLLM's loaders report parameters, not stored tensors, and many skip what they do not know.
    """

    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()
        self.unused: set[str] = set()

    def note(self, name: str, is_used: bool) -> None:
        (self.used if is_used else self.unused).add(name)

    def watch(self, name: str, tensor: torch.Tensor) -> None:
        # Early GPTQ writers gave every layer a bias, of zeros if it had none.
        self.note(name, name.endswith(".bias") and not tensor.any())
        setattr(tensor, _STORED_NAME, name)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function not in METADATA:
            for argument in tree_leaves((arguments, keywords)):
                if isinstance(argument, torch.Tensor) and _STORED_NAME in vars(argument):
                    self.used.add(vars(argument)[_STORED_NAME])
        return function(*arguments, **keywords or {})

    def check(self, checkpoint: Checkpoint, model: Any, vllm_config: Any) -> None:
        parallel, model_config = vllm_config.parallel_config, vllm_config.model_config
        # Other ranks have the other stages and experts. vLLM also runs only some towers of a
        # multimodal model, and takes the head off a model that it pools.
        may_lack_parts = (
            parallel.pipeline_parallel_size > 1
            or parallel.enable_expert_parallel
            or model_config.is_multimodal_model
            or model_config.runner_type != "generate"
        )
        parts_in_use = set(map(_part_of, self.used))
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        allowed = Settings.of(vllm_config).unused_tensors

        def is_excused(name: str) -> bool:
            # A KV-cache scale is noted as unused only where it does change the result.
            listed_as = re.sub(r"(scale|zero_point)$", "weight", name)
            return bool(
                checkpoint._may_stay_unused(listed_as)
                or (may_lack_parts and _part_of(name) not in parts_in_use)
                or is_tied_head(name, vllm_config)
                or (mapper is not None and mapper._map_name(name) is None)
                or (allowed and re.search(allowed, name))
            )

        if left := sorted(name for name in self.unused - self.used if not is_excused(name)):
            others = f" and {len(left) - 1} more tensors" if left[1:] else ""
            raise FormatError(
                f"{checkpoint._path} has {left[0]}{others}, which vLLM's "
                f"{type(model).__name__} does not use, so its results would not be the checkpoint's"
            )


def is_tied_head(name: str, vllm_config: Any) -> bool:
    """Such a head stays the embedding, as it does in vLLM, though a checkpoint may store it."""
    is_tied = getattr(vllm_config.model_config.hf_config, "tie_word_embeddings", False)
    return bool(is_tied) and name.endswith("lm_head.weight")


def _part_of(name: str) -> str:
    """The numbered block or expert that a tensor is in, or else its module."""
    numbered = re.match(r".*\.\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0]
