"""QuantLinear classes over bitkiln.Linear.

Each extends GPTQModel's plainest class for its format, which declares the checkpoint's tensors.
"""

from typing import Any, ClassVar

import torch
from gptqmodel.models._const import DEVICE, PLATFORM
from gptqmodel.nn_modules.qlinear import BaseQuantLinear
from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
from gptqmodel.nn_modules.qlinear.gemv_awq import AwqGEMVLinear
from gptqmodel.nn_modules.qlinear.gemv_fast_awq import AwqGEMVFastLinear, LLMAwqLinear
from gptqmodel.nn_modules.qlinear.paroquant import ParoLinear
from gptqmodel.nn_modules.qlinear.qqq import QQQTorchLinear
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear

from bitkiln._errors import Error
from bitkiln._nn.linear import Linear
from bitkiln.integrations.gptqmodel._hosts import bitkiln_runs_on_every_gpu

_FLOAT32 = torch.float32


class _Bitkiln(BaseQuantLinear):  # type: ignore[misc]
    portable: ClassVar[Any]  # the class that it extends
    stored: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales")  # but for the bias
    config: ClassVar[dict[str, Any]]
    bias: torch.Tensor | None

    def __init_subclass__(cls) -> None:
        cls.portable = cls.__bases__[-1]
        # GPTQModel does not count inherited declarations.
        for name in dir(cls.portable):
            if name.startswith("SUPPORTS_") and name not in vars(cls):
                setattr(cls, name, getattr(cls.portable, name))
        cls.SUPPORTS_BACKEND_SELECTION = False
        cls.SUPPORTS_DEVICES = [DEVICE.CPU, *([DEVICE.CUDA] if bitkiln_runs_on_every_gpu() else [])]
        cls.SUPPORTS_PLATFORM = [PLATFORM.LINUX]
        cls.SUPPORTS_DTYPES = [torch.float16, torch.bfloat16, torch.float32]

    def post_init(self) -> None:
        """Packs the checkpoint's tensors for their device, and lets them go."""
        BaseQuantLinear.post_init(self)
        if "layer" in self._modules:
            return
        device = self._buffers[self.stored[0]].device
        if device.type == "meta":
            raise Error(
                f"{self.name} is offloaded to disk; load the model with one of GPTQModel's own "
                "backends, or with bitkiln.from_pretrained"
            )
        tensors = self._checkpoint_tensors()
        self.layer = Linear.from_tensors(tensors, self._checkpoint_config(), self.name, device)
        del self.bias
        self.bias = self.layer.bias
        # GPTQModel and PEFT find a layer's device by these names.
        for name in self.stored:
            self.register_buffer(name, tensors[name].new_empty(0), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer: Linear | None = self._modules.get("layer")
        if layer is None:
            raise Error(f"{self.name}: call post_init() once its tensors are loaded")
        if self.online_full_had or self.online_partial_had:
            x = self._apply_rotation_to_input(x)
        if x.dtype is _FLOAT32 and x.is_cuda:  # GPTQModel's own GPU layers round it too
            y = layer.forward(x.half()).float()
        else:
            y = layer.forward(x)
        if self.adapter is not None:
            flat: torch.Tensor = self.adapter.apply(
                x=x.reshape(-1, x.shape[-1]), out=y.view(-1, y.shape[-1])
            )
            y = flat.view(y.shape)
        return y

    def dequantize_weight(
        self, num_itr: int = 1, *, device: Any = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """[in_features, out_features], as GPTQModel has it."""
        return self.layer.dequantize(dtype or torch.float16).T.to(device)

    def optimize(self, *_arguments: Any, **_keywords: Any) -> None:
        """The portable class would compile its own forward pass."""
        self.optimized = True

    def _checkpoint_tensors(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self.stored, "bias")}

    def _checkpoint_config(self) -> dict[str, Any]:
        # GPTQModel's layers read the stored zero points whatever `sym` says.
        layout = {"bits": self.bits, "group_size": self.requested_group_size, "sym": False}
        return {**self.config, **layout}


class BitkilnLinear(_Bitkiln, TorchLinear):  # type: ignore[misc]
    stored = ("qweight", "qzeros", "scales", "g_idx")
    config: ClassVar = {"quant_method": "gptq"}

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        whole_runs = self.in_features % 32 == self.out_features % 32 == 0
        if 32 % self.bits != 0 and (self.pack_dtype != torch.int32 or not whole_runs):
            raise NotImplementedError(f"{self.bits} bits need int32 words and multiples of 32")

    def _checkpoint_config(self) -> dict[str, Any]:
        # REQUIRES_FORMAT_V2 has made the loader put back the 1 that "gptq" takes off zero points.
        return {**super()._checkpoint_config(), "format": "gptq_p" if self.planar else "gptq_v2"}


class BitkilnAwqLinear(_Bitkiln, AwqTorchLinear):  # type: ignore[misc]
    SUPPORTS_BITS: ClassVar = [4]
    config: ClassVar = {"quant_method": "awq", "format": "gemm"}


class BitkilnAwqGemvLinear(_Bitkiln, AwqGEMVLinear):  # type: ignore[misc]
    SUPPORTS_GROUP_SIZE: ClassVar = [-1, 32, 64, 128]
    SUPPORTS_OUT_FEATURES_DIVISIBLE_BY: ClassVar = [1]
    config: ClassVar = {"quant_method": "awq", "format": "gemv"}


class BitkilnAwqGemvFastLinear(_Bitkiln, AwqGEMVFastLinear):  # type: ignore[misc]
    config: ClassVar = {"quant_method": "awq", "format": "gemv_fast"}


class BitkilnLlmAwqLinear(_Bitkiln, LLMAwqLinear):  # type: ignore[misc]
    stored = ("qweight", "scaled_zeros", "scales")
    config: ClassVar = {"quant_method": "awq", "format": "llm-awq"}


class BitkilnParoLinear(_Bitkiln, ParoLinear):  # type: ignore[misc]
    stored = ("qweight", "qzeros", "scales", "pairs", "theta", "channel_scales")
    config: ClassVar = {"quant_method": "paroquant"}


class BitkilnQqqLinear(_Bitkiln, QQQTorchLinear):  # type: ignore[misc]
    stored = ("B", "s_channel", "s_group")
    config: ClassVar = {"quant_method": "qqq"}

    def post_init(self) -> None:
        super().post_init()
        for scratch in ("reduce_buffer", "workspace"):  # megabytes, for the original's kernel
            self.register_buffer(scratch, self.B.new_empty(0), persistent=False)

    def _checkpoint_tensors(self) -> dict[str, Any]:
        # The loader casts every float to the model's type.
        scales = {"s_channel": self.s_channel.float(), "s_group": self.s_group.half()}
        return {**super()._checkpoint_tensors(), **scales}


class BitkilnFp8Linear(_Bitkiln, TorchFP8Linear):  # type: ignore[misc]
    stored = ("weight", "weight_scale_inv")

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.fp8_format == "float8_e8m0fnu":
            raise NotImplementedError("bitkiln takes e8m0 only for scales")

    def _checkpoint_tensors(self) -> dict[str, Any]:
        # The loader casts every float to the model's type.
        return {**super()._checkpoint_tensors(), "weight": self.weight.to(self.fp8_dtype)}

    def _checkpoint_config(self) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "format": self.fp8_format,
            "weight_block_size": self.weight_block_size,
            "weight_scale_semantics": self.weight_scale_semantics,
        }


LAYERS = tuple(_Bitkiln.__subclasses__())
