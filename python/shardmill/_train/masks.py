"""Makes transformers' attention masks cost a step neither memory in each layer nor a wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# SDPA pads a copy of a mask whose rows do not start at multiples of this.
_ALIGNMENT = 16
# It gives a masked key no weight at all, and unlike an infinity it makes no NaN in any kernel.
_MASKED = torch.finfo(torch.float16).min


@contextmanager
def lean_masks(*, has_documents: bool) -> Iterator[None]:
    """Surrounds forward and backward passes. It changes none of their results."""
    attend, find = ALL_ATTENTION_FUNCTIONS["sdpa"], masking_utils.find_packed_sequence_indices
    ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_with_shared_mask, attend)
    # transformers asks the device whether a row has several documents. The options tell us that.
    masking_utils.find_packed_sequence_indices = _documents if has_documents else _no_documents
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"], masking_utils.find_packed_sequence_indices = attend, find


def _documents(position_ids: torch.Tensor) -> torch.Tensor | None:
    """Numbers each token's document within its row."""
    return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)


def _no_documents(position_ids: torch.Tensor) -> torch.Tensor | None:
    return None


def _with_shared_mask(
    attend: Callable[..., Any],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *others: Any,
    **keywords: Any,
) -> Any:
    """SDPA converts a mask to the queries' type, and keeps that copy for the backward pass."""
    mask = attention_mask
    if mask is not None and not mask.requires_grad and keywords.get("position_bias") is None:
        kind = query.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
        mask = _converted(mask, dtype)
    return attend(module, query, key, value, mask, *others, **keywords)


def _converted(mask: Any, dtype: torch.dtype) -> Any:
    """The copy is made by the first layer, and lives as long as `mask`."""
    *outer, keys = mask.shape
    if mask.dtype == dtype and keys % _ALIGNMENT == 0:
        return mask
    made_for, copy = getattr(mask, "_shardmill_copy", (None, None))
    if made_for != (dtype, mask._version):
        copy = mask.new_zeros((*outer, keys + -keys % _ALIGNMENT), dtype=dtype)[..., :keys]
        copy.masked_fill_(~mask, _MASKED) if mask.dtype == torch.bool else copy.copy_(mask)
        mask._shardmill_copy = (dtype, mask._version), copy
    return copy
