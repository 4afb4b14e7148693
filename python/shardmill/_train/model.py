"""Making a transformers model from `--model`."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file

from .. import _native
from .._errors import InvalidError
from .._frameworks.transformers.models import on_meta_device
from .._frameworks.transformers.record import mark_whole
from .._inputs.choose import Needs, UnsuitedError, check_causal, choose
from .._inputs.styles import attention_of
from .._inputs.trial import MismatchError
from .weights import Weights

TINY = "tiny"
_VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt")


def find_config(options: SimpleNamespace) -> Any:
    """The model's config, with the run's dropout."""
    if options.model == TINY:
        config: Any = transformers.LlamaConfig(
            hidden_size=64,
            intermediate_size=192,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=options.seq_len,
            tie_word_embeddings=True,
        )
    else:
        folder = Path(options.model)
        remedy = "give a model's name on the Hub, a folder with a config.json, or tiny"
        is_url = _native.local_path(options.model) != options.model
        is_path = is_url or folder.exists() or options.model.startswith((".", "/"))
        if is_path and not (folder / "config.json").is_file():
            raise InvalidError(f"there is no model at {options.model}; {remedy}")
        with failing_as(f"cannot read the config of {options.model}", remedy):
            config = transformers.AutoConfig.from_pretrained(options.model, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        for name, value in list(vars(part).items()):
            if ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float):
                setattr(part, name, options.dropout)
            elif name.endswith("layerdrop"):
                # Ranks that skipped different layers would wait for each other for ever.
                setattr(part, name, 0.0)
    return config


def describe(options: SimpleNamespace, config: Any) -> dict[str, Any]:
    """What the model asks of its data."""
    if type(config) not in _family(config)._model_mapping:
        raise InvalidError(
            f"{options.model} is a {config.model_type}, which does not predict text; "
            "choose a causal or an encoder-decoder language model"
        )
    text = config.get_text_config()
    # Rotary positions are computed, so such a model can learn longer rows than it has seen.
    rotary = getattr(text, "rope_parameters", None)
    longest = 0 if rotary else getattr(text, "max_position_embeddings", None) or 0
    pretrained = is_pretrained(options)
    tokenizer = _own_tokenizer(options.model) if pretrained else None
    added = {} if tokenizer is None else tokenizer.added_tokens_decoder
    return {
        "encoder_decoder": config.is_encoder_decoder,
        "vocab_size": None if options.model == TINY else text.vocab_size,
        "max_seq_len": longest if longest > 0 else None,
        "pretrained": pretrained,
        "tokens": None if tokenizer is None else tokenizer.get_vocab(),
        "special_ids": [number for number, token in added.items() if token.special],
    }


def is_pretrained(options: SimpleNamespace) -> bool:
    return options.model != TINY and not options.from_scratch


def is_decided_by(config: Any) -> bool:
    """Whether `from_pretrained` makes the model that `from_config` does, but for its values.

    Files may break a tie, quantized ones change the modules, and a load unfreezes every weight.
    """
    if any(hasattr(part, "quantization_config") for part in (config, config.get_text_config())):
        return False
    with suppress(Exception):
        model = on_meta_device(_family(config)._model_mapping[type(config)], config, torch.float32)
        is_frozen = any(not weight.requires_grad for weight in model.parameters())
        return not (model.all_tied_weights_keys or is_frozen)
    return False


def find_attention(options: SimpleNamespace, device: torch.device) -> str | None:
    """The run's attention, where the device has it. A GPU's run may be resumed on the CPU."""
    attention: str | None = options.attention
    if device.type == "cpu" and attention not in (None, "sdpa", "eager"):
        if os.environ.get("RANK", "0") == "0":
            message = "--attention %s trains only on a GPU, so this job uses the model's default"
            logging.getLogger("shardmill").warning(message, attention)
        return None
    return attention


def build(
    options: SimpleNamespace, config: Any, vocabulary: dict[str, Any], weights: Weights
) -> Any:
    """The model in fp32, the same on every rank. It is on the CPU, but for what `weights` has."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(options.seed)
    if options.model == TINY:
        config.vocab_size = vocabulary["size"]
        config.bos_token_id, config.eos_token_id = vocabulary["bos"], vocabulary["eos"]
    settings: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    other = ""
    if options.attention:
        settings["attn_implementation"], other = options.attention, ", or change --attention"
    if not is_pretrained(options):
        remedy = f"check its config.json{other}"
        with failing_as(f"cannot build {options.model}", remedy), weights.deferring():
            model = _family(config).from_config(config, **settings)
        if options.model != TINY:
            with suppress(OSError):
                generation = transformers.GenerationConfig.from_pretrained(options.model)
                model.generation_config = generation
    else:
        remedy = f"--from-scratch starts from random weights{other}"
        # Kernels from the Hub would be chosen by the device that the model is on for now.
        settings["use_kernels"] = False
        with failing_as(f"cannot load the weights of {options.model}", remedy), weights.deferring():
            model = _family(config).from_pretrained(options.model, config=config, **settings)
    model.config.architectures = [type(model).__name__]
    mark_whole(model)
    return model.train()


def checkpoint_activations(options: SimpleNamespace, model: Any) -> None:
    with failing_as(f"cannot recompute the layers of {options.model}", "leave that flag out"):
        model.gradient_checkpointing_enable({"use_reentrant": False})


def _family(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _has_prefix(options: SimpleNamespace) -> bool:
    """Whether a decoder's batches hold a `prefix_mask`."""
    return options.objective not in (None, "causal")


def check_attention(options: SimpleNamespace, model: Any, device: torch.device) -> None:
    """Refuses a decoder that would see its own targets, or that the run's masks do not hold."""
    if model.config.is_encoder_decoder:
        return
    needs = Needs(options.document_masks, _has_prefix(options))
    rows = 1 if options.micro_batch_size == 1 else 2
    ids = torch.zeros(rows, options.seq_len, dtype=torch.long, device=device)
    if not (needs.documents or needs.prefix):
        remedy = "choose a causal or an encoder-decoder language model"
        with failing_as(f"{options.model} fails on a trial batch", remedy):
            try:
                return check_causal(model, ids)
            except MismatchError as error:
                fault = str(error)
        raise InvalidError(f"{options.model} {fault}; {remedy}")
    try:
        choose(model, needs, ids)
    except UnsuitedError as error:
        remedies = ["--objective causal"] * needs.prefix
        remedies += ["--packing none in place of --document-masks"] * needs.documents
        remedy = ", and ".join(remedies)
        if error.takes_one_row:
            remedy = "--micro-batch-size 1"
        elif error.longest_row:
            remedy = f"--seq-len {error.longest_row}"
        elif attention_of(model.config) not in ("sdpa", "eager"):
            remedy = f"--attention sdpa or eager, or else {remedy}"
        name = f"{options.model} ({model.config.model_type})"
        raise InvalidError(f"{name} {error.fault}; use {remedy}") from error


def _own_tokenizer(name: str) -> Any:
    """The tokenizer that comes with a model, or None."""
    with failing_as(f"cannot read the tokenizer of {name}", "fix or remove its files"):
        find = partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
        if path := find("tokenizer.json"):
            return transformers.PreTrainedTokenizerFast(tokenizer_file=path)
        if any(map(find, _VOCABULARY_FILES)):
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return None


@contextmanager
def failing_as(what: str, remedy: str) -> Iterator[None]:
    """transformers and the libraries below it raise errors of many classes for bad files."""
    try:
        yield
    except InvalidError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split("\n\n")[0].split()).rstrip(".")
        raise InvalidError(f"{what} ({cause}); {remedy}") from error
