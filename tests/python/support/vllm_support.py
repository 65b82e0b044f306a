"""vLLM's own models and loaders on the CPU, without its engine."""

import contextlib
import importlib.metadata
import json
import os
from pathlib import Path

import torch

from layers import relative_error

SETTINGS = {
    "quantization": "bitkiln",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 64,
}
OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
ON_CPU = OFFLINE | {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def has_cpu_kernels():
    names = importlib.metadata.packages_distributions().get("vllm", [])
    return any("cpu" in name + importlib.metadata.version(name) for name in names)


def environment_with_plugin(directory):
    """A checkout is not installed, so this declares the entry point that pyproject.toml does."""
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    entry_point = project.split('[project.entry-points."vllm.general_plugins"]\n')[1].split("\n")[0]
    (metadata := directory / "site" / "bitkiln-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: bitkiln\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.general_plugins]\n" + entry_point.replace('"', "")
    )
    paths = [str(metadata.parent), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@contextlib.contextmanager
def configured(job, store, rank=0, ranks=1):
    """Makes current the config of one rank. `store` is a file that the ranks share."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # saves importing vLLM again
    stages = job.get("pipeline_parallel_size", 1)
    settings = SETTINGS | job | {"tensor_parallel_size": ranks // stages, "enforce_eager": True}
    config = EngineArgs(**json.loads(json.dumps(settings, default=str))).create_engine_config()
    with set_current_vllm_config(config), torch.no_grad():
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
        distributed.destroy_model_parallel()  # its groups depend on the model
        distributed.ensure_model_parallel_initialized(ranks // stages, stages)
        yield config


def _joined(parts, layer):
    """gpt-oss has each gate beside its up, though a GGUF file stores them apart."""
    alternates = layer.moe_config.activation.name == "SWIGLUOAI"
    return torch.stack(parts, 2).flatten(1, 2) if alternates else torch.cat(parts, 1)


def packed_weights(model):
    """The weights of the plugin's layers, by the names that the dense model has for them."""
    found = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "packed_parts"):
            identity = torch.eye(layer.packed_parts[0].in_features, dtype=layer.params_dtype)
            found[name] = layer.quant_method.apply(layer, identity).T
        elif hasattr(layer, "packed_stacks"):
            *inner, down = layer.packed_stacks
            for leaf, stacks in (("w13", inner), ("w2", [down])):
                weights = [stack._dense(torch.float32) for stack in stacks]
                found[f"{name}.{leaf}_weight"] = _joined(weights, layer)
            if inner[0].bias is not None:
                found[f"{name}.w13_bias"] = _joined([stack.bias for stack in inner], layer)
                # Only the first rank adds the bias of a sum over the ranks.
                zeros = torch.zeros(down._count, down.out_features)
                found[f"{name}.w2_bias"] = zeros if down.bias is None else down.bias
    return found


def dense_weights(config):
    """As vLLM itself cuts and fuses them, before any kernel rearranges them."""
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    model = initialize_model(vllm_config=config)
    get_model_loader(config.load_config).load_weights(model, config.model_config)
    return {name.removesuffix(".weight"): value.data for name, value in model.named_parameters()}


def assert_same_layers(packed, dense):
    """Returns the names of those that are packed."""
    assert isinstance(packed, dict) and isinstance(dense, dict), (packed, dense)
    names = packed.keys() - {"bytes", "GPU layouts"}
    for name in names:
        if name == "lm_head" and name not in dense:  # it is tied
            dense = dense | {name: dense["model.embed_tokens"]}
        if dense[name].any():
            assert relative_error(packed[name], dense[name]) <= 2e-3, name
        else:
            assert not packed[name].any(), name
    return names
