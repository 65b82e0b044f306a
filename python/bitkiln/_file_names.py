"""The names of the files in a model's directory."""

import json
from pathlib import Path

from bitkiln._binding.format_names import config_files


def quantization_configs() -> list[str]:
    """Each holds a quantization config, which some library prefers to the one in config.json."""
    return [*config_files(), "quantization_config.json"]


def indexed_files(index: Path) -> set[str]:
    """The shards that an index names; none if it cannot be read."""
    try:
        return set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()
