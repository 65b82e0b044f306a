"""GPTQModel itself, after bitkiln.enable("gptqmodel")."""

import copy
import dataclasses
import importlib

import pytest
import torch
from accelerate.hooks import remove_hook_from_module

import bitkiln
from bitkiln._commands import main
from bitkiln.integrations.gptqmodel import machete_runtime_error
from layers import Stored, activations, assert_matches, awq, gptq, layer_vector, relative_error
from models import write_dense, write_pair, write_tokenizer
from stand_ins import operators

pytest_plugins = ["jit_support"]

CLASSES = {
    "gptq/v2_b4_g64_k192_n40": "BitkilnLinear",
    "gptq/v1_b4_g32_actorder": "BitkilnLinear",
    "gptq/v1_b4_per_channel": "BitkilnLinear",
    "gptq/v1_b8_g128_sym": "BitkilnLinear",
    "gptq/v2_b2_g16": "BitkilnLinear",
    "gptq/v2_b3_g32_actorder": "BitkilnLinear",
    "gptq/v2_b4_pack_int8": "BitkilnLinear",
    "gptq/planar_b3_g32": "BitkilnLinear",
    "gptq/planar_b5_g32": "BitkilnLinear",
    "awq/gemm_g128": "BitkilnAwqLinear",
    "awq/gemv_g64": "BitkilnAwqGemvLinear",
    "awq/gemv_fast_g128": "BitkilnAwqGemvFastLinear",
    "awq/llm_awq_g128": "BitkilnLlmAwqLinear",
    "paroquant/g128_krot8": "BitkilnParoLinear",
    "qqq/g128": "BitkilnQqqLinear",
    "qqq/per_channel": "BitkilnQqqLinear",
    "fp8/e4m3fn_block_divide": "BitkilnFp8Linear",
    "fp8/e5m2_row_divide": "BitkilnFp8Linear",
    "fp8/e4m3fn_tensor_divide": "BitkilnFp8Linear",
}


@pytest.fixture(scope="module", autouse=True)
def gptqmodel():
    module = pytest.importorskip("gptqmodel", reason="GPTQModel is not installed")
    bitkiln.enable("gptqmodel")
    bitkiln.enable("gptqmodel")
    return module


@pytest.fixture
def no_builds(monkeypatch):
    """GPTQModel hides failed builds, so this watches for attempts."""
    attempts = []
    monkeypatch.setattr(
        "bitkiln.integrations.gptqmodel._builds._Original._build_and_load",
        lambda extension, rebuild: attempts.append(extension.name),
    )
    yield
    assert attempts == []


def loaded(stored, device, backend="auto", dtype=None):
    """The layer that GPTQModel's loader makes of one module's tensors."""
    from gptqmodel.utils import model as steps

    config = importlib.import_module("gptqmodel").QuantizeConfig.from_quant_config(
        copy.deepcopy(stored.config)
    )
    if "qweight" in stored.tensors:
        config.pack_dtype = stored.tensors["qweight"].dtype
    outputs, inputs = stored.weight.shape
    parent = torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias="bias" in stored.tensors))
    family = importlib.import_module("gptqmodel.models._const").DEVICE(device)
    kind = steps.make_quant(
        parent, config, {"0": {}}, steps.BACKEND(backend), "head", device=family, dtype=dtype
    )
    missing, unexpected = parent[0].load_state_dict(stored.tensors, strict=False)
    assert {*missing, *unexpected} <= {"input_perm"}  # which post_init fills
    if config.format == "gptq" and kind.REQUIRES_FORMAT_V2:
        steps.convert_gptq_v1_to_v2_format(parent, config, kind)
    return steps.gptqmodel_post_init(parent.to(device), False).eval()[0]


