"""A stand-in for flash attention, with which a trial runs on any device and in any dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

# transformers treats every name with "flash" in it as flash attention.
_NAME = "shardmill_flash_trial"


@contextmanager
def stand_in(model: Any) -> Iterator[None]:
    """Replaces the flash attention of `model`, where it takes that from transformers' registry."""
    import transformers
    from transformers.masking_utils import flash_attention_mask

    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, flash_attention_mask)
    configs = [getattr(module, "config", None) for module in model.modules()]
    before = [(it, it._attn_implementation) for it in configs if it and _has_attention(it)]
    try:
        for config, _ in before:
            config._attn_implementation = _NAME
        yield
    finally:
        # A config passes this on to its parts, so the outer ones must come first, as they do here.
        for config, attention in before:
            config._attn_implementation = attention


def _has_attention(config: Any) -> bool:
    return hasattr(config, "_attn_implementation")


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *_: Any,
    scaling: float | None = None,
    is_causal: bool | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    **__: Any,
) -> tuple[torch.Tensor, None]:
    """Like the real one, it needs the documents' bounds, or for a single row their positions."""
    rows, _heads, length, _width = query.shape
    if cu_seq_lens_q is not None:
        bounds = cu_seq_lens_q.tolist()
    elif rows == 1 and position_ids is not None and position_ids.shape == (1, length):
        bounds = sorted({0, *(position_ids[0] == 0).nonzero().flatten().tolist(), length})
    else:
        bounds = list(range(0, rows * length + 1, length))
    query, key, value = (it.transpose(0, 1).flatten(1, 2)[None] for it in (query, key, value))
    parts = [
        torch.nn.functional.scaled_dot_product_attention(
            query[:, :, start:end],
            key[:, :, start:end],
            value[:, :, start:end],
            is_causal=module.is_causal if is_causal is None else is_causal,
            scale=scaling,
            enable_gqa=True,
        )
        for start, end in pairwise(bounds)
    ]
    return torch.cat(parts, 2)[0].transpose(0, 1).unflatten(0, (rows, length)).contiguous(), None
