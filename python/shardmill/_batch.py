"""What is made of a batch alone: micro-batches and attention masks."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ._errors import InvalidError
from ._host import on_host, remember

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray
    from torch.nn.attention.flex_attention import BlockMask

Batch = dict[str, Any]
"""Torch tensors or numpy arrays, by name."""

Visibility = Callable[..., "torch.Tensor"]
"""Whether a query sees a key, from their row, head and columns, as FlexAttention asks it."""

NO_LOSS = -100


def micro_batches(batch: Mapping[str, Any], rows: int) -> list[Batch]:
    """Cuts a batch into views of up to `rows` rows, each with its own counts and boundaries."""
    if rows < 1:
        raise InvalidError(f"a micro-batch needs at least one row, not {rows}")
    total = len(batch["input_ids"])
    bounds = on_host(batch["cu_seqlens"]) if "cu_seqlens" in batch else None
    parts = []
    for start in range(0, total, rows):
        part = {
            name: array[start : start + rows] if array.ndim == 2 else array
            for name, array in batch.items()
        }
        part["loss_tokens"] = (part["targets"] != NO_LOSS).sum()
        if bounds is not None:
            width = int(bounds[-1]) // total
            part |= _boundaries(batch["cu_seqlens"], bounds, start * width, (start + rows) * width)
        parts.append(part)
    return parts


def _boundaries(array: Any, bounds: "NDArray[Any]", first: int, last: int) -> Batch:
    """Those from token `first` to `last`. `bounds` has the values of `array` on the host."""
    inside = slice(int(bounds.searchsorted(first)), int(bounds.searchsorted(last, "right")))
    own = bounds[inside] - first
    longest = np.array(np.diff(own).max(), np.int64)
    if isinstance(array, np.ndarray):
        return {"cu_seqlens": own, "max_seqlen": longest}
    import torch

    remember(tensor := array[inside] - first, own)
    return {"cu_seqlens": tensor, "max_seqlen": torch.from_numpy(longest)}


def attention_mask(batch: Mapping[str, Any], dtype: "torch.dtype | None" = None) -> "torch.Tensor":
    """A decoder's mask, `[rows, 1, seq_len, seq_len]`: causal, within documents, open in prefixes.

    It is additive, in `dtype` or torch's default, which suits SDPA and eager attention alike.
    With `torch.bool` it is True where attention is allowed, which only SDPA understands. It has
    no sliding window, and is for attention of your own: a transformers model takes `model_inputs`.
    """
    check_maskable(batch)
    return dense(visibility(batch), batch["input_ids"], dtype)


def block_mask(batch: Mapping[str, Any]) -> "BlockMask":
    """The same mask for FlexAttention."""
    check_maskable(batch)
    return sparse(visibility(batch), batch["input_ids"])


def check_maskable(batch: Mapping[str, Any]) -> None:
    """Refuses a batch that is not torch tensors of a decoder's whole rows."""
    if "decoder_input_ids" in batch:
        raise InvalidError("an encoder-decoder's batch holds its own attention_mask")
    if isinstance(batch["input_ids"], np.ndarray):
        raise InvalidError('masks are made of torch tensors; give the loader framework="torch"')
    if "cu_seqlens" in batch:
        sliced = int(on_host(batch["cu_seqlens"])[-1]) != batch["input_ids"].numel()
    else:
        sliced = "position_ids" in batch and "segment_ids" not in batch
    if sliced:
        raise InvalidError(
            "a context-parallel slice attends to other ranks' columns, which its mask would leave "
            "out; give cu_seqlens to the attention that joins the slices, or make the mask from "
            "whole rows"
        )


def visibility(
    batch: Mapping[str, Any], window: int | None = None, chunk: int | None = None
) -> Visibility:
    """Which tokens see which, optionally within a sliding `window` or chunks of each document."""
    segments, prefix = batch.get("segment_ids"), batch.get("prefix_mask")
    positions = batch.get("position_ids")

    def sees(row: Any, _head: Any, query: "torch.Tensor", key: "torch.Tensor") -> "torch.Tensor":
        seen = key <= query
        if prefix is not None:
            seen = seen | (prefix[row, query] & prefix[row, key])
        if segments is not None:
            seen = seen & (segments[row, query] == segments[row, key])
        if window is not None:
            seen = seen & (key > query - window) & (key < query + window)
        if chunk is not None:
            if positions is not None:
                query, key = positions[row, query], positions[row, key]
            seen = seen & (query // chunk == key // chunk)
        return seen

    return sees


def dense(sees: Visibility, ids: "torch.Tensor", dtype: "torch.dtype | None") -> "torch.Tensor":
    """The mask for SDPA or eager attention over the rows `ids`."""
    import torch

    (rows, length), device = ids.shape, ids.device
    row, place = torch.arange(rows, device=device), torch.arange(length, device=device)
    seen = sees(row[:, None, None], row, place[:, None], place)
    seen = seen.expand(rows, length, length)[:, None]
    if dtype == torch.bool:
        return seen
    mask = torch.zeros(seen.shape, dtype=dtype, device=device)
    return mask.masked_fill_(~seen, torch.finfo(mask.dtype).min)


def sparse(sees: Visibility, ids: "torch.Tensor") -> "BlockMask":
    """The mask for FlexAttention over the rows `ids`."""
    from torch.nn.attention.flex_attention import create_block_mask

    rows, length = ids.shape
    return create_block_mask(sees, rows, None, length, length, ids.device)