@pytest.mark.parametrize("name", CLASSES)
def test_every_method_gets_our_layer(name, device, no_builds):
    vector = layer_vector(name)
    layer = loaded(vector.stored, device)
    assert type(layer).__name__ == CLASSES[name]
    x = vector.x.to(device, torch.float16)
    assert torch.equal(layer(x), vector.stored.layer(device)(x))
    assert_matches(layer(x), vector.y)
    assert sum(buffer.nbytes for buffer in layer.buffers()) == layer.layer._packed.nbytes
    assert relative_error(layer.dequantize_weight().T, vector.stored.weight) < 2e-3


def symmetric_gptq(**settings):
    stored = gptq(**settings)
    stored.tensors["qzeros"].fill_(0x77777777)
    stored.config["sym"] = True
    return dataclasses.replace(stored, weight=stored.layer().dequantize())


THEIR_LAYERS = {
    "gptq_marlin": lambda: symmetric_gptq(n=128),
    "gptq_marlin act-order": lambda: symmetric_gptq(n=128, act_order=True),
    "gptq_machete": lambda: symmetric_gptq(n=128),
    "gptq_machete act-order": lambda: gptq(n=128, act_order=True),
    "gptq_exllama_v2": lambda: gptq(n=128, act_order=True),
    "awq_marlin": lambda: awq(n=128),
    "awq_machete": lambda: awq(n=128),
    "awq_exllama_v2": lambda: awq(n=128),
    "awq_gemm": lambda: awq(n=128),
}


@pytest.mark.parametrize("name", THEIR_LAYERS)
def test_its_own_gpu_layers_run_on_our_operators(gpu, name, no_builds):
    if "machete" in name and (reason := machete_runtime_error()):
        pytest.skip(reason)
    stored = THEIR_LAYERS[name]().with_bias()
    layer = loaded(stored, gpu, name.split()[0])
    assert not type(layer).__name__.startswith("Bitkiln")
    for rows in (1, 70):
        x = activations(1, rows, layer.in_features, device=gpu)
        assert_matches(layer(x), stored.expected(x))


def with_outputs_repeated(vector, multiple):
    """For a format whose tensors all have a row for each output."""
    outputs = len(vector.stored.weight)
    source = torch.arange(outputs + -outputs % multiple) % outputs
    tensors = {name: tensor[source] for name, tensor in vector.stored.tensors.items()}
    stored = Stored(tensors, vector.stored.config, vector.stored.weight[source])
    return dataclasses.replace(vector, stored=stored, y=vector.y[:, source])


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("qqq", "qqq/g128"),
        ("qqq", "qqq/per_channel"),
        ("awq_gemv", "awq/gemv_g64"),
        ("awq_gemv_fast", "awq/gemv_fast_g128"),
        ("awq_gemv_fast", "awq/llm_awq_g128"),
        ("paroquant_cuda", "paroquant/g128_krot8"),
    ],
)
def test_its_own_gpu_layers_pass_the_golden_vectors(gpu, backend, name, no_builds):
    vector = layer_vector(name)
    if backend == "awq_gemv":
        vector = with_outputs_repeated(vector, 64)  # GPTQModel 7.6's class takes no other count
    layer = loaded(vector.stored, gpu, backend)
    assert not type(layer).__name__.startswith("Bitkiln")
    for rows in (torch.arange(1), torch.arange(70) % len(vector.x)):
        assert_matches(layer(vector.x[None, rows].to(gpu, torch.float16))[0], vector.y[rows])


def test_a_layer_moves_copies_and_passes_gradients(device):
    stored = layer_vector("gptq/v1_b4_g32_actorder").stored.with_bias()
    layer = loaded(stored, "cpu")
    layer.post_init()
    layer = copy.deepcopy(layer).to(device, torch.bfloat16).train()
    assert (layer.qweight.device.type, layer.bias is layer.layer.bias) == (device, True)
    x = activations(2, 3, layer.in_features, device=device, dtype=torch.float32).requires_grad_()
    y = layer(x)
    assert relative_error(y, stored.expected(x)) < 1e-2
    y.sum().backward()
    assert_matches(x.grad[0, 0], stored.weight.double().sum(0))


