"""bitkiln and its peers on a CPU, each set up to multiply by several copies of one weight."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from bitkiln._bench.checkpoints import GROUP_SIZE, Stored
from bitkiln._nn.linear import Linear

# Given x, returns a function that multiplies it by each copy in turn and gives the last product.
Runner: TypeAlias = Callable[[torch.Tensor], Callable[[], torch.Tensor]]


@dataclass(frozen=True)
class Contender:
    name: str
    set_up: Callable[[Stored, int], Runner]  # from a symmetric 4-bit GPTQ layer, and the copies
    rounds_activations: bool = False
    dense: bool = False

    @property
    def is_peer(self) -> bool:
        return not self.name.startswith("bitkiln")


def _in_turn(layers: list[Callable[[torch.Tensor], torch.Tensor]]) -> Runner:
    def run(x: torch.Tensor) -> torch.Tensor:
        for layer in layers:
            y = layer(x)
        return y

    return lambda x: functools.partial(run, x)


def bitkiln_layers(stored: Stored, copies: int, activations: str = "exact") -> Runner:
    return _in_turn([Linear.from_tensors(*stored, activations=activations) for _ in range(copies)])


def _torch_dense(stored: Stored, copies: int) -> Runner:
    weight = Linear.from_tensors(*stored).dequantize(torch.bfloat16)
    linear = torch.nn.functional.linear
    return _in_turn([functools.partial(linear, weight=weight.clone()) for _ in range(copies)])


def _code_pairs(stored: Stored) -> torch.Tensor:
    """uint8 [N, K / 2], with the earlier code of each pair in the low nibble."""
    return stored[0]["qweight"].T.contiguous().view(torch.uint8)


def _torch_int4(stored: Stored, copies: int) -> Runner:
    pairs, scales = _code_pairs(stored), stored[0]["scales"].bfloat16()
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).int()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales_and_offsets = torch.stack([scales, torch.zeros_like(scales)], dim=-1)
    multiply = torch._weight_int4pack_mm_for_cpu

    def layer() -> Callable[[torch.Tensor], torch.Tensor]:
        own_codes, own_scales = packed.clone(), scales_and_offsets.clone()
        return lambda x: multiply(x, own_codes, GROUP_SIZE, own_scales)

    return _in_turn([layer() for _ in range(copies)])


def _onnx_runtime(stored: Stored, copies: int, accuracy_level: int) -> Runner:
    """One graph holds all the copies, so a call's overhead is paid once and not for each."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    codes = _code_pairs(stored).unflatten(1, (-1, GROUP_SIZE // 2)).numpy()
    scales = stored[0]["scales"].T.float().flatten().numpy()
    n, k = len(codes), codes.shape[1] * GROUP_SIZE
    settings = {"K": k, "N": n, "bits": 4, "block_size": GROUP_SIZE, "domain": "com.microsoft"}
    nodes, outputs = [], []
    weights: list[TensorProto] = []
    for i in range(copies):
        names = ["x", f"codes{i}", f"scales{i}"]
        nodes.append(
            helper.make_node(
                "MatMulNBits", names, [f"y{i}"], accuracy_level=accuracy_level, **settings
            )
        )
        # Equal weights would share their packed form, and stay in the cache.
        own_codes = codes ^ (copies - 1 - i) % 256
        own_codes[0, 0, 0] ^= (copies - 1 - i) // 256 % 256
        weights += map(numpy_helper.from_array, (own_codes, scales), names[1:])
        outputs.append(helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, ["M", n]))
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["M", k])]
    model = helper.make_model(
        helper.make_graph(nodes, "layers", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # It would merge the equal nodes.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

    def runner(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        feed = {"x": x.float().numpy()}  # it has no kernel for bfloat16
        return lambda: torch.from_numpy(session.run(None, feed)[-1])

    return runner


def has_onnx_runtime() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


def contenders() -> list[Contender]:
    found = [
        Contender("bitkiln", bitkiln_layers),
        Contender("bitkiln-int8", functools.partial(bitkiln_layers, activations="int8"), True),
        Contender("torch-int4", _torch_int4),
        Contender("torch-bf16", _torch_dense, dense=True),
    ]
    for level in (0, 4) if has_onnx_runtime() else ():
        set_up = functools.partial(_onnx_runtime, accuracy_level=level)
        found.append(Contender(f"onnxruntime-{level}", set_up, rounds_activations=level == 4))
    return found
