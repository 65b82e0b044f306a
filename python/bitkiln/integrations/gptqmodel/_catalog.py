"""GPTQModel's extensions, and bitkiln's operators for each. This imports no torch."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bitkiln._binding.machine import offer_nvrtc_of_wheels
from bitkiln.integrations.gptqmodel import _builds, _hosts
from bitkiln.jit._extension import Extension
from bitkiln.jit._torch_facts import torch


@dataclass(frozen=True)
class Listed:
    name: str
    operator_names: str  # of bitkiln's own, between spaces
    aliases: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    host: Callable[[], str] = _hosts.any_gpu
    python_part: str = ""  # the module of this package that defines some of the operators
    prebuilt_variable: str = ""  # names a library that GPTQModel will load whatever is defined
    added_with: str = ""  # a module of GPTQModel that older releases lack, as they do this

    @property
    def namespace(self) -> str:
        if self.name == "pack_block_cpu":
            return "gptqmodel"
        return "gptqmodel_floatx" if self.name == "floatx_cpu" else f"gptqmodel_{self.name}"

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(self.operator_names.split())

    def can_stand_in(self) -> bool:
        if self.prebuilt_variable and os.environ.get(self.prebuilt_variable, "").strip():
            return False
        if self.host is not _hosts.any_host and not _hosts.bitkiln_runs_on_every_gpu():
            return False
        # Importing GPTQModel only to ask would take seconds.
        if "gptqmodel" not in sys.modules:
            return True
        if self.added_with and importlib.util.find_spec(self.added_with) is None:
            return True
        return set(self.original().required_ops) <= set(self.operators)

    def original(self) -> Any:
        if self.name == "gptq_block":  # which is not in GPTQModel's registry
            return importlib.import_module(self.added_with)._EXTENSION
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
        importlib.import_module("bitkiln._nn.operators")
        offer_nvrtc_of_wheels()
        with _builds.defining:
            # GPTQModel's own library may have come first, and an older one has fewer operators.
            if len(self._operators.missing()) < len(self.required_ops):
                return
            torch().ops.bitkiln._stand_in_for(self.name)
            if self._python_part:
                part = importlib.import_module(f"{__package__}.{self._python_part}")
                part.define_operators(self.namespace)


_LISTED = (
    Listed("pack_block_cpu", "pack_block_cpu", ("pack_block", "pack"), host=_hosts.any_host),
    Listed(
        "floatx_cpu",
        "dequantize_fp8_cpu dequantize_fp4_cpu",
        ("floatx", "quant_dtype_cpu"),
        host=_hosts.any_host,
    ),
    Listed(
        "awq",
        "gemm_forward gemm_forward_fp32_reduce gemmv2_forward gemv_forward "
        "gemm_fast_forward_prefill gemv_fast_forward_decode dequantize_weights",
    ),
    Listed("qqq", "qqq_gemm"),
    Listed(
        "exllamav2",
        "make_q_matrix gemm_half_q_half",
        ("exllama2", "exllama_v2", "exllamav2_gptq"),
        python_part="_exllamav2",
    ),
    Listed(
        "exllamav2_awq",
        "make_q_matrix_awq gemm_half_q_half_awq",
        ("exllama2_awq", "exllama_v2_awq"),
        python_part="_exllamav2",
    ),
    Listed(
        "exllamav3",
        "had_paley had_paley2 quantize_tiles pack_trellis unpack_trellis pack_signs reconstruct "
        "had_r_128 hgemm bc_linear_exl3_run",
        ("exllama3", "exllama_v3"),
        python_part="_exllamav3",
    ),
    Listed(
        "machete",
        "machete_prepack_B machete_mm machete_supported_schedules",
        ("gptq_machete", "awq_machete"),
        host=_hosts.machete,
        prebuilt_variable="GPTQMODEL_MACHETE_PRECOMPILED_LIBRARY",
    ),
    *(
        Listed(
            f"marlin_{dtype}",
            f"gptq_marlin_gemm_{dtype} gptq_marlin_repack awq_marlin_repack marlin_scratch_sizes",
            groups=("marlin",),
        )
        for dtype in ("fp16", "bf16")
    ),
    Listed(
        "swordfish",
        "swordfish_prepack_B swordfish_mm swordfish_dequant_dense swordfish_moe_mm "
        "swordfish_prefill_mm",
        ("gptq_swordfish", "awq_swordfish"),
        host=_hosts.swordfish,
    ),
    Listed(
        "paroquant",
        "rotate grad_theta launch_config clear_autotune_cache autotune_cache_size",
        ("paroquant_rotation",),
        python_part="_paroquant_operators",
    ),
    Listed(
        "hadamard",
        " ".join(f"fast_hadamard_transform{each}" for each in ("", "_12N", "_20N", "_28N", "_40N")),
        ("fast_hadamard_transform",),
    ),
    Listed(
        "gptq_block",
        "block_update",
        python_part="_gptq_block",
        added_with="gptqmodel.quantization.gptq_cuda",
    ),
    Listed(
        "int4_qzero_group_scaled_cpu",
        "gemm_int4_qzero_group_scaled_cpu_forward pack_gptq_int4 pack_awq_int4 qqq_int4",
        host=_hosts.any_host,
        python_part="_int4_cpu",
        added_with="gptqmodel.nn_modules.qlinear.torch_cpu_avx512",
    ),
)
CATALOG = {listed.name: listed for listed in _LISTED}
