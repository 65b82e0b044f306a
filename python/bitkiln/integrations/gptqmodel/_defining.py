"""For the operators that are written in Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bitkiln._errors import Error


def define(namespace: str, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Each key is a name and its schema."""
    for schema, function in functions.items():
        name, opening, rest = schema.partition("(")
        torch.library.define(f"{namespace}::{name}", opening + rest)
        torch.library.impl(f"{namespace}::{name}", "CompositeExplicitAutograd", function)


def expect(name: str, tensor: torch.Tensor, shape: Sequence[int], *dtypes: torch.dtype) -> None:
    if tensor.shape != tuple(shape) or tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise Error(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but must be {wanted} {list(shape)}"
        )
