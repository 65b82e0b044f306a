"""Holds a class of Transformers, quantized in three ways, against its dense twin."""

import contextlib
import io
import re
import shutil

import torch
from transformers.pytorch_utils import Conv1D

import bitkiln
from bitkiln._commands import main
from layers import pack_words, relative_error
from models import read_tensors, rewrite
from shrinking import logits_of, picture_inputs

_GROUP = 32
_TABLES = re.compile(
    r"embed|emb\.|wte|wpe|shared\.w|norm\.weight|lm_head|relative_attention_bias|\.w\.w"
)
_STACKS = re.compile(r"experts\.(gate_up|up|down)_proj$|\.weight$")


def as_gptq(matrix):
    n, k = matrix.shape
    if n % 8 or k % _GROUP:
        return None
    groups = matrix.unflatten(1, (-1, _GROUP))
    scales = (groups.abs().amax(-1) / 7).clamp(min=1e-4).half()
    steps = (groups / scales[..., None]).round().clamp(-8, 7)
    tensors = {
        "qweight": pack_words(steps.flatten(1) + 8, 4).T,
        "qzeros": pack_words(torch.full((k // _GROUP, n), 7), 4),
        "scales": scales.T,
        "g_idx": torch.arange(k, dtype=torch.int32) // _GROUP,
    }
    return tensors, (steps * scales[..., None]).flatten(1)


def as_fp8(weight, block=_GROUP):
    """Codes, scales, and what they mean, for [..., N, K]."""
    *experts, n, k = weight.shape
    scales = weight.abs().max().clamp(min=1e-4) / 448
    scales = scales * (1 + 3 * torch.rand(*experts, -(-n // block), -(-k // block)))
    spread = scales.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :n, :k]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _encode(model, way, key, value):
    """The stored tensors and their dense twin; None for a tensor that stays dense."""
    module = key.removesuffix(".weight")
    if _TABLES.search(key) or not value.is_floating_point() or value.numel() == 0:
        return None
    if way == "fp8" and value.ndim == 3 and _STACKS.search(key) and min(value.shape[1:]) >= _GROUP:
        codes, scales, dense = as_fp8(value)
        return {key: codes, f"{key}_scale_inv": scales}, dense
    if module == key or value.ndim != 2:
        return None
    is_conv1d = False
    with contextlib.suppress(AttributeError):
        is_conv1d = isinstance(model.get_submodule(module), Conv1D)
    matrix = value.T if is_conv1d else value
    if way == "fp8":
        codes, scales, dense = as_fp8(matrix)
        encoded = {"weight": codes, "weight_scale_inv": scales}, dense
    elif (encoded := as_gptq(matrix)) is None:
        return None
    tensors = {f"{module}.{leaf}": tensor for leaf, tensor in encoded[0].items()}
    return tensors, encoded[1].T if is_conv1d else encoded[1]


_CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True},
    "fp8": {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]},
}
WAYS = (*_CONFIGS, "rounded")


def _write(model, way, dense, quantized, twin):
    if way == "rounded":
        commands = (
            ["quantize", dense, quantized, "--group-size", _GROUP],
            ["dequantize", quantized, twin, "--dtype", "float32"],
        )
        for words in commands:
            with contextlib.redirect_stderr(io.StringIO()) as said:
                status = main([str(word) for word in words])
            if status != 0:
                raise bitkiln.Error(said.getvalue())
        return
    stored, exact = {}, {}
    for key, value in read_tensors(dense).items():
        tensors, exact[key] = _encode(model, way, key, value) or ({key: value}, value)
        stored |= tensors
    rewrite(shutil.copytree(dense, twin), exact)
    rewrite(shutil.copytree(dense, quantized), stored, quantization_config=_CONFIGS[way])


def packed_names(model, kind=(bitkiln.Linear, bitkiln.Experts)):
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


@torch.no_grad()
def _check_vision(loaded, twin):
    """Does nothing unless the twin takes one of the usual kinds of picture."""
    wanted = None
    with contextlib.suppress(Exception):
        for inputs in picture_inputs(twin.config):
            with contextlib.suppress(Exception):
                wanted = twin.get_image_features(*inputs).last_hidden_state.float()
                break
    if wanted is not None and wanted.isfinite().all():
        try:
            actual = loaded.get_image_features(*inputs).last_hidden_state
        except bitkiln.Error as error:
            raise AssertionError(f"it loads, and then fails on a picture: {error}") from error
        assert relative_error(actual, wanted) <= 2e-3, "the picture's features differ"


def check(model, dense, way):
    """`dense` is where the model has been saved. A bitkiln.Error from here is a refusal at load."""
    quantized, twin = dense.with_name(way), dense.with_name(f"{way}-twin")
    _write(model, way, dense, quantized, twin)
    if way == "rounded":
        loaded = bitkiln.from_pretrained(dense, quantize={"group_size": _GROUP})
        written = bitkiln.from_pretrained(quantized)
        made_dense = written.hf_quantizer.made_dense
        assert not made_dense, f"the command rounds {min(made_dense)}, which cannot be packed"
        assert packed_names(written) == packed_names(loaded)
    else:
        loaded = bitkiln.from_pretrained(quantized)
    assert type(loaded) is type(model)
    if any(type(m) is torch.nn.Linear and re.search(r"\.\d", n) for n, m in model.named_modules()):
        assert packed_names(loaded), "no layer is packed"
    expected = type(model).from_pretrained(twin)
    try:
        actual = logits_of(loaded)
    except bitkiln.Error as error:
        raise AssertionError(f"it loads, and then fails: {error}") from error
    wanted = logits_of(expected)
    is_finite = wanted.abs() < 1e30  # some models mask tokens
    assert relative_error(actual[is_finite], wanted[is_finite]) <= 2e-3, "the logits differ"
    _check_vision(loaded, expected)
    # The inputs reach neither every tower nor every expert, so the weights are compared too.
    state = loaded.dequantize().state_dict()
    for key, value in expected.state_dict().items():
        assert torch.allclose(state[key], value, rtol=1e-6, atol=0, equal_nan=True), (
            f"{key} differs"
        )
