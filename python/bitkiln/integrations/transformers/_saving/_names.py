"""From the names of a model to those of its checkpoint."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from bitkiln.integrations.transformers._saving._origin import Origin

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_EXPERT_ROLE = re.compile(r"(?<=\d\.)(w[123]|(gate|up|down)_proj)(?=\.\w+$)")


def template_of(name: str) -> str:
    """The name with "#" for the number of each block and expert."""
    return _NUMBER.sub("#", name)


def numbers_in(name: str) -> list[str]:
    return _NUMBER.findall(name)


def with_numbers(name: str, numbers: list[str]) -> str:
    remaining = iter(numbers)
    return _NUMBER.sub(lambda _: next(remaining), name)


def split_at_block(name: str) -> tuple[str, int, str] | None:
    """ "model.layers.3.mlp" is "model.layers.", 3 and ".mlp"."""
    number = _NUMBER.search(name)
    return number and (name[: number.start()], int(number[0]), name[number.end() :])


@dataclasses.dataclass(frozen=True)
class Shift:
    """The move of a block to another place in its list. It applies to either kind of name."""

    old: int
    new: int

    def __call__(self, name: str) -> str | None:
        if self.old == self.new:
            return name
        block = split_at_block(name)
        return f"{block[0]}{self.new}{block[2]}" if block and block[1] == self.old else None

    @staticmethod
    def between(old: str, new: str) -> Shift | None:
        if old == new:
            return Shift(0, 0)
        before, after = split_at_block(old), split_at_block(new)
        if before and after and (before[0], before[2]) == (after[0], after[2]):
            return Shift(before[1], after[1])
        return None


class Names:
    def __init__(self, origin: Origin, prefix: str, model: Any) -> None:
        """`prefix` leads from the model that was loaded to `model`, the part that is saved."""
        self._known, self.prefix = origin.names, prefix
        conversions = get_model_conversion_mapping(model) if prefix else []
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        self._examples = {
            template_of(key): stored
            for key, stored in origin.names.items()
            if numbers_in(key) == numbers_in(stored)
        }
        pairs = [*origin.names.items()]
        pairs += [(min(bundle.members), bundle.tensors[0]) for bundle in origin.bundles]
        blocks = ((split_at_block(key), split_at_block(stored)) for key, stored in pairs)
        # From a list of blocks in the checkpoint to that list in the model.
        self.lists = {stored[0]: own[0] for own, stored in blocks if own and stored}

    def stored(self, key: str) -> str | None:
        """The checkpoint's name for a key, if it has one for this key or its like."""
        if key in self._known:
            return self._known[key]
        if example := self._examples.get(template_of(key)):
            return with_numbers(example, numbers_in(key))
        if key.endswith(".bias") and (module := self.stored_module(key.removesuffix(".bias"))):
            return f"{module}.bias"
        return None

    def stored_module(self, name: str) -> str | None:
        weight = self.stored(f"{name}.weight") or ""
        return weight.removesuffix(".weight") if weight.endswith(".weight") else None

    def within_part(self, stored: str) -> str | None:
        """The name under which a stored tensor or module is saved; None if it is not the part's."""
        if not self.prefix:
            return stored
        block = split_at_block(stored)
        if block is None or not (own := self.lists.get(block[0], "")).startswith(self.prefix):
            return None
        return f"{own.removeprefix(self.prefix)}{block[1]}{block[2]}"

    def saved(self, key: str) -> str:
        """Transformers loads a model's own keys too, so those serve where there is no other."""
        own, stored = key.removeprefix(self.prefix), self.stored(key)
        if stored is None or not self.prefix:
            return stored or own
        # The part's class may not know the names that the whole model's class does.
        name = self.within_part(stored) or own
        loaded = rename_source_key(name, self._renamings, [])[0]
        return name if _EXPERT_ROLE.sub("", loaded) == _EXPERT_ROLE.sub("", own) else own

    def saved_module(self, name: str) -> str:
        return self.saved(f"{name}.weight").removesuffix(".weight")
