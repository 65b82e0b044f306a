"""The vLLM plugin: `vllm serve MODEL --quantization bitkiln`."""


def register() -> None:
    """Every vLLM process calls this entry point, so it loads none of bitkiln's libraries."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from bitkiln.integrations.vllm._config import METHOD, BitkilnConfig
    from bitkiln.integrations.vllm._gguf import register_gguf

    register_quantization_config(METHOD)(BitkilnConfig)
    register_gguf()
