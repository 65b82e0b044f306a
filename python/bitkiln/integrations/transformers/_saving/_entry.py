from __future__ import annotations

import collections
import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, naming
from bitkiln._replacement import replacing
from bitkiln.integrations.transformers._plan import UNWRITTEN_FORMATS, make_plan
from bitkiln.integrations.transformers._saving import _destination
from bitkiln.integrations.transformers._saving._configs import write_configs
from bitkiln.integrations.transformers._saving._dense import plan_dense, untied_keys
from bitkiln.integrations.transformers._saving._detaching import check_stamps
from bitkiln.integrations.transformers._saving._files import write_weights
from bitkiln.integrations.transformers._saving._origin import Origin
from bitkiln.integrations.transformers._saving._plan import Plan
from bitkiln.integrations.transformers._saving._quantized import plan_quantized
from bitkiln.integrations.transformers._saving._state import State
from bitkiln.integrations.transformers._saving._structure import Structure
from bitkiln.integrations.transformers._saving._unused import plan_unused
from bitkiln.integrations.transformers._sources import read_joined


def attach(model: Any, origin: Origin | None) -> None:
    """Gives the model, and each model inside it, the save_pretrained below.

    None stands for a model of which this process holds only a share.
    """
    for name, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel):
            module._bitkiln_origin = origin, f"{name}." if name else ""
            module.save_pretrained = functools.partial(save_pretrained, module)


def forget_quantization(model: Any) -> None:
    """After this, every weight is saved dense."""
    origin = _origin_of(model)[0]
    attach(model, origin and dataclasses.replace(origin, bundles=(), is_dequantized=True))


def _origin_of(model: Any) -> tuple[Origin | None, str]:
    found: tuple[Origin | None, str] | None = vars(model).get("_bitkiln_origin")
    if found is not None:
        return found
    # A model that an earlier release pickled knows only the stored names of its layers.
    sources = (source for each in model.hf_quantizer.sources.values() for source in each)
    names = {f"{source.name}.weight": f"{source.target}.weight" for source in sources}
    return Origin(dict(model.config.quantization_config), names=names), ""


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, Any] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    token: str | bool | None = None,
    save_peft_format: bool = True,
    save_original_format: bool = True,
    distributed_checkpoint: bool = False,
    **keywords: Any,
) -> None:
    """Takes the place of Transformers' method, and has its arguments."""
    if distributed_checkpoint:
        raise Error("a model with packed layers cannot be saved as a distributed checkpoint")
    if variant and "/" in variant:
        raise Error(f"variant is {variant!r}, but must be a part of a file's name")
    is_first_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
    origin, prefix = _origin_of(model)
    if origin is None and not saves_adapter:
        raise Error("a model loaded with tp_plan holds only a share of each layer; load it whole")
    if not is_main_process or not is_first_rank:
        return

    directory = Path(save_directory)
    try:
        if origin is None or saves_adapter:
            with replacing(directory, list) as staged:
                type(model).save_pretrained(
                    model, staged, state_dict=state_dict, save_peft_format=save_peft_format
                )
                files = os.listdir(staged)
        else:
            plan = Plan(origin, prefix, model)
            files = _save_model(model, plan, directory, state_dict, variant, max_shard_size)
    except OSError as error:
        raise Error(f"cannot save to {directory}: {error}") from error
    if push_to_hub:
        _push(directory, files, token, **keywords)


def _save_model(
    model: Any,
    plan: Plan,
    directory: Path,
    state_dict: Mapping[str, Any] | None,
    variant: str | None,
    max_shard_size: int | str,
) -> list[str]:
    prefix = plan.names.prefix
    unwritten = UNWRITTEN_FORMATS.get(plan.origin.quantization_config.get("quant_method", ""))
    if unwritten is not None and not plan.origin.is_dequantized:
        raise Error(
            f"bitkiln does not write {unwritten}. Keep the model with torch.save(model), or call "
            "its dequantize() first"
        )
    for name, module in model.named_modules():
        if hasattr(module, "base_layer"):
            raise Error(f"{name} has an adapter: call save_pretrained on the PeftModel")
    _destination.check_no_adapter(directory)
    check_stamps(plan.origin.offloaded_from)
    structure = Structure(model, prefix, plan.origin.shapes)
    state = State.of(model, prefix, state_dict)
    for key, shape in structure.absent_biases().items():
        state.add_bias(key, torch.zeros(shape, dtype=model.dtype))
    is_whole = state_dict is None or state.covers(structure.shapes)
    untied = untied_keys(state, model, prefix)
    plan_quantized(plan, state)
    structure.check_additions(plan.quantized)
    plan_dense(plan, state, structure, untied)
    plan_unused(plan, structure.shapes)

    with replacing(directory, lambda: _destination.superseded_files(directory, variant)) as staged:
        config = write_configs(staged, model, plan, untied)
        write_weights(staged, plan.tensors, variant, max_shard_size)
        if plan.to_verify and not structure.foreign and is_whole:
            _verify(staged, structure.build(config), plan, state)
        _destination.check_other_variants(directory, staged, variant)
        return os.listdir(staged)


def _verify(staged: Path, built: Any, plan: Plan, state: State) -> None:
    """Reads back each layer that has a new name or new tensors, as loading would."""
    checkpoint, sources = Checkpoint(staged), collections.defaultdict(list)
    with naming("the saved model would not load"):
        loading = make_plan(
            built, get_model_conversion_mapping(built), checkpoint, None, built.dtype
        )
        for source in loading.sources:
            sources[plan.names.prefix + source.name].append(source)
        for name in sorted(plan.to_verify & sources.keys() & state.packed.keys()):
            if (
                read_joined(sources[name], checkpoint).fingerprint()
                != state.packed[name].fingerprint
            ):
                raise Error(
                    f"{name} would get another weight, because the quantization config does not "
                    "describe it, or the format treats that place in a way of its own"
                )


def _push(
    directory: Path,
    files: list[str],
    token: str | bool | None,
    repo_id: str | None = None,
    private: bool | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
    **_others: Any,
) -> None:
    hub = huggingface_hub.HfApi(token=token)
    repository = hub.create_repo(
        repo_id or directory.absolute().name, private=private, exist_ok=True
    )
    hub.create_commit(
        repository.repo_id,
        [huggingface_hub.CommitOperationAdd(name, directory / name) for name in files],
        commit_message=commit_message or "Upload model",
        create_pr=create_pr,
    )
