"""Loads Transformers' models with bitkiln's layers."""

from bitkiln.integrations.transformers._entry import enable, from_pretrained

__all__ = ["enable", "from_pretrained"]