def test_an_adapter_is_applied_in_one_graph(device):
    from gptqmodel.adapter.adapter import Lora

    stored = layer_vector("awq/gemm_g128").stored
    layer = loaded(stored, device)
    first = activations(layer.in_features, 2, device=device) / 8
    second = activations(2, layer.out_features, device=device) / 8
    layer.adapter = Lora(2, lora_A=first, lora_B=second)
    x = activations(2, 3, layer.in_features, device=device)
    expected = stored.expected(x) + x.double() @ first.double() @ second.double()
    assert_matches(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)


def test_packing_and_named_backends_keep_gptqmodels_layers(gptqmodel, no_builds):
    from gptqmodel.utils.importer import hf_select_quant_linear

    def choice(**request):
        return hf_select_quant_linear(4, 128, False, True, "gptq", **request).__name__

    assert choice(pack=False) == "BitkilnLinear"
    assert choice(pack=True) == "TorchLinear"
    assert choice(pack=False, backend="gptq_torch") == "TorchLinear"


def test_a_model_loads_compiles_and_saves(gptqmodel, tmp_path, device, no_builds):
    config = gptq().config | {"meta": {"quantizer": ["gptqmodel:7.3.4"]}}
    quantized, dense = write_pair(tmp_path, config=config)
    write_tokenizer(quantized)
    model = gptqmodel.GPTQModel.load(str(quantized), device=device, dtype=torch.float16)
    assert [kind.__name__ for kind in model.kernels()] == ["BitkilnLinear"]
    tokens = torch.randint(0, 50, (2, 9), device=device)
    twin = importlib.import_module("models").load_dense(dense, device)
    with torch.no_grad():
        logits = model.model(tokens).logits
        assert relative_error(logits, twin(tokens).logits) < 1e-2
        remove_hook_from_module(model.model, recurse=True)  # added on a GPU, and not traceable
        compiled = torch.compile(model.model, fullgraph=True, backend="aot_eager")
        assert relative_error(compiled(tokens, use_cache=False).logits, logits) < 2e-3
        model.save(str(tmp_path / "again"))
        again = gptqmodel.GPTQModel.load(
            str(tmp_path / "again"), device=device, dtype=torch.float16
        )
        assert torch.equal(again.model(tokens).logits, logits)


@pytest.mark.parametrize("flags", ["", "--asymmetric --override down_proj bits=8 --skip o_proj"])
def test_its_own_layers_read_what_we_round(gptqmodel, tmp_path, flags):
    write_tokenizer(dense := write_dense(tmp_path / "dense"))
    assert main(["quantize", str(dense), str(tmp_path / "out"), *flags.split()]) == 0
    keywords = {"device": "cpu", "dtype": torch.float16, "backend": "gptq_torch"}
    theirs = gptqmodel.GPTQModel.load(str(tmp_path / "out"), **keywords).model
    ours, tokens = bitkiln.from_pretrained(tmp_path / "out"), torch.randint(0, 50, (2, 9))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        assert relative_error(theirs(tokens).logits, ours(tokens).logits) < 1e-2


def test_its_registry_finds_our_operators(gptqmodel, no_builds):
    from bitkiln.integrations.gptqmodel._catalog import CATALOG

    for name, listed in CATALOG.items():
        if listed.added_with:
            continue
        assert listed.original().namespace == listed.namespace
        assert set(listed.aliases) == set(
            gptqmodel.extension._EXTENSION_SPECS_BY_NAME[name].aliases
        )
        assert set(listed.original().required_ops) <= set(listed.operators)
    assert gptqmodel.extension.load("pack") == {"pack_block_cpu": True}
    assert gptqmodel.extension.namespace("floatx") is torch.ops.gptqmodel_floatx


