"""The names of the files in a model's directory."""

import json
from pathlib import Path

# Each holds a quantization config, which some reader prefers to the one in config.json.
QUANTIZATION_CONFIGS = (
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "quantization_config.json",
)


def indexed_files(index: Path) -> set[str]:
    """The shards that an index names; none if it cannot be read."""
    try:
        return set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()
