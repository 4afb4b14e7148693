"""The loader, the batches and the state of a loop over Megatron-Core.

`docs/integrations/megatron.md` is the manual. A `sharded_state_dict()` needs nothing from here: any
`Checkpointer` takes one.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from .._batch import NO_LOSS, Batch, attention_mask
from .._batch import micro_batches as cut
from .._errors import InvalidError
from .._host import on_host
from .._loader import Loader
from .._locations import Location
from .._versions import require

require("megatron-core", least="0.21", tested="0.21", extra="megatron", module="megatron")

import torch  # noqa: E402
from megatron.core import parallel_state  # noqa: E402

from .._frameworks.megatron import entries as _  # noqa: E402, F401 (it registers handlers)
from .._frameworks.megatron import training  # noqa: E402

__all__ = ["loader", "micro_batches", "state"]


def loader(
    data: Location | Mapping[Any, Any],
    seq_len: int,
    global_batch_size: int | Mapping[int, int],
    **options: Any,
) -> Loader:
    """A `Loader` with this rank's rows and columns, after `initialize_model_parallel`.

    Ranks that share a model's weights get the same rows. `options` are the `Loader`'s.
    """
    ranks: dict[str, Any] = {
        "rank": parallel_state.get_data_parallel_rank(),
        "world_size": parallel_state.get_data_parallel_world_size(),
    }
    if (context_size := parallel_state.get_context_parallel_world_size()) > 1:
        ranks["context_rank"] = parallel_state.get_context_parallel_rank()
        ranks |= {"context_size": context_size, "context_layout": "zigzag"}
    return Loader(data, seq_len, global_batch_size, **ranks, **options)


def micro_batches(batch: Batch, micro_batch_size: int) -> Iterator[Batch]:
    """The `data_iterator` of one step, whose items have the names that `GPTDataset` gives.

    Those are `tokens`, `labels`, `loss_mask`, `position_ids` and `attention_mask`. The mask is
    None, for causal attention, unless whole rows have document masks.

    Transformer Engine's causal attention ignores a mask, so give it `cu_seqlens` instead.
    """
    if (rows := len(batch["input_ids"])) % max(micro_batch_size, 1):
        raise InvalidError(f"micro_batch_size {micro_batch_size} must divide a rank's {rows} rows")
    return map(_renamed, cut(batch, micro_batch_size))


def _renamed(batch: Batch) -> Batch:
    tokens, targets = batch["input_ids"], batch["targets"]
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    has_documents = "cu_seqlens" in batch and on_host(batch["cu_seqlens"])[-1] == tokens.numel()
    is_masked = has_documents or "prefix_mask" in batch
    return batch | {
        "tokens": tokens,
        "labels": targets.clamp(min=0),
        "loss_mask": (targets != NO_LOSS).float(),
        "position_ids": batch.get("position_ids", positions),
        # In Megatron, True hides a token.
        "attention_mask": ~attention_mask(batch, torch.bool) if is_masked else None,
    }


def state(
    model: Any,
    optimizer: Any = None,
    scheduler: Any = None,
    *,
    metadata: Mapping[str, Any] | None = None,
    **entries: Any,
) -> dict[str, Any]:
    """A state for a `Run` or a `Checkpointer`, which a load puts straight into these objects.

    Args:
        model: A model or a list of its chunks, with or without Megatron's wrappers.
        optimizer: One of Megatron's, or one of PyTorch's such as Adam.
        scheduler: Its `OptimizerParamScheduler`, or one of PyTorch's.
        metadata: Plain values for `sharded_state_dict`, such as `distrib_optim_sharding_type`.
        entries: The rest of the state, such as `loader=`.
    """
    chunks = model if isinstance(model, list | tuple) else [model]
    sharded = training.ShardedModel(
        chunks, optimizer, {**training.DEFAULT_METADATA, **(metadata or {})}
    )
    own: dict[str, Any] = {"model": sharded, "rng": training.Generators()}
    if optimizer is not None:
        own["optimizer"] = training.ShardedOptimizer(sharded)
    if scheduler is not None:
        own["opt_param_scheduler"] = scheduler
    return own | entries
