"""Fixtures that load vLLM's models through the plugin: on one rank, on the CPU."""

import contextlib
import logging
import os
from unittest import mock

import pytest
import torch

from vllm_support import (
    ON_CPU,
    configured,
    dense_weights,
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("vLLM would choose the GPU; hide it with CUDA_VISIBLE_DEVICES")
    cache = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
    with mock.patch.dict(os.environ, ON_CPU | cache):
        from vllm.platforms import current_platform

        from bitkiln.integrations.vllm import register

        register()
        choose = current_platform.get_attn_backend_cls

        # Attention never runs here, so the CPU's may stand in where it lacks FP8 or sparsity.
        def choose_plain(backend, attn_selector_config, **others):
            plain = attn_selector_config._replace(kv_cache_dtype="auto", use_sparse=False)
            return choose(backend, plain, **others)

        with mock.patch.object(
            type(current_platform), "get_attn_backend_cls", staticmethod(choose_plain)
        ):
            yield tmp_path_factory.mktemp("vllm") / "store"


@pytest.fixture
def loaded(store):
    """Loads a model, and keeps its config current."""
    from vllm.model_executor.model_loader import get_model

    with contextlib.ExitStack() as stack:

        def load(path, **settings):
            config = stack.enter_context(configured({"model": path} | settings, store))
            return get_model(vllm_config=config), config

        yield load


@pytest.fixture
def twin_of(store):
    def weights(pair, **settings):
        with configured({"model": pair[1], "quantization": None} | settings, store) as config:
            return dense_weights(config)

    return weights


@pytest.fixture
def logged_warnings(store):
    handler = logging.Handler(logging.WARNING)
    messages = []
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("vllm.model_executor").addHandler(handler)
    yield messages
    logging.getLogger("vllm.model_executor").removeHandler(handler)


@pytest.fixture(params=["layerwise", "auto"])
def reload(request, store, monkeypatch):
    """Later releases of vLLM reload in place unless they are told otherwise."""
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)

    def run(model, config, tensors=None, path=None):
        stream = tensors and iter(sorted(tensors.items()))
        reload_weights(config, model, stream, path and str(path), True)

    return run
