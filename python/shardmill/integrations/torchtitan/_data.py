"""A `Loader`'s steps, cut into torchtitan's flat microbatches."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import DatasetBuildContext

from ..._batch import Batch, micro_batches
from ..._errors import InvalidError
from ..._loader import Loader

# The keywords of a `Loader` that have a field here, or that torchtitan's settings decide.
_DECIDED = {
    *("data", "seed", "shuffle", "document_masks", "seq_len", "global_batch_size", "objective"),
    *("mesh", "rank", "world_size", "context_rank", "context_size", "framework", "device"),
}


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """Gives torchtitan the rows of Shardmill's datasets, the same on any number of ranks.

    A row has `training.max_context_length` tokens, which must divide a microbatch's. No row is
    padded to meet `max_num_documents`, so a microbatch with more documents is an error. It also
    serves as `validator.dataloader`, and works under torchtitan's own checkpoint manager.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        data: Any
        """A dataset's location, or a dict from locations to their weights."""
        seed: int = 0
        shuffle: bool = True
        repeat: bool = True
        """False ends after one epoch. torchtitan's validator sets it."""
        document_masks: bool = True
        """Whether attention and positions start again at each document, or only at each row."""
        options: dict[str, Any] = field(default_factory=dict)
        """Other keywords of `shardmill.Loader`, such as `packing`, `split` or `cache_dir`."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
    ) -> None:
        if decided := sorted(config.options.keys() & _DECIDED):
            raise InvalidError(
                f"dataloader.options cannot set {decided[0]}, which follows from the other settings"
            )
        self._rows, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise InvalidError(
                f"training.num_tokens_per_microbatch_per_dp_rank ({num_tokens_per_microbatch}) "
                f"must be a multiple of training.max_context_length ({max_context_length})"
            )
        self.max_num_documents = config.max_num_documents
        self._config, self._seq_len = config, max_context_length
        self._rank, self._world_size = dp_rank, dp_world_size
        # torchtitan does not tell a data loader this. Our checkpoint manager does.
        self._rows_per_step: int | None = None
        # A `Run`, which takes the loader's batches and passes them on.
        self._supervised: Iterator[Batch] | None = None
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)

    @functools.cached_property
    def loader(self) -> Loader:
        """Its steps are the optimizer's under our checkpoint manager, and else microbatches."""
        config = self._config
        weights = config.data.values() if isinstance(config.data, Mapping) else ()
        if self._rows_per_step is None and any(isinstance(it, Mapping) for it in weights):
            raise InvalidError(
                "dataloader.data has weights by step, and only Shardmill's CheckpointManager tells "
                "the loader how long a step is; use that, or fixed weights"
            )
        options: dict[str, Any] = {"epochs": None if config.repeat else 1} | config.options
        return Loader(
            config.data,
            self._seq_len,
            self._rows_per_step or self._rows * self._world_size,
            config.seed,
            rank=self._rank,
            world_size=self._world_size,
            shuffle=config.shuffle,
            document_masks=config.document_masks,
            framework="numpy",
            **options,
        )

    def __iter__(self) -> Iterator[Any]:
        for batch in self._supervised or self.loader:
            yield from map(self._microbatch, micro_batches(batch, self._rows))

    def _microbatch(self, batch: Batch) -> Any:
        """torchtitan starts a document wherever a position is 0."""
        ids = batch["input_ids"]
        positions = batch.get("position_ids")
        if positions is None:
            positions, padding = np.indices(ids.shape)[1], np.zeros(ids.shape, bool)
        else:
            padding = batch["segment_ids"] == 0
        most = self.max_num_documents
        if most is not None and (found := np.count_nonzero((positions == 0) & ~padding)) > most:
            raise InvalidError(
                f"a microbatch has {found} documents, and dataloader.max_num_documents is {most}; "
                "raise that, which changes no batch, or set document_masks=False"
            )
        tokens = TextSequence(
            input_ids=ids.ravel(),
            labels=batch["targets"].ravel(),
            positions=positions.ravel(),
            padding_mask=padding.ravel(),
        )
        return self._collate([tokens])

    def state_dict(self) -> dict[str, str]:
        """It is one text, since DCP loads only the keys that a fresh state has."""
        return {"position": json.dumps(self.loader.state_dict())}

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        self.loader.load_state_dict(json.loads(state_dict["position"]))
