"""usage: vllm_scenarios.py SCENARIO DIRECTORY cpu|cuda

Runs one engine through a scenario, and appends what each step found to DIRECTORY/steps.jsonl.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import vllm_models as models
from models import load_dense, read_tensors, rewrite, write_pair
from other_writers import bitsandbytes, write_mlx
from vllm_support import SETTINGS

# The second is longer than the 32 rows up to which activations stay exact.
PROMPTS = [[1, 17, 5, 80, 33, 9, 61], [(7 * i) % 93 + 3 for i in range(48)], [1, 4, 4]]
VOCABULARY = 96
# Of the logits' spread. The twin computes in float32, and an unrelated model is off by about 1.
LIMITS = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 6e-2, "8 bits": 0.2}
TWO_BLOCKS = {"num_hidden_layers": 2}
FOR_SINKS = {"dtype": "bfloat16"}  # all that FlashAttention takes for gpt-oss


class Run:
    def __init__(self, directory, device):
        self.directory, self.on_gpu = directory, device == "cuda"

    def start(self, model, precision=None, **settings):
        from vllm import LLM

        defaults = SETTINGS | {"dtype": "float16" if self.on_gpu else "float32"}
        defaults |= {"max_num_seqs": 4, "max_num_batched_tokens": 128, "max_logprobs": VOCABULARY}
        # Sleep checks that it freed memory, so its cache must outweigh what other engines allocate.
        cache_bytes = 1 << (32 if settings.get("enable_sleep_mode") else 26)
        defaults |= {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.05}
        defaults |= {"enable_prefix_caching": False, "enforce_eager": not self.on_gpu}
        settings = defaults | settings
        self.limit = LIMITS[precision or settings["dtype"]]
        self.engine = LLM(model=str(model), **settings)

    def logprobs(self, **request):
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=8, ignore_eos=True, detokenize=False, logprobs=VOCABULARY
        )
        prompts = [{"prompt_token_ids": tokens} for tokens in PROMPTS]
        for result in self.engine.generate(prompts, sampling, use_tqdm=False, **request):
            (output,) = result.outputs
            rows = [
                [step[token].logprob for token in range(VOCABULARY)] for step in output.logprobs
            ]
            yield [*result.prompt_token_ids, *output.token_ids[:-1]], torch.tensor(rows)

    def expect(self, step, twin, **request):
        """Rounding can send a token to another expert, so the worst fifth are not counted."""
        dense, errors = load_dense(twin), []
        for tokens, found in self.logprobs(**request):
            with torch.no_grad():
                wanted = dense(torch.tensor([tokens])).logits[0, -len(found) :].log_softmax(-1)
            errors.append((found - wanted).std(-1) / wanted.std(-1))
        error = float(torch.cat(errors).quantile(0.8))
        self.note(step, error <= self.limit, error=error, limit=self.limit)

    def expect_activations(self, wanted):
        def options(model):
            return {m._options.activations for m in model.modules() if hasattr(m, "_packing")}

        (found,) = self.engine.apply_model(options)
        self.note("activations", found == {wanted}, found=sorted(found))

    def expect_fused(self):
        def gatings(model):
            methods = [getattr(module, "quant_method", None) for module in model.modules()]
            experts = [method._experts._gating for method in methods if hasattr(method, "_experts")]
            return experts or [m.gating for m in methods if getattr(m, "_offered", None)]

        if self.on_gpu:
            (found,) = self.engine.apply_model(gatings)
            self.note("fused", found and all(found), found=found)

    def update(self, model):
        self.engine.collective_rpc("reload_weights", kwargs={"weights_path": str(model)})

    def note(self, step, is_right, **figures):
        with (self.directory / "steps.jsonl").open("a") as file:
            print(json.dumps({"step": step, "is_right": bool(is_right)} | figures), file=file)

    def pairs(self, write, *arguments, **settings):
        return (write(self.directory / name, *arguments, **TWO_BLOCKS | settings) for name in "ab")


def update_and_sleep(run, first, second, **settings):
    run.start(first[0], enable_sleep_mode=run.on_gpu, **settings)
    run.expect("loaded", first[1])
    run.update(second[0])
    run.expect("updated", second[1])
    if run.on_gpu:
        run.engine.sleep(level=1)
        run.engine.wake_up()
        run.expect("woken from level 1", second[1])
        run.engine.sleep(level=2)
        run.engine.wake_up(["weights"])
        run.engine.collective_rpc("reload_weights")
        run.engine.wake_up(["kv_cache"])
        run.expect("woken from level 2", second[1])


def act_order(run):
    update_and_sleep(run, *run.pairs(models.write, "qwen2", "act-order"))


def fused_mlp(run):
    update_and_sleep(run, *run.pairs(models.write, "llama", "gptq"))
    run.expect_fused()


def experts(run):
    update_and_sleep(run, *run.pairs(models.write, "qwen3_moe", "awq"))
    run.expect_fused()


def gpt_oss(run):
    """In some starts vLLM 0.32 gives this family wrong logits, even without the plugin."""
    # With the usual larger weights, bfloat16 alone takes the dense model to the limit.
    first, second = run.pairs(models.write_gpt_oss, initializer_range=0.05)
    # vLLM 0.32 cannot reload attention's sinks, with or without the plugin, so they stay the same.
    sinks = {name: value for name, value in read_tensors(first[0]).items() if "sinks" in name}
    for path in second:
        rewrite(path, read_tensors(path) | sinks)
    kept = {"sleep_preserve_parameter_names": ["*.sinks"]} if run.on_gpu else {}
    update_and_sleep(run, first, second, **kept | (FOR_SINKS if run.on_gpu else {}))
    run.expect_fused()


def latent_attention(run):
    """vLLM derives matrices from kv_b_proj, which must follow an update."""
    pairs = run.pairs(models.write_deepseek, "deepseek_v3", "gptq")
    update_and_sleep(run, *pairs, enforce_eager=True)


def partly_quantized_from_dummies(run):
    first, second = run.pairs(models.write, "qwen2", "dense k")
    run.start(first[0], load_format="dummy")
    run.note("dummy", all(found.isfinite().all() for _, found in run.logprobs()))
    tensors = iter(read_tensors(second[0]).items())
    run.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
    run.expect("updated", second[1])


def dummies_from_a_config(run):
    model, _ = models.write(run.directory, "qwen3_moe", "fp8")
    (model / "model.safetensors").unlink()
    run.start(model, load_format="dummy", enforce_eager=True)
    run.note("dummy", all(found.isfinite().all() for _, found in run.logprobs()))


def int8_activations(run):
    model, twin = models.write(run.directory, "llama", "w8a8", **TWO_BLOCKS)
    run.start(model, "8 bits")
    run.expect_activations("int8")
    run.expect_fused()
    run.expect("loaded", twin)


def stacked_fp8(run):
    model, twin = models.write_stacked_fp8(run.directory, num_experts_per_tok=4, **TWO_BLOCKS)
    run.start(model, "8 bits" if run.on_gpu else None, enforce_eager=True)
    run.expect_activations("fp8" if run.on_gpu else "exact")
    run.expect("loaded", twin)


def load_once(run, model, twin):
    run.start(model)
    run.expect("loaded", twin)


def gguf_file(run):
    load_once(run, *models.write_gguf(run.directory, "qwen3_moe", **TWO_BLOCKS))


def mlx_with_a_tied_head(run):
    load_once(run, *write_mlx(run.directory, "llama"))


def nf4(run):
    load_once(run, *write_pair(run.directory, "qwen2", lambda _, k, n: bitsandbytes(k, n)))


def fp8_cache(run):
    """The values are far past FP8's range, so the result is right only with their scale."""
    model, twin = models.write(run.directory, "llama", "modelopt")
    tensors, attention = read_tensors(model), f"{models.BLOCK}.self_attn"
    tensors[f"{attention}.v_proj.weight_scale"] *= 8192
    tensors[f"{attention}.o_proj.weight_scale"] /= 8192
    tensors[f"{attention}.k_proj.k_scale"] = torch.tensor(0.05)
    tensors[f"{attention}.v_proj.v_scale"] = torch.tensor(256.0)
    models.add_to(model, tensors, kv_cache_scheme=models.FP8_CACHE)
    run.start(model, "8 bits", dtype="bfloat16")
    run.expect_activations("fp8")
    run.expect("loaded", twin)


