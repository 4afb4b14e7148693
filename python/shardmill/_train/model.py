"""Making a transformers model from `--model`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from .._batch import model_inputs
from .._errors import InvalidError

TINY = "tiny"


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
        is_path = folder.exists() or options.model.startswith((".", "/")) or "://" in options.model
        if is_path and not (folder / "config.json").is_file():
            raise InvalidError(f"there is no model at {options.model}; {remedy}")
        with _failing_as(f"cannot read the config of {options.model}", remedy):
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
    window = getattr(text, "sliding_window", None) or options.seq_len
    if window < options.seq_len and (options.document_masks or _has_prefix(options)):
        raise InvalidError(
            f"{options.model} attends within a window of {window} tokens, which the mask for "
            f"--document-masks or --objective would replace; lower --seq-len to {window}"
        )
    # Rotary positions are computed, so such a model can learn longer rows than it has seen.
    rotary = getattr(text, "rope_parameters", None)
    longest = 0 if rotary else getattr(text, "max_position_embeddings", None) or 0
    return {
        "encoder_decoder": config.is_encoder_decoder,
        "vocab_size": None if options.model == TINY else text.vocab_size,
        "max_seq_len": longest if longest > 0 else None,
    }


def build(options: SimpleNamespace, config: Any, vocabulary: dict[str, Any]) -> Any:
    """The whole model, in fp32 on the CPU, and the same on every rank."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(options.seed)
    if options.model == TINY:
        config.vocab_size = vocabulary["size"]
        config.bos_token_id, config.eos_token_id = vocabulary["bos"], vocabulary["eos"]
    settings = {"dtype": torch.float32, "trust_remote_code": False}
    if options.model == TINY or options.from_scratch:
        with _failing_as(f"cannot build {options.model}", "check its config.json"):
            model = _family(config).from_config(config, **settings)
    else:
        remedy = "--from-scratch starts from random weights"
        with _failing_as(f"cannot load the weights of {options.model}", remedy):
            model = _family(config).from_pretrained(options.model, config=config, **settings)
    model.config.architectures = [type(model).__name__]
    if not config.is_encoder_decoder:
        _check_for_leaks(options, model.eval())
    return model.train()


def checkpoint_activations(options: SimpleNamespace, model: Any) -> None:
    with _failing_as(f"cannot recompute the layers of {options.model}", "leave that flag out"):
        model.gradient_checkpointing_enable({"use_reentrant": False})


def _family(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _has_prefix(options: SimpleNamespace) -> bool:
    """Whether a decoder's batches hold a `prefix_mask`."""
    return options.objective not in (None, "causal")


def _check_for_leaks(options: SimpleNamespace, model: Any) -> None:
    """Follows one prediction's gradient back to the tokens that it depends on.

    An encoder such as BERT sees its own targets, and a recurrent model ignores document masks.
    Both would train without complaint.
    """
    batch = {"input_ids": torch.tensor([[0, 1, 0, 1]])}
    if options.document_masks:
        batch["segment_ids"] = torch.tensor([[1, 1, 2, 2]])
        batch["position_ids"] = torch.tensor([[0, 1, 0, 1]])
    if _has_prefix(options):
        batch["prefix_mask"] = torch.tensor([[True, True, False, False]])
    embedded = []

    def keep(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output)
        return output.clone()

    remedy = "it may not take the attention mask that --document-masks and --objective need"
    with (
        _failing_as(f"{options.model} fails on a trial batch", remedy),
        model.get_input_embeddings().register_forward_hook(keep),
    ):
        logits = model(**model_inputs(batch, model)).logits
        [gradient] = torch.autograd.grad(logits[0, 2].logsumexp(0), embedded[0])
    seen = (gradient.reshape(4, -1).abs() > 0).any(1)
    if seen[3]:
        raise InvalidError(
            f"{options.model} sees the tokens that it should predict, as an encoder does; "
            "choose a causal or an encoder-decoder language model"
        )
    if options.document_masks and seen[:2].any():
        raise InvalidError(
            f"{options.model} sees across documents whatever its mask says; "
            "use --packing none in place of --document-masks"
        )


@contextmanager
def _failing_as(what: str, remedy: str) -> Iterator[None]:
    """transformers and the libraries below it raise errors of many classes for bad files."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split("\n\n")[0].split()).rstrip(".")
        raise InvalidError(f"{what} ({cause}); {remedy}") from error
