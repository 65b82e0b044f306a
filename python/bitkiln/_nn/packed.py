from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

import torch
from torch import is_autocast_enabled, nn
from torch.compiler import is_compiling

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.views import usable_device
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error, FormatError, naming
from bitkiln._layout import Options
from bitkiln._nn.peft_copies import is_copied_for_training
from bitkiln._nn.placeholder import refusal

_PICKLE_VERSION = 1

# An attribute of a packed tensor that a call has read, so that nothing still in flight writes it
# and kernels may fetch it early. Every copy of the tensor starts without it.
WAS_READ = "_bitkiln_was_read"

Self = TypeVar("Self", bound="PackedModule")


def wait_for(tensor: torch.Tensor) -> torch.Tensor:
    """Ends a GPU's writing, since compiled graphs take the weights for settled from the start."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


def finished_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return wait_for(tensor.to(device, copy=True))


class PackedModule(nn.Module):
    """Moves, saves and copies a module that holds one or more weights in a packed tensor.

    The packed layout may change with any release, so only the weights are ever stored.
    """

    _is_hf_initialized = True  # keeps Transformers from drawing a random weight

    in_features: int
    out_features: int
    _packed: torch.Tensor
    bias: nn.Parameter | None
    _type: LayerType
    _options: Options
    _name: str
    _dtype: torch.dtype  # only for show, and as explain's default: any input dtype works
    _offloaded_from: torch.device | None  # the GPU to which each call copies the packed tensor

    def _state_keys(self) -> list[str]:
        """One for each weight."""
        raise NotImplementedError

    def _weights(self) -> Iterator[Weight]:
        """Unpacks each weight, without its bias."""
        raise NotImplementedError

    def _packing(
        self, weights: Iterable[Weight], device_type: str, storage: torch.device
    ) -> tuple[LayerType, torch.Tensor]:
        """The inverse of _weights(), for kernels of `device_type`, in a tensor on `storage`."""
        raise NotImplementedError

    def prepare(self, dtype: torch.dtype) -> None:
        """Compiles now what any number of rows will need; otherwise it is done on first use."""
        self._follow_packed_tensor()
        with naming(self._name):
            self._type.prepare(dtype, self._device, routed=self._packed.ndim == 2)

    @property
    def nbytes(self) -> int:
        """All that the module holds, packed."""
        return self._packed.nbytes + (0 if self.bias is None else self.bias.nbytes)

    @property
    def _weight_count(self) -> int:
        """The parameters that a dense module would have in place of the packed tensor."""
        return len(self._state_keys()) * self.out_features * self.in_features

    def __setattr__(self, name: str, value: Any) -> None:
        # torch.func.functional_call sets whatever keys a state has, and no call would read these.
        if name == "weight" or name.startswith("quantized_weight"):
            with naming(self._name):
                raise refusal("replace")
        super().__setattr__(name, value)

    # Making and moving.

    def _start(
        self, options: Options, name: str, dtype: torch.dtype, offload: torch.device | None = None
    ) -> None:
        nn.Module.__init__(self)
        self._options, self._name, self._dtype = options, name, dtype
        self._offloaded_from = offload
        self.register_buffer("_packed", None, persistent=False)
        self.register_parameter("bias", None)

    @property
    def _device(self) -> torch.device:
        return self._offloaded_from or self._packed.device

    def _pack(self, weights: Iterable[Weight], device: torch.device) -> None:
        storage = device if self._offloaded_from is None else torch.device("cpu")
        with naming(self._name), torch.inference_mode(False):
            self._hold(*self._packing(weights, device.type, storage))

    def _repack(self, device: torch.device) -> None:
        self._pack(self._weights(), device)

    def _hold(self, layer_type: LayerType, packed: torch.Tensor) -> None:
        self._type, self._packed = layer_type, wait_for(packed)
        self.in_features, self.out_features = layer_type.in_features, layer_type.out_features

    def _set_bias(self, bias: torch.Tensor | None) -> None:
        if bias is not None:
            with torch.inference_mode(False):
                self.bias = nn.Parameter(finished_copy(bias, self._device), requires_grad=False)

    def _follow_packed_tensor(self) -> None:
        """Repacks if something has moved the tensor by itself, as accelerate's hooks do."""
        if self._device.type not in (self._type.device_type, "meta"):
            self._repack(usable_device(self._device))

    def _apply(
        self: Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> Self:
        # `fn` may neither cast the packed bytes nor move them to another kind of device, so a probe
        # finds out what it does.
        probe = fn(torch.zeros(1, dtype=self._dtype, device=self._device))
        if probe.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise Error(f"{self._name}: cannot compute in {probe.dtype}")
        if probe.device != self._device:
            self._move(probe.device if probe.is_meta else usable_device(probe.device))
        self._dtype = probe.dtype
        packed, self._buffers["_packed"] = self._buffers["_packed"], None
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers["_packed"] = packed
        if packed is not None and probe.is_cpu and probe.is_shared():
            packed.share_memory_()
        return self

    def _move(self, device: torch.device) -> None:
        self._offloaded_from = None
        if self._packed.is_meta:  # to_empty(); unlike garbage, zeros index nothing out of bounds
            self._packed = torch.zeros_like(self._packed, device=device)
        elif device.type in (self._type.device_type, "meta"):
            self._packed = finished_copy(self._packed, device)
        else:
            self._repack(device)

    # Calling.

    def _call_packed(
        self, run: Callable[..., torch.Tensor], x: torch.Tensor, *rest: Any
    ) -> torch.Tensor:
        """run(x, *rest, settled), with x in autocast's type and any failure under this name."""
        if is_compiling() or torch._C._is_tracing():
            resident = self._offloaded_from is None and not hasattr(self, "_hf_hook")
            return run(self._autocast(x), *rest, resident)
        self._follow_packed_tensor()
        with naming(self._name, RuntimeError):
            if not isinstance(x, torch.Tensor):
                raise Error(f"x is a {type(x).__name__}, not a torch.Tensor")
            if x.device != self._device:
                raise Error(f"x is on {x.device}, but the layer is on {self._device}")
            y = run(self._autocast(x), *rest, hasattr(self._packed, WAS_READ))
        if self._offloaded_from is None and type(y) is torch.Tensor and y.numel() > 0:
            setattr(self._packed, WAS_READ, True)
        return y

    def _autocast(self, x: torch.Tensor) -> torch.Tensor:
        if is_autocast_enabled(self._type.device_type) and x.is_floating_point():
            return x.to(torch.get_autocast_dtype(self._type.device_type))
        return x

    # Saving and copying.

    def _saved_weights(self) -> dict[str, torch.Tensor]:
        keys = self._state_keys()
        if self._device.type == "meta":
            return dict.fromkeys(keys, torch.empty(0, dtype=torch.uint8, device="meta"))
        return {key: weight.saved() for key, weight in zip(keys, self._weights(), strict=True)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: saved for key, saved in self._saved_weights().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *other_lists: Any,
    ) -> None:
        keys = [prefix + key for key in self._state_keys()]
        absent = [key for key in keys if key not in state_dict]
        if not absent:
            self._load_weights(self._checked_weight(key, state_dict[key]) for key in keys)
        elif len(absent) < len(keys):
            raise FormatError(
                f"{self._name}: the state has some of its weights, but no {absent[0]}"
            )
        elif strict:
            missing_keys.extend(absent)
        ours = set(keys)
        rest = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, *other_lists
        )

    def _checked_weight(self, key: str, saved: torch.Tensor) -> Weight:
        with naming(key):
            weight = Weight.from_saved(saved)
            if weight.shape != (wanted := (self.out_features, self.in_features)):
                raise FormatError(f"the saved weight is {weight.shape}, but the layer is {wanted}")
        return weight

    def _load_weights(self, weights: Iterable[Weight]) -> None:
        if self._packed.is_meta:
            self._pack(weights, torch.device("cpu"))
            return
        with torch.inference_mode(False):
            layer_type, packed = self._packing(weights, self._device.type, self._packed.device)
        if layer_type != self._type:
            self._hold(layer_type, packed)
        elif not torch.equal(packed, self._packed):
            # In place, as nn.Linear does it, so that captured graphs see the new weight.
            wait_for(self._packed.copy_(packed))
            vars(self._packed).pop(WAS_READ, None)

    def __getstate__(self) -> dict[str, Any]:
        if self._device.type == "meta":
            raise Error(f"{self._name}: a layer on the meta device has no weight to pickle")
        state = {
            "version": _PICKLE_VERSION,
            "weights": list(self._saved_weights().values()),
            "bias": self.bias,
            "probe": torch.zeros(1, dtype=self._dtype, device=self._device),  # obeys map_location
            "options": dataclasses.asdict(self._options),
            "name": self._name,
            "training": self.training,
            "additions": self._additions(),
        }
        if (starting_process := get_spawning_popen()) is not None:
            self._share_with(starting_process, state)
        return state

    def _additions(self) -> dict[str, Any]:
        """The hooks, attributes, tensors and children that others have given the module."""
        # Accelerate's hook replaces `forward`, for a placement that a pickle does not keep.
        own = {"in_features", "out_features", "training", "bias", "_packed"}
        own |= {"forward"} if hasattr(self, "_hf_hook") else set()
        blank = vars(nn.Module())
        additions = {}
        for name, value in vars(self).items():
            if name in ("_parameters", "_buffers"):
                value = {key: tensor for key, tensor in value.items() if key not in own}
            is_new = value != blank[name] if name in blank else not name.startswith("_")
            if is_new and name not in own:
                additions[name] = value
        return additions

    def _share_with(self, starting_process: Any, state: dict[str, Any]) -> None:
        """torch hands each tensor to a spawned process as the descriptor of shared memory."""
        weights = state["weights"]
        state["weights"] = torch.cat(weights).split([len(saved) for saved in weights])
        state["probe"] = state["probe"][:0].clone()  # an empty tensor takes no descriptor
        if self._packed is not None and self._packed.is_cpu and self._packed.is_shared():
            state["shared"] = self._type.id, self._packed
        # A descriptor closes with its tensor, and the process starts only after the pickling.
        vars(starting_process).setdefault("bitkiln_states", []).append(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise FormatError(
                f"this bitkiln reads pickled layers up to version {_PICKLE_VERSION}, "
                f"but this one has version {state['version']}"
            )
        self._start(Options(**state["options"]), state["name"], state["probe"].dtype)
        self._pack(map(Weight.from_saved, state["weights"]), usable_device(state["probe"].device))
        self.bias, self.training = state["bias"], state["training"]
        type_id, shared = state.get("shared", (None, None))
        if type_id == self._type.id:
            self._packed = shared
        self._restore(state.get("additions", {}))

    def _restore(self, additions: dict[str, Any]) -> None:
        for name, value in additions.items():
            is_table = name in ("_parameters", "_buffers")
            vars(self)[name] = vars(self)[name] | value if is_table else value

    def __copy__(self: Self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _trainable(self) -> nn.Module:
        """A dense module with the exact weight."""
        with naming(self._name):
            raise refusal("train")

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        if is_copied_for_training():
            return self._trainable()
        twin = memo[id(self)] = type(self).__new__(type(self))
        if self._packed is not None and id(self._packed) not in memo:
            memo[id(self._packed)] = finished_copy(self._packed, self._packed.device)
        vars(twin).update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin
