"""A loader of JAX's global arrays. `docs/integrations/jax.md` is the manual.

Checkpoints need nothing from here: a `Checkpointer` and a `Run` take JAX's arrays as they are.
"""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from .. import _loader
from .._batch import NO_LOSS, Batch
from .._errors import InvalidError
from .._locations import Location
from .._versions import require

require("jax", least="0.10", tested="0.10", extra="jax")

import jax  # noqa: E402
from jax.sharding import NamedSharding, PartitionSpec  # noqa: E402

__all__ = ["Loader"]

# The sharding says all of this.
_DECIDED = (
    "mesh",
    "rank",
    "world_size",
    "context_rank",
    "context_size",
    "context_layout",
    "framework",
    "device",
)


class Loader(_loader.Loader):
    """A `shardmill.Loader` whose batches are whole steps, as arrays with one sharding.

    Each process reads only the rows that its devices hold, if they are one of equal ranges. All
    processes take each batch, since counting its `loss_tokens` is a collective.

    With unequal ranges a process reads more, and at most the whole step. The arrays are int32,
    and the sharding may cut columns too. There is no `cu_seqlens` or `max_seqlen`; use
    `segment_ids`. A `Run`'s `row_losses` are those of the rows that this process has read.

    Args:
        sharding: That of a batch's `[rows, columns]` arrays, such as
            `NamedSharding(mesh, PartitionSpec("data"))`.
        options: Those of `shardmill.Loader`, but for ranks, `framework` and `device`.
    """

    def __init__(
        self,
        data: Location | Mapping[Any, _loader.Weight],
        seq_len: int = 2048,
        global_batch_size: int | Mapping[int, int] = 32,
        seed: int = 0,
        *,
        sharding: NamedSharding,
        **options: Any,
    ) -> None:
        if name := next((name for name in _DECIDED if name in options), None):
            raise InvalidError(f"this loader takes no {name}; its sharding says where batches go")
        is_named = isinstance(sharding, NamedSharding)
        if (
            not (is_named and isinstance(sharding.mesh, jax.sharding.Mesh))
            or len(sharding.spec) > 2
        ):
            raise InvalidError(
                "sharding must be a NamedSharding of rows and columns over devices, such as "
                f'NamedSharding(mesh, PartitionSpec("data")), not {sharding!r:.200}'
            )
        self.sharding = sharding
        self._cuts = _cuts(sharding)
        self._share, self._shares = _share_of_rows(sharding, self._cuts)
        place: dict[str, Any] = {"rank": self._share, "world_size": self._shares}
        super().__init__(
            data, seq_len, global_batch_size, seed, framework="numpy", **place, **options
        )
        replicated = NamedSharding(sharding.mesh, PartitionSpec())
        self._count = jax.jit(lambda targets: (targets != NO_LOSS).sum(), out_shardings=replicated)
        self._last_counts = (0, 0)

    def __next__(self) -> Batch:
        batch = super().__next__()
        self._last_counts = super()._counts_of(batch)
        return self._to_global(batch)

    def batch_at(self, step: int) -> Batch:
        """The batch of any step, from 1. All processes must call this."""
        return self._to_global(super().batch_at(step))

    def global_loss_tokens(self, batch: Mapping[str, Any]) -> Any:
        """The step's number of targets with loss, which the batch has already."""
        return batch["loss_tokens"]

    def _counts_of(self, batch: Mapping[str, Any]) -> tuple[Any, int]:
        return self._last_counts

    def _to_global(self, local: Batch) -> Batch:
        # `cu_seqlens` and `max_seqlen` describe one process's rows, and change their shapes.
        batch = {name: self._array(name, it) for name, it in local.items() if it.ndim == 2}
        with jax.set_mesh(self.sharding.mesh):
            counted = self._count(batch["targets"])
        return batch | {"loss_tokens": counted, "step": local["step"]}

    def _array(self, name: str, local: Any) -> Any:
        rows, columns = local.shape
        shape, first = (rows * self._shares, columns), rows * self._share
        if any(size % count for size, count in zip(shape, self._cuts, strict=True)):
            raise InvalidError(
                f"{name} has {shape[0]} rows of {columns}, which {self.sharding.spec} cannot cut "
                f"into {self._cuts[0]} by {self._cuts[1]} equal parts; change global_batch_size, "
                "seq_len or the sharding"
            )
        local = np.asarray(local, jax.dtypes.canonicalize_dtype(local.dtype))

        def box(index: tuple[slice, slice]) -> Any:
            start, end, _ = index[0].indices(shape[0])
            return local[start - first : end - first, index[1]]

        return jax.make_array_from_callback(shape, self.sharding, box)

    def __getstate__(self) -> NoReturn:
        raise InvalidError(
            "this loader is bound to its devices, and cannot be copied; make another, and give it "
            "this one's state_dict()"
        )


def _cuts(sharding: NamedSharding) -> tuple[int, int]:
    """Into how many parts the rows and the columns are cut."""
    size = math.prod(sharding.mesh.shape.values())
    rows, columns = sharding.shard_shape((size, size))
    return size // rows, size // columns


def _share_of_rows(sharding: NamedSharding, cuts: tuple[int, int]) -> tuple[int, int]:
    """This process's share, and the most equal shares of which each process needs only one."""
    blocks: dict[int, set[int]] = {}
    for device, (rows, _) in sharding.devices_indices_map(cuts).items():
        blocks.setdefault(device.process_index, set()).add(rows.start or 0)
    if jax.process_index() not in blocks:
        raise InvalidError("this process has no device in the mesh that the loader was given")
    size = next(
        size
        for size in range(1, cuts[0] + 1)
        if cuts[0] % size == 0 and all(min(it) // size == max(it) // size for it in blocks.values())
    )
    return min(blocks[jax.process_index()]) // size, cuts[0] // size
