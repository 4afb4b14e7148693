"""The `models.json` that a save attaches. `docs/format-checkpoint.md` is its specification."""

import copy
import json
import logging
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from .. import _native
from .._loader import Loader
from .models import is_peft, models_in, saved_tensors

MODELS = "models.json"

# Describing a model takes milliseconds for which training would wait, so it is done again only
# when the settings that the description came from have changed.
_described: weakref.WeakKeyDictionary[Any, tuple[Any, str]] = weakref.WeakKeyDictionary()
_data_files: weakref.WeakKeyDictionary[Loader, dict[str, bytes]] = weakref.WeakKeyDictionary()


def attachments(owners: Sequence[tuple[str, object]]) -> dict[str, bytes]:
    records = [
        f'{{"key": {json.dumps(key)}, "path": {json.dumps(path)}, {_description(model)[1:]}'
        for key, owner in owners
        for path, model in models_in(owner)
    ]
    if not records:
        return {}
    files = {MODELS: f"[{', '.join(records)}]\n".encode()}
    # A later loader is likely to be for validation.
    loader = next((owner for _, owner in owners if isinstance(owner, Loader)), None)
    if loader is None:
        return files
    if loader not in _data_files:
        _data_files[loader] = _native.data_files(loader._loader)
    return files | _data_files[loader]


def _description(model: Any) -> str:
    """All of a record but its place, as a JSON object that is never empty."""
    base = model.get_base_model() if is_peft(model) else model
    adapters = getattr(model, "peft_config", None) or {}
    parts = [getattr(base, "config", None), getattr(base, "generation_config", None)]
    settings: list[Any] = [_fields(part) for part in (*parts, *adapters.values())]
    if adapters:
        trained = [parameter.requires_grad for parameter in model.parameters()]
        settings += [
            list(adapters),
            trained,
            getattr(model, "active_adapter", None) if is_peft(model) else None,
        ]
    try:
        if model not in _described or _described[model][0] != settings:
            _described[model] = copy.deepcopy(settings), json.dumps(_describe(model, base))
    except Exception as error:
        # A config may hold anything, and a checkpoint is worth more than its description.
        message = "the config of the %s is not saved, so an export needs it as assets: %r"
        logging.getLogger("shardmill").warning(message, type(model).__name__, error)
        return '{"config": null}'
    return _described[model][1]


def _fields(config: object) -> dict[str, Any]:
    """A config's fields. Some configs with parts raise if they are compared whole."""
    fields = getattr(config, "__dict__", {}).items()
    return {name: _fields(it) if isinstance(it, PreTrainedConfig) else it for name, it in fields}


def _describe(model: Any, base: Any) -> dict[str, Any]:
    record: dict[str, Any] = {"config": None}
    if isinstance(base, PreTrainedModel):
        config = copy.deepcopy(base.config)
        config.architectures = [type(base).__name__.removeprefix("FSDP")]
        config.dtype = base.dtype
        record["config"] = config.to_json_string()
        generation = getattr(base, "generation_config", None)
        if generation is not None:
            record["generation_config"] = generation.to_json_string(keys_to_pop=["compile_config"])
        names = list(saved_tensors(base))
        record["float32"] = {
            dtype: kept_in_float32(base, names, dtype) for dtype in ("bfloat16", "float16")
        }
    if getattr(model, "peft_config", None):
        from .adapters import describe_adapters

        record["adapters"] = describe_adapters(model, base)
    return record


def kept_in_float32(model: Any, names: Iterable[str], dtype: str) -> list[str]:
    """The names that the model's class keeps in float32 when it is loaded as `dtype`."""
    patterns = [
        pattern.replace("*", ".*") for pattern in model._get_dtype_plan(getattr(torch, dtype))
    ]
    search = re.compile("|".join(patterns)).search
    return [name for name in names if patterns and search(name)]
