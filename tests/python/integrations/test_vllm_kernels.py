"""vLLM's own GPTQ kernels, on what `bitkiln quantize` writes. Half of its scales are negative."""

import pytest
import torch

import bitkiln
from bitkiln._commands import main
from layers import activations, assert_matches
from models import read_tensors, write_dense

MODULE = "model.layers.0.mlp.down_proj"


def marlin(x, codes, scales, kind, group_size):
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    k, n = x.shape[1], scales.shape[1]
    codes = _custom_ops.gptq_marlin_repack(codes, k, n, kind.size_bits)
    scales = marlin_utils.marlin_permute_scales(scales, k, n, group_size)
    zeros = marlin_utils.marlin_make_empty(x.device)
    return marlin_utils.apply_gptq_marlin_linear(x, codes, scales, zeros, None, kind, n, k)


def machete(x, codes, scales, kind, group_size):
    from vllm import _custom_ops

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("Machete needs Hopper")
    codes = _custom_ops.machete_prepack_B(codes.T.contiguous().T, x.dtype, kind, x.dtype)
    return _custom_ops.machete_mm(x, codes, kind, b_group_scales=scales, b_group_size=group_size)


@pytest.mark.parametrize(("bits", "group_size"), [(4, 128), (4, -1), (8, 64)])
@pytest.mark.parametrize("kernel", [marlin, machete])
def test_negative_scales_are_read_as_we_read_them(gpu, tmp_path, kernel, bits, group_size):
    types = pytest.importorskip("vllm.scalar_type", reason="vLLM is not installed").scalar_types
    dense, rounded = write_dense(tmp_path / "dense", num_hidden_layers=1), tmp_path / "rounded"
    flags = [f"--bits={bits}", f"--group-size={group_size}"]
    assert main(["quantize", str(dense), str(rounded), *flags]) == 0
    codes, scales = (read_tensors(rounded)[f"{MODULE}.{leaf}"] for leaf in ("qweight", "scales"))
    assert scales.min() < 0 < scales.max()
    weight = bitkiln.Checkpoint(rounded).linear(MODULE).dequantize().double()
    kind = types.uint4b8 if bits == 4 else types.uint8b128
    for rows, dtype in ((1, torch.float16), (70, torch.bfloat16)):
        x = activations(rows, weight.shape[1], device=gpu, dtype=dtype)
        y = kernel(x, codes.to(gpu), scales.to(gpu, dtype), kind, group_size)
        assert_matches(y, x.double().cpu() @ weight.T)
