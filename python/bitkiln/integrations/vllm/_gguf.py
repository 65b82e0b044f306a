"""vLLM reads no GGUF file itself, so it is shown a directory that stands for one.

The directory has the model's config, its tokenizer, and links to the file's parts. A loader of our
own then gives vLLM the tensors under the names of Transformers.
"""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from bitkiln._errors import Error
from bitkiln.integrations.vllm._config import METHOD

if TYPE_CHECKING:
    from bitkiln._checkpoint import Checkpoint


@functools.cache
def register_gguf() -> None:
    """vLLM has no hook between its arguments and its first look at the model's files."""
    register_model_loader(METHOD)(GgufLoader)

    def after_redirection(create: Any) -> Any:
        @functools.wraps(create)
        def wrapper(arguments: Any, *others: Any, **keywords: Any) -> Any:
            if arguments.quantization == METHOD:
                _redirect(arguments)
            return create(arguments, *others, **keywords)

        return wrapper

    for name in ("create_engine_config", "create_model_config"):
        setattr(EngineArgs, name, after_redirection(getattr(EngineArgs, name)))


class GgufLoader(BaseModelLoader):  # type: ignore[misc]
    def download_model(self, model_config: Any) -> None:
        """The file is there already."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        from bitkiln._checkpoint import Checkpoint

        checkpoint = Checkpoint(model_config.model)
        return ((name, checkpoint._tensor(name)) for name in checkpoint._tensor_names())

    def load_weights(self, model: Any, model_config: Any) -> None:
        model.load_weights(self.get_all_weights(model_config, model))


def _redirect(arguments: Any) -> None:
    from bitkiln._gguf import open_gguf

    name = str(arguments.model)
    root = Path(envs.VLLM_CACHE_ROOT, "bitkiln")
    if Path(name).parent == root:
        return
    repository, _, file = name.partition(":")
    if file.endswith(".gguf") and not os.path.exists(name):
        hub = {"revision": arguments.revision, "cache_dir": arguments.download_dir}
        checkpoint = open_gguf(repository, file, **hub, token=arguments.hf_token)
    else:
        checkpoint = open_gguf(name)
    if checkpoint is None:
        return
    if arguments.load_format not in ("auto", "gguf", "dummy", METHOD):
        raise Error(
            f"{name} is a GGUF file, which --load-format {arguments.load_format} cannot read"
        )
    has_own_tokenizer = arguments.tokenizer in (None, name)
    with_tokenizer = has_own_tokenizer and not arguments.skip_tokenizer_init
    arguments.model = str(_directory_for(checkpoint, with_tokenizer, root))
    arguments.served_model_name = arguments.served_model_name or name
    arguments.tokenizer = None if has_own_tokenizer else arguments.tokenizer
    arguments.load_format = "dummy" if arguments.load_format == "dummy" else METHOD


def _directory_for(checkpoint: Checkpoint, with_tokenizer: bool, root: Path) -> Path:
    """Its name is the same at each start, since vLLM's compiled graphs are cached by it."""
    import transformers

    from bitkiln._gguf import parts_of
    from bitkiln._tokenizer import read_tokenizer
    from bitkiln.integrations.transformers._entry import gguf_config

    config = gguf_config(checkpoint)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.quantization_config = checkpoint.config
    parts = [Path(part).absolute() for part in parts_of(checkpoint._gguf_file)]
    stamps = [(str(part), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
    identity = repr([stamps, config.to_json_string(), with_tokenizer])
    directory = root / hashlib.sha256(identity.encode()).hexdigest()[:32]
    if directory.is_dir():
        return directory
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as temporary:
        config.save_pretrained(staged := Path(temporary, "model"))
        for part in parts:
            (staged / part.name).symlink_to(part)
        if with_tokenizer:
            read_tokenizer(checkpoint._gguf_file).save_pretrained(staged)
        try:
            staged.rename(directory)
        except OSError:
            if not directory.is_dir():  # otherwise another process has just made it
                raise
    return directory
