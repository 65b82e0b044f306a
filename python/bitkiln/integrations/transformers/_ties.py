"""Parameters that a model ties together. Packed layers share nothing."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from bitkiln.integrations.transformers._matching import Sources
from bitkiln.integrations.transformers._sources import Source

# More packed copies than this could take more memory than the one dense weight.
_MOST_COPIES = 2


def _holder(key: str) -> str:
    return key.rpartition(".")[0]


class Ties:
    def __init__(
        self, model: Any, modules: Mapping[str, Any], stored: Collection[str], kept: Collection[str]
    ) -> None:
        """`stored` are the parameters that the checkpoint has; `kept` modules stay dense anyway."""
        ties: dict[str, str] = model.all_tied_weights_keys

        def is_copy(target: str, source: str) -> bool:
            own = (n for n, _ in modules[target].named_parameters(recurse=False))
            return (
                type(modules[target]) is type(modules[source])
                and target not in kept
                and all(ties.get(f"{target}.{leaf}") == f"{source}.{leaf}" for leaf in own)
            )

        self._copies: dict[str, set[str]] = collections.defaultdict(set)
        self.kept: set[str] = set()  # the modules that need their tie
        for target, source in ties.items():
            pair = _holder(target), _holder(source)
            if target not in stored and is_copy(*pair):
                self._copies[pair[1]].add(pair[0])
            elif not all(key in stored and key.endswith(".weight") for key in (target, source)):
                self.kept.update(pair)
        self.kept.update(name for name, more in self._copies.items() if len(more) > _MOST_COPIES)

    def copies_of(self, packed: Mapping[str, Sources]) -> list[Source]:
        """For the modules that are tied to packed ones in all their parameters."""
        return [
            dataclasses.replace(source, name=copy + source.name.removeprefix(_holder(key)))
            for found in packed.values()
            for key, sources in found.items()
            for copy in sorted(self._copies.get(_holder(key), ()))
            for source in sources
        ]


def untie(model: Any, replaced: Collection[str]) -> None:
    """Forgets the ties of modules that are packed."""
    ties = model.all_tied_weights_keys
    undone = [pair[0] for pair in ties.items() if any(_holder(key) in replaced for key in pair)]
    for target in undone:
        del ties[target]
    # Where other ties remain, the flag still stands for them, and may scale the head's input too.
    if undone and not ties:
        for config in (model.config, model.config.get_text_config(decoder=True)):
            config.tie_word_embeddings = False
