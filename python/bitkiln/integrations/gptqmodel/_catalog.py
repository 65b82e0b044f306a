"""GPTQModel's extensions, and which of them bitkiln has operators for. This imports no torch."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bitkiln.integrations.gptqmodel import _builds, _hosts
from bitkiln.jit._extension import Extension
from bitkiln.jit._torch_facts import torch


@dataclass(frozen=True)
class Listed:
    name: str
    namespace: str
    aliases: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    host: Callable[[], str] = _hosts.any_gpu
    operators: tuple[str, ...] = ()  # bitkiln's own
    python_part: str = ""  # the module of this package that defines some of them

    def can_stand_in(self) -> bool:
        if not self.operators:
            return False
        if self.host is not _hosts.any_host and not _hosts.bitkiln_runs_on_every_gpu():
            return False
        # Importing GPTQModel only to ask would take seconds.
        return "gptqmodel" not in sys.modules or (
            set(self.original().required_ops) <= set(self.operators)
        )

    def original(self) -> Any:
        return importlib.import_module("gptqmodel.extension")._extension_for_name(self.name)

    def extension(self) -> Extension:
        return StandIn(self) if self.can_stand_in() else _builds.extension_for(self.original())

    def why_unsupported(self) -> str:
        if reason := self.host():
            return reason
        if self.can_stand_in() or importlib.util.find_spec("gptqmodel"):
            return ""
        return "it is built from GPTQModel's sources, and GPTQModel is not installed"

    def is_supported(self) -> bool:
        return not self.why_unsupported()


class StandIn(Extension):
    """Loading it defines bitkiln's operators under GPTQModel's names."""

    def __init__(self, listed: Listed) -> None:
        super().__init__(
            name=listed.name, namespace=listed.namespace, required_ops=listed.operators, sources=()
        )
        self._python_part = listed.python_part

    def _build_and_load(self, rebuild: bool) -> None:
        importlib.import_module("bitkiln._operators")
        with _builds.defining:
            # GPTQModel's own library may have come first, and an older one has fewer operators.
            if len(self._operators.missing()) < len(self.required_ops):
                return
            getattr(torch().ops.bitkiln, f"_stand_in_for_{self.name}")()
            if self._python_part:
                part = importlib.import_module(f"{__package__}.{self._python_part}")
                part.define_operators(self.namespace)


_LISTED = (
    Listed(
        "pack_block_cpu",
        "gptqmodel",
        ("pack_block", "pack"),
        host=_hosts.any_host,
        operators=("pack_block_cpu",),
    ),
    Listed(
        "floatx_cpu",
        "gptqmodel_floatx",
        ("floatx", "quant_dtype_cpu"),
        host=_hosts.any_host,
        operators=("dequantize_fp8_cpu", "dequantize_fp4_cpu"),
    ),
    Listed("awq", "gptqmodel_awq"),
    Listed("qqq", "gptqmodel_qqq"),
    Listed(
        "exllamav2",
        "gptqmodel_exllamav2",
        ("exllama2", "exllama_v2", "exllamav2_gptq"),
        operators=("make_q_matrix", "gemm_half_q_half"),
        python_part="_exllamav2",
    ),
    Listed(
        "exllamav2_awq",
        "gptqmodel_exllamav2_awq",
        ("exllama2_awq", "exllama_v2_awq"),
        operators=("make_q_matrix_awq", "gemm_half_q_half_awq"),
        python_part="_exllamav2",
    ),
    Listed("exllamav3", "gptqmodel_exllamav3", ("exllama3", "exllama_v3")),
    Listed("machete", "gptqmodel_machete", ("gptq_machete", "awq_machete"), host=_hosts.machete),
    Listed("marlin_fp16", "gptqmodel_marlin_fp16", groups=("marlin",)),
    Listed("marlin_bf16", "gptqmodel_marlin_bf16", groups=("marlin",)),
    Listed(
        "swordfish",
        "gptqmodel_swordfish",
        ("gptq_swordfish", "awq_swordfish"),
        host=_hosts.swordfish,
    ),
    Listed("paroquant", "gptqmodel_paroquant", ("paroquant_rotation",)),
    Listed("hadamard", "gptqmodel_hadamard", ("fast_hadamard_transform",)),
)
CATALOG = {listed.name: listed for listed in _LISTED}
