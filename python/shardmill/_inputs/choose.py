"""Finds the style that suits a model, or refuses the model."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .._errors import InvalidError
from .styles import Style, attention_of, candidates, text_config
from .trial import CROSSES, MismatchError, Trial


@dataclass(frozen=True)
class Needs:
    """What batches ask of a model."""

    documents: bool
    prefix: bool


class UnsuitedError(InvalidError):
    """A model cannot take some batches."""

    # What it does wrong, as the rest of a sentence that starts with its name.
    fault = ""
    # Whether it could take them one row at a time.
    takes_one_row = False
    # The length of the longest rows that it could take, if shorter rows are a remedy.
    longest_row: int | None = None


@dataclass
class _Findings:
    """What is known of one model. It must not refer to the model, which would keep that alive."""

    config: Any
    # By needs, attention and dtype: the longest rows that were tried, and the style for them.
    styles: dict[tuple[Needs, str, Any], tuple[int, Style]] = field(default_factory=dict)


_FINDINGS: "weakref.WeakKeyDictionary[Any, _Findings]" = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def inputs_for(module: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    needs = Needs(documents="segment_ids" in batch, prefix="prefix_mask" in batch)
    return choose(module, needs, batch["input_ids"]).inputs(batch)


def name_of(module: Any) -> str:
    """The class of the model in `module` and its `model_type`, for messages."""
    model = _model_in(_unwrapped(module))
    kind = getattr(getattr(model, "config", None), "model_type", None)
    return type(model).__name__ + (f" ({kind})" if kind else "")


def choose(module: Any, needs: Needs, ids: torch.Tensor) -> Style:
    """The style for rows such as `ids`. Only the first call, or one with longer rows, is slow."""
    module, (rows, length) = _unwrapped(module), ids.shape
    if (findings := _FINDINGS.get(module)) is None:
        findings = _FINDINGS[module] = _Findings(text_config(_model_in(module)))
    key = needs, attention_of(findings.config), next(module.parameters()).dtype
    if (found := findings.styles.get(key)) and found[0] >= length:
        style = found[1]
    else:
        style, is_sure = _search(module, needs, ids)
        # Blank weights hide any fault, and suffer from none, so the next call tries again.
        if is_sure:
            findings.styles[key] = length, style
    if style.one_row and rows > 1:
        fault = "keeps documents apart only in a batch of one row"
        error = _refusal(_model_in(module), needs, fault, "use micro_batches(batch, 1)")
        error.takes_one_row = True
        raise error
    return style


def check_causal(module: Any, ids: torch.Tensor) -> None:
    """Raises `MismatchError` if a model sees its own targets in rows without any mask."""
    trial = Trial(module, text_config(_model_in(module)), ids)
    with trial.running():
        trial.check(None, documents=False, prefix=False)


def _search(module: Any, needs: Needs, ids: torch.Tensor) -> tuple[Style, bool]:
    """The first style that passes a trial, and whether that trial could tell."""
    model = _model_in(module)
    config = text_config(model)
    attention = attention_of(config)
    if "flash" in attention and needs.prefix:
        raise _refusal(model, needs, "cannot see a prefix both ways")
    if _has_recurrence(model):
        raise _refusal(model, needs, "has recurrent or convolutional layers")
    for longest, fault in _length_limits(config) if needs.documents else ():
        if ids.shape[1] > longest:
            refusal = _refusal(model, needs, fault, f"lower seq_len to {longest}")
            refusal.longest_row = longest
            raise refusal
    trial, mismatches, failures = Trial(module, config, ids), [], []
    with trial.running():
        for style in candidates(model, attention, ids.shape[1], prefix=needs.prefix):
            try:
                return style, trial.check(style, documents=needs.documents, prefix=needs.prefix)
            except MismatchError as error:
                mismatches.append(str(error))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # A model that is given arguments that it does not expect may raise anything.
                failures.append(error)
    if mismatches:
        # A style that did keep the documents apart tells more of what is wrong.
        raise _refusal(model, needs, next((it for it in mismatches if it != CROSSES), CROSSES))
    cause = str(failures[0]).partition("\n")[0]
    raise _refusal(model, needs, f"fails on a trial batch ({cause})") from failures[0]


def _unwrapped(module: Any) -> Any:
    """Takes off the wrappers that a forward pass does not need. Those that shard weights stay."""
    if not isinstance(module, torch.nn.Module):
        raise InvalidError(f"the model must be a torch module, not {type(module).__name__}")
    if isinstance(module, DistributedDataParallel | DataParallel):
        return _unwrapped(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _model_in(module: Any) -> Any:
    """The outermost transformers model in `module`, or else `module` itself."""
    return next((it for it in module.modules() if hasattr(type(it), "config_class")), module)


def _has_recurrence(model: Any) -> bool:
    """Such layers ignore masks. A trial may miss that while their weights are still near 0."""
    if not hasattr(model, "get_decoder"):
        return False
    # Beside its list of layers, a decoder may hold towers for sound or images, which text skips.
    stacks = [it for it in model.get_decoder().children() if isinstance(it, torch.nn.ModuleList)]
    layers = (it for stack in stacks for it in stack.modules() if isinstance(it, torch.nn.Conv1d))
    types = getattr(text_config(model), "layer_types", None) or ()
    return "linear_attention" in types or any(layer.kernel_size[0] > 1 for layer in layers)


def _length_limits(config: Any) -> Iterator[tuple[int, str]]:
    """The longest rows in which packed documents keep their own logits, each with its reason.

    Past these limits the logits change too little, or at too few tokens, for a trial to see.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    rescales = "scales its rotary positions by the longest document in a batch"
    for part in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if part.get("rope_type") == "dynamic":
            yield config.max_position_embeddings, rescales
        if part.get("rope_type") == "longrope" and "original_max_position_embeddings" in part:
            yield part["original_max_position_embeddings"], rescales
    if getattr(config, "attn_temperature_tuning", False):
        yield config.floor_scale - 1, "scales attention by a token's column in the row"


def _refusal(model: Any, needs: Needs, fault: str, remedy: str | None = None) -> UnsuitedError:
    name, attention = name_of(model), attention_of(text_config(model))
    wants = ["document masks"] * needs.documents + ["a prefix"] * needs.prefix
    others = ["the causal objective"] * needs.prefix
    others += ['packing="none" in place of document_masks'] * needs.documents
    usual = "use " + ", and ".join(others)
    if attention not in ("", "sdpa", "eager"):
        name, usual = f"{name} with {attention}", f"try sdpa or eager attention, or {usual}"
    error = UnsuitedError(
        f"{name} cannot take {' with '.join(wants)}: it {fault}; {remedy or usual}"
    )
    error.fault = fault
    return error
