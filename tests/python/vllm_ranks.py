"""Programs that test_vllm.py runs, since vLLM keeps its ranks and its platform for a process."""

import json
import sys

import torch
from vllm import LLM, EngineArgs, SamplingParams

SETTINGS = {
    "quantization": "bitkiln",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 64,
}


def generate(jobs):
    """The whole engine."""
    for job in jobs:
        engine = LLM(**SETTINGS | job["settings"], kv_cache_memory_bytes=1 << 26)
        prompts = [{"prompt_token_ids": tokens} for tokens in job["prompts"]]
        sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
        yield [result.outputs[0].token_ids for result in engine.generate(prompts, sampling)]


def weights(jobs, rank, ranks, store):
    """One rank of vLLM's own model and loader. Gives its weights by the name of their layer."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    rank, ranks = int(rank), int(ranks)
    for job in jobs:
        try:
            settings = SETTINGS | job | {"tensor_parallel_size": ranks, "enforce_eager": True}
            config = EngineArgs(**settings).create_engine_config()
            with set_current_vllm_config(config), torch.inference_mode():
                if not torch.distributed.is_initialized():
                    distributed.init_distributed_environment(
                        ranks, rank, f"file://{store}", rank, "gloo"
                    )
                distributed.destroy_model_parallel()  # its groups depend on the model
                distributed.ensure_model_parallel_initialized(ranks, 1)
                yield dict(_packed(config) if config.quant_config else _dense(config))
        except Exception as error:
            yield f"{type(error).__name__}: {error}"


def _packed(config):
    from vllm.model_executor.model_loader import get_model

    model = get_model(vllm_config=config)
    for name, layer in model.named_modules():
        if hasattr(layer, "packed_parts"):
            identity = torch.eye(layer.packed_parts[0].in_features)
            yield name, layer.quant_method.apply(layer, identity).T
        elif hasattr(layer, "packed_stacks"):
            *inner, down = (stack._dense(torch.float32) for stack in layer.packed_stacks)
            yield f"{name}.w13_weight", torch.cat(inner, 1)
            yield f"{name}.w2_weight", down
    packed = [module for module in model.modules() if hasattr(module, "_packing")]
    yield "bytes", sum(module.nbytes for module in packed)
    yield "GPU layouts", [_gpu_layout(module) for module in packed]


def _gpu_layout(module):
    from bitkiln._layout import Layout

    return Layout.of(next(module._weights()), "cuda", module._options).id


def _dense(config):
    """As vLLM itself cuts and fuses them, before any kernel rearranges them."""
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    model = initialize_model(vllm_config=config)
    get_model_loader(config.load_config).load_weights(model, config.model_config)
    for name, parameter in model.named_parameters():
        yield name.removesuffix(".weight"), parameter.data


if __name__ == "__main__":
    program, results, jobs, *rest = sys.argv[1:]
    torch.save(list(globals()[program](json.loads(jobs), *rest)), results)
