"""Finds the layers whose `weight` a model's own code reads, as Mamba's does with dt_proj.

The answer comes from the source of the model's classes, so it holds for remote code too.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import FunctionType

from torch import nn

# A packed layer's `weight` answers these.
_METADATA = {"dtype", "device", "shape", "size", "ndim", "requires_grad", "is_cuda"}
_INSPECTIONS = {"isinstance", "hasattr"}
# These methods build or edit a model, and are no part of running it.
_NOT_RUN = re.compile(
    r"(^|_)(init\w*|reset|resize|tie|load|prune|from|setstate)(_|$)|embeddings|weight_norm"
    r"|fuse\w*_projections"
)
# torch's encoders read their layers' weights only for a fused kernel, which these flags turn on.
FUSED_ENCODER_FLAGS: dict[type, str] = {
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}


@dataclasses.dataclass(frozen=True)
class _Read:
    path: tuple[str, ...]  # attributes that lead to the layer, without indices
    starts_at_self: bool  # otherwise the path is only the end of the way there
    flags: tuple[str, ...] = ()  # the read happens only if these attributes of self are true

    def applies_to(self, module: nn.Module) -> bool:
        # What only training reads is for fused kernels, which say so if they meet a packed layer.
        flags = (getattr(module, flag, True) for flag in self.flags)
        return "training" not in self.flags and not any(flag is False for flag in flags)

    def reaches(self, descendant: str) -> bool:
        steps = tuple(step for step in descendant.split(".") if not step.isdecimal())
        return self.path == (steps if self.starts_at_self else steps[-len(self.path) :])


def layers_with_read_weights(model: nn.Module) -> set[str]:
    return {
        f"{name}.{descendant}".lstrip(".")
        for name, module in model.named_modules()
        for kind in type(module).__mro__
        if kind not in FUSED_ENCODER_FLAGS or getattr(module, FUSED_ENCODER_FLAGS[kind], True)
        for read in _reads_of_class(kind)
        if read.applies_to(module)
        for descendant, _ in module.named_modules()
        if descendant and read.reaches(descendant)
    }


@functools.cache
def _reads_of_class(kind: type) -> set[_Read]:
    if kind is nn.Module or kind.__module__ == "transformers.modeling_utils":
        return set()
    members = (member for name, member in vars(kind).items() if not _NOT_RUN.search(name))
    functions = (
        inspect.unwrap(function)
        for member in members
        if callable(function := member.fget if isinstance(member, property) else member)
    )
    return {
        read
        for function in functions
        if isinstance(function, FunctionType) and _mentions_weight(function.__code__)
        for read in _reads_of_function(function)
        if read.path
    }


def _mentions_weight(code: object) -> bool:
    return inspect.iscode(code) and (
        "weight" in code.co_names or any(map(_mentions_weight, code.co_consts))
    )


def _reads_of_function(function: FunctionType) -> Iterator[_Read]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        # Without the source, any attribute that the function names may be the one.
        yield from (_Read((name,), False) for name in function.__code__.co_names)
        return
    aliases = _aliases(tree)
    for node, flags in _weight_nodes(tree, ()):
        root, path = _chain(node.value)
        if root == "self":
            yield _Read(path, True, flags)
        else:
            yield _Read(path, False, flags)
            yield from (_Read(start + path, True, flags) for start in aliases.get(root, ()))


def _chain(node: ast.AST) -> tuple[str, tuple[str, ...]]:
    """`a.b[i].c` is "a" and ("b", "c")."""
    if isinstance(node, ast.Subscript):
        return _chain(node.value)
    if isinstance(node, ast.Attribute):
        root, path = _chain(node.value)
        return root, (*path, node.attr)
    return node.id if isinstance(node, ast.Name) else "", ()


def _aliases(tree: ast.AST) -> dict[str, list[tuple[str, ...]]]:
    """The children for which each local name may stand."""
    aliases: dict[str, list[tuple[str, ...]]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Call):
            target, value = node.targets[0], node.value
        elif isinstance(node, (ast.For, ast.comprehension)):
            target, value = node.target, node.iter
        else:
            continue
        paths = [path for root, path in map(_chain, ast.walk(value)) if root == "self"]
        for name in ast.walk(target):
            if isinstance(name, ast.Name):
                aliases.setdefault(name.id, []).extend(paths)
    return aliases


def _weight_nodes(
    node: ast.AST, flags: tuple[str, ...]
) -> Iterator[tuple[ast.Attribute, tuple[str, ...]]]:
    """Each `….weight` whose elements may be needed, with the flags of the `if`s around it."""
    if isinstance(node, ast.Attribute) and node.attr in _METADATA:
        return
    if isinstance(node, ast.Call) and _chain(node.func)[0] in _INSPECTIONS:
        return
    if isinstance(node, ast.Attribute) and node.attr == "weight":
        yield node, flags
    for child in ast.iter_child_nodes(node):
        more = _flags_of(node.test) if isinstance(node, ast.If) and child in node.body else ()
        yield from _weight_nodes(child, flags + more)


def _flags_of(test: ast.expr) -> tuple[str, ...]:
    is_conjunction = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    terms = ast.iter_child_nodes(test) if is_conjunction else [test]
    chains = (_chain(term) for term in terms if isinstance(term, ast.Attribute))
    return tuple(path[0] for root, path in chains if root == "self" and len(path) == 1)
