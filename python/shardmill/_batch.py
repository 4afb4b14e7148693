"""From a batch to what a model takes: micro-batches, attention masks and keyword arguments."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ._errors import InvalidError

if TYPE_CHECKING:
    import torch
    from torch.nn.attention.flex_attention import BlockMask

Batch = dict[str, Any]
"""Torch tensors or numpy arrays, by name."""

NO_LOSS = -100


def micro_batches(batch: Mapping[str, Any], rows: int) -> list[Batch]:
    """Cuts a batch into views of up to `rows` rows, each with its own counts and boundaries."""
    if rows < 1:
        raise InvalidError(f"a micro-batch needs at least one row, not {rows}")
    total = len(batch["input_ids"])
    parts = []
    for start in range(0, total, rows):
        part = {
            name: array[start : start + rows] if array.ndim == 2 else array
            for name, array in batch.items()
        }
        part["loss_tokens"] = (part["targets"] != NO_LOSS).sum()
        if "cu_seqlens" in batch:
            bounds = batch["cu_seqlens"]
            width = int(bounds[-1]) // total
            first, last = start * width, (start + rows) * width
            bounds = part["cu_seqlens"] = bounds[(bounds >= first) & (bounds <= last)] - first
            longest = int((bounds[1:] - bounds[:-1]).max())
            is_numpy = isinstance(bounds, np.ndarray)
            new = np.array if is_numpy else batch["max_seqlen"].new_tensor
            part["max_seqlen"] = new(longest)
        parts.append(part)
    return parts


def attention_mask(batch: Mapping[str, Any], dtype: "torch.dtype | None" = None) -> "torch.Tensor":
    """A decoder's mask, `[rows, 1, seq_len, seq_len]`: causal, within documents, open in prefixes.

    It is additive, in `dtype` or torch's default, which suits SDPA and eager attention alike.
    With `torch.bool` it is True where attention is allowed, which only SDPA understands.
    """
    import torch

    sees, (rows, length) = _sees(batch), batch["input_ids"].shape
    device = batch["input_ids"].device
    row, place = torch.arange(rows, device=device), torch.arange(length, device=device)
    seen = sees(row[:, None, None], row, place[:, None], place)
    seen = seen.expand(rows, length, length)[:, None]
    if dtype == torch.bool:
        return seen
    mask = torch.zeros(seen.shape, dtype=dtype, device=device)
    return mask.masked_fill_(~seen, torch.finfo(mask.dtype).min)


def block_mask(batch: Mapping[str, Any]) -> "BlockMask":
    """The same mask for FlexAttention."""
    from torch.nn.attention.flex_attention import create_block_mask

    rows, length = batch["input_ids"].shape
    return create_block_mask(_sees(batch), rows, None, length, length, batch["input_ids"].device)


def model_inputs(batch: Mapping[str, Any], model: Any = None) -> dict[str, Any]:
    """The keyword arguments with which a transformers model sees only what it should.

    `model` gives the mask its dtype and its kind; without it, the mask suits SDPA and eager
    attention in torch's default dtype. Compute the loss from the logits and `batch["targets"]`.
    """
    inputs = {"input_ids": batch["input_ids"], "use_cache": False}
    if "decoder_input_ids" in batch:
        return inputs | {name: batch[name] for name in ("attention_mask", "decoder_input_ids")}
    if "position_ids" in batch:
        inputs["position_ids"] = batch["position_ids"]
    if "segment_ids" not in batch and "prefix_mask" not in batch:
        return inputs
    model = getattr(model, "module", model)
    attention = str(getattr(getattr(model, "config", None), "_attn_implementation", ""))
    if "flash" in attention:
        if "prefix_mask" in batch:
            raise InvalidError(f"{attention} cannot see a prefix both ways; use sdpa or flex")
        for side in "qk":
            inputs[f"cu_seq_lens_{side}"] = batch["cu_seqlens"]
            inputs[f"max_length_{side}"] = int(batch["max_seqlen"])
    elif attention == "flex_attention":
        inputs["attention_mask"] = block_mask(batch)
    else:
        # Positions alone keep documents apart in only some models, and fail in silence.
        inputs["attention_mask"] = attention_mask(batch, getattr(model, "dtype", None))
    return inputs


def _sees(batch: Mapping[str, Any]) -> "Callable[..., torch.Tensor]":
    if "decoder_input_ids" in batch:
        raise InvalidError("an encoder-decoder's batch holds its own attention_mask")
    if isinstance(batch["input_ids"], np.ndarray):
        raise InvalidError('masks are made of torch tensors; give the loader framework="torch"')
    segments, prefix = batch.get("segment_ids"), batch.get("prefix_mask")
    if "cu_seqlens" in batch:
        sliced = int(batch["cu_seqlens"][-1]) != batch["input_ids"].numel()
    else:
        sliced = "position_ids" in batch and segments is None
    if sliced:
        raise InvalidError(
            "a context-parallel slice attends to other ranks' columns, which its mask would leave "
            "out; give cu_seqlens to the attention that joins the slices, or make the mask from "
            "whole rows"
        )

    def sees(row: Any, _head: Any, query: "torch.Tensor", key: "torch.Tensor") -> "torch.Tensor":
        seen = key <= query
        if prefix is not None:
            seen = seen | (prefix[row, query] & prefix[row, key])
        if segments is not None:
            seen = seen & (segments[row, query] == segments[row, key])
        return seen

    return sees