def adapters(run):
    """For each expert's projections, and for the queries."""
    model, twin = models.write(run.directory, "qwen3_moe", "gptq", **TWO_BLOCKS)
    merged, factors = read_tensors(twin), {}
    for name, weight in merged.items():
        if ".experts." in name or "q_proj" in name:
            a, b = factors[name.removesuffix(".weight")] = low_rank(*weight.shape)
            weight += b @ a
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    request = check_adapter(run, model, twin, merged, factors, targets)
    run.update(model)
    run.expect("with it, after a reload", twin, lora_request=request)


def stacked_adapters(run):
    """As PEFT saves them for gpt-oss, whose gate and up are one matrix.

    vLLM 0.32 cannot reload this family's dense layers once they take adapters.
    """
    model, twin = models.write_gpt_oss(run.directory)
    merged, factors, stack = read_tensors(twin), {}, f"{models.BLOCK}.mlp.experts"
    for leaf, module in (("gate_up_proj", f"{stack}.base_layer"), ("down_proj", stack)):
        count, k, n = merged[f"{stack}.{leaf}"].shape
        a, b = map(torch.stack, zip(*(low_rank(n, k) for _ in range(count)), strict=True))
        merged[f"{stack}.{leaf}"] += (b @ a).mT
        factors[module] = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
    check_adapter(run, model, twin, merged, factors, ["experts"], enforce_eager=True, **FOR_SINKS)


def low_rank(n, k, rank=8):
    return (torch.randn(rank, k) / k**0.5).half().float(), (torch.randn(n, rank) / 4).half().float()


def check_adapter(run, model, twin, merged, factors, targets, **settings):
    from vllm.lora.request import LoRARequest

    (adapter := run.directory / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": factor.contiguous()
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, adapter / "adapter_model.safetensors")
    run.start(model, enable_lora=True, max_lora_rank=8, **settings)
    run.expect("without the adapter", twin)
    rewrite(twin, merged)
    request = LoRARequest("adapter", 1, str(adapter))
    run.expect("with it", twin, lora_request=request)
    return request


ANYWHERE = [
    act_order,
    experts,
    gpt_oss,
    partly_quantized_from_dummies,
    dummies_from_a_config,
    int8_activations,
    stacked_fp8,
    gguf_file,
    mlx_with_a_tied_head,
    nf4,
]
ONLY_ON_A_GPU = [fused_mlp, latent_attention, fp8_cache, adapters, stacked_adapters]

if __name__ == "__main__":
    torch.manual_seed(0)
    run = Run(Path(sys.argv[2]), sys.argv[3])
    globals()[sys.argv[1]](run)
    run.note("end", True)