def test_its_block_update_is_ours(gptqmodel, no_builds):
    theirs = pytest.importorskip("gptqmodel.quantization.gptq_cuda", reason="it is new in 7.7.0")
    from bitkiln.integrations.gptqmodel._catalog import CATALOG

    assert CATALOG["gptq_block"].original().namespace == CATALOG["gptq_block"].namespace
    operators("gptq_block")  # without a GPU, enable() leaves it out
    assert theirs.block_update_available()
    work, scales = torch.randn(8, 128), torch.full((1, 8), 0.25)
    expected, outputs = (work * 4).round().clamp(-8, 7) / 4, torch.empty(3, 8, 128)
    groups = torch.zeros(128, dtype=torch.int32)
    theirs.gptq_block_update(work, torch.eye(128), scales, scales * 32, groups, *outputs, 15)
    assert torch.equal(outputs[0], expected)


@pytest.fixture
def with_avx512(gptqmodel, monkeypatch):
    """GPTQModel asks for its 4-bit CPU kernel only on such a CPU; the stand-in runs on any."""
    layers = "gptqmodel.nn_modules.qlinear"
    pytest.importorskip(f"{layers}.torch_cpu_avx512", reason="it is new in 7.7.0")

    def forget():
        importlib.import_module(layers).BaseQuantLinear.cached_validate_once.cache_clear()
        importlib.import_module(f"{layers}.qqq")._qqq_cpu_kernel.cache_clear()
        gptqmodel.utils.importer.clear_validation_cache()

    holders = [f"{layers}.torch_cpu_avx512", f"{layers}.torch_cpu_avx512_awq"]
    for holder in (*holders, "gptqmodel.utils.cpu_features"):
        monkeypatch.setattr(f"{holder}.has_avx512_bf16", lambda: True)
    forget()
    yield
    forget()


THEIR_CPU_LAYERS = {
    "gptq_torch_cpu_avx512": lambda: gptq(n=96, group_size=32),
    "gptq_torch_cpu_avx512 act-order": lambda: gptq(n=96, act_order=True),
    "awq_torch_cpu_avx512": lambda: awq(n=96),
}


@pytest.mark.parametrize("name", THEIR_CPU_LAYERS)
def test_its_own_cpu_layers_run_on_our_operators(with_avx512, name, no_builds):
    stored = THEIR_CPU_LAYERS[name]().with_bias()
    layer = loaded(stored, "cpu", name.split()[0], torch.bfloat16)
    x = activations(2, 5, layer.in_features, dtype=torch.bfloat16)
    assert_matches(layer(x), stored.expected(x))
    assert layer.qweight.dtype == torch.uint8
    assert relative_error(layer.dequantize_weight().T, stored.weight) < 2e-3
    layer.scales.mul_(2)
    layer.bias.mul_(2)
    assert_matches(layer(x), 2 * stored.expected(x))


@pytest.mark.parametrize("name", ["qqq/g128", "qqq/per_channel"])
def test_its_qqq_layer_gets_exact_sums_on_a_cpu(with_avx512, name, no_builds):
    layer = loaded(layer_vector(name).stored, "cpu", "qqq_torch")
    x = torch.randint(-128, 128, (5, layer.in_features), dtype=torch.int8)
    expected = x.double() @ layer._dequantize_weight_for_torch()[0].double()
    assert torch.equal(layer._packed_cpu_matmul(x)[0], expected.float())


def test_other_extensions_go_through_our_builder(project):
    from gptqmodel.utils.cpp import TorchOpsJitExtension

    def theirs(value):
        ours = project.extension(value=value, name=f"gptqmodel_trial_{value}")
        given = ("name", "namespace", "required_ops", "sources", "display_name", "build_root_env")
        keywords = {key: getattr(ours, key) for key in given}
        return TorchOpsJitExtension(**keywords, default_build_root=project.root / "theirs")

    assert theirs(5).op("answer")() == 5
    assert len(project.compiled()) == 1
    assert not (project.root / "theirs").exists()
    broken = theirs("oops")
    assert not broken.load()
    assert "oops" in broken.last_error_message()
