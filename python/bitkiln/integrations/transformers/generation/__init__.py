"""Makes a loaded model of Transformers run fast: fused blocks, and the loop of generate()."""

from bitkiln.integrations.transformers.generation._explain import explain
from bitkiln.integrations.transformers.generation._fused_blocks import fusable_children
from bitkiln.integrations.transformers.generation._generate import generate
from bitkiln.integrations.transformers.generation._install import install, uninstall
from bitkiln.integrations.transformers.generation._warm import warm_decoder

__all__ = ["explain", "fusable_children", "generate", "install", "uninstall", "warm_decoder"]
