"""Programs that test_vllm.py runs, since vLLM keeps its ranks and its platform for a process."""

import json
import sys

import torch
from vllm import LLM, SamplingParams

from vllm_support import SETTINGS, configured, dense_weights, packed_weights


def generate(jobs):
    """The whole engine."""
    for job in jobs:
        engine = LLM(**SETTINGS | job["settings"], kv_cache_memory_bytes=1 << 26)
        prompts = [{"prompt_token_ids": tokens} for tokens in job["prompts"]]
        sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
        yield [result.outputs[0].token_ids for result in engine.generate(prompts, sampling)]


def weights(jobs, rank, ranks, store):
    """One rank of vLLM's own model and loader. Gives its weights by the name of their layer."""
    for job in jobs:
        try:
            with configured(job, store, int(rank), int(ranks)) as config:
                yield dict(_packed(config)) if config.quant_config else dense_weights(config)
        except Exception as error:
            yield f"{type(error).__name__}: {error}"


def mlps(jobs, store):
    """For each MLP that a GPU would fuse: what it computes, and what its fused form stands for."""
    from vllm.model_executor.model_loader import get_model

    from bitkiln._nn.fused import Gating
    from bitkiln.integrations.vllm._fusing import gating_of_mlp

    functions = {
        Gating.named("silu"): torch.nn.SiLU(),
        Gating.named("gelu_tanh"): torch.nn.GELU("tanh"),
    }

    def both(mlp):
        joined, down = mlp.gate_up_proj, mlp.down_proj
        x = torch.randn(3, joined.input_size)
        gate, up = joined.quant_method.apply(joined, x).chunk(2, -1)
        return mlp(x), down.quant_method.apply(down, functions[gating_of_mlp(mlp)](gate) * up)

    for job in jobs:
        with configured(job | {"compilation_config": {"custom_ops": ["none"]}}, store) as config:
            yield [both(m) for m in get_model(vllm_config=config).modules() if gating_of_mlp(m)]


def _packed(config):
    from vllm.model_executor.model_loader import get_model

    model = get_model(vllm_config=config)
    yield from packed_weights(model).items()
    packed = [module for module in model.modules() if hasattr(module, "_packing")]
    yield "bytes", sum(module.nbytes for module in packed)
    yield "GPU layouts", [_gpu_layout(module) for module in packed]


def _gpu_layout(module):
    from bitkiln._binding.layer_type import LayerType

    return LayerType.of(next(module._weights()), "cuda", module._options).id


if __name__ == "__main__":
    program, results, jobs, *rest = sys.argv[1:]
    torch.save(list(globals()[program](json.loads(jobs), *rest)), results)
