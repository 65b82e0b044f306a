"""Loads Transformers' models with bitkiln's layers."""

from bitkiln.integrations.transformers._enabling import enable
from bitkiln.integrations.transformers._entry import from_pretrained

__all__ = ["enable", "from_pretrained"]
