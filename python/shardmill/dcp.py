"""Shardmill as the storage of `torch.distributed.checkpoint` (DCP).

    dcp.save(state, storage_writer=shardmill.dcp.Writer(f"s3://bucket/run@{step}"))
    dcp.load(state, storage_reader=shardmill.dcp.Reader("s3://bucket/run"))

Both classes work in any process group and on any thread. They run no collective of their own, but a
`Reader` on all ranks of a job passes on what several of them want from a remote store.
"""

import dataclasses
import functools
import io
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint._traverse import traverse_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from . import _native
from ._checkpoint import keys, registry, values
from ._checkpoint.blocks import Block, LocalTensor
from ._checkpoint.declared import Placement
from ._checkpoint.options import SaveOptions, native_options
from ._checkpoint.save import SaveWalk
from ._checkpoint.walk import Hint
from ._errors import ConflictError, InvalidError
from ._frameworks.torch import tensors
from ._frameworks.torch.group import TorchGroup, world
from ._locations import Location, as_text, is_supported

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Reader", "Writer"]

# DCP blocks until a save is durable, so the state streams through buffers and is never held twice.
_SAVE_BUFFER_BYTES = 256 << 20
# This much is read at a time, as tensors on a device need a copy on the host.
_READ_BYTES = 1 << 30
# Each load that shares its reads has a tag of its own for its messages, from here on.
_FIRST_TAG = 1 << 30

_this_thread = threading.local()


class _Located:
    def __init__(self, checkpoint: Location | None) -> None:
        self._reference = None if checkpoint is None else as_text(checkpoint)

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id:
            self._reference = as_text(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return is_supported(checkpoint_id)

    def _where(self) -> str:
        if self._reference is None:
            raise InvalidError(f"give {type(self).__name__} a location, or pass checkpoint_id")
        return self._reference


class _RankPlacement:
    """A save's ticket and one rank's place in it, which take effect on the thread that unpickles
    them. A planner that caches its plans would hand on those of an earlier save."""

    def __init__(self, ticket: dict[str, Any], rank: int) -> None:
        self._placement = ticket, rank

    def __reduce__(self) -> tuple[Any, ...]:
        return _place_this_thread, self._placement


def _place_this_thread(ticket: dict[str, Any], rank: int) -> None:
    _this_thread.placement = ticket, rank


class Writer(_Located, StorageWriter):
    """Saves to `STORE@STEP` or `STORE@RUN:STEP`, or given `STORE`, to the step after its latest.

    A call's `checkpoint_id` replaces that location. The keywords are `shardmill.Checkpointer`'s
    `keep_last`, `keep_every`, `codec`, `upload_limit`, `timeout`, `storage_timeout` and
    `memory_budget`, which is 256 MiB by default here.

    Unlike DCP's own writer, it adds a checkpoint with each save and never overwrites one, so
    give it `keep_last`. An object that needs pickle, a quantized tensor and
    `use_collectives=False` are errors. DCP still plans the save, stages an asynchronous one, and
    keeps one rank's copy of a value that differs between ranks. It has run on CPU tensors only.
    """

    def __init__(
        self,
        checkpoint: Location | None = None,
        **options: "Unpack[SaveOptions]",
    ) -> None:
        super().__init__(checkpoint)
        self._options = {"memory_budget": _SAVE_BUFFER_BYTES} | native_options(SaveOptions, options)
        self._storage_timeout = options.get("storage_timeout")
        self._rank = 0
        self._share: _native.Share | None = None

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidError("ranks must agree on a checkpoint; leave use_collectives on")
        self._rank, self._share = kwargs.get("rank", 0), None

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        ticket = _native.save_ticket(self._where(), len(plans), self._storage_timeout)
        # The coordinator commits, and a lone process's plan is never pickled.
        _place_this_thread(ticket, 0)
        return [
            dataclasses.replace(
                plan, storage_data=_RankPlacement(ticket, (n - self._rank) % len(plans))
            )
            for n, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        ticket, rank = vars(_this_thread).pop("placement")
        paths = plan.planner_data if isinstance(plan.planner_data, dict) else {}
        walk, results = SaveWalk(0, 1), []
        for item in plan.items:
            key = functools.reduce(_below, paths.get(item.index.fqn, [item.index.fqn]), "")
            size = _add_item(walk, key, item, planner.resolve_data(item))
            results.append(WriteResult(item.index, size, None))
        share = _native.Share(ticket, rank, self._options, walk)
        self._share = share if rank == 0 else None
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        share, self._share = self._share, None
        assert share, "DCP finishes a save on its coordinator, after `write_data`"
        share.wait()


def _below(key: str, level: str | int) -> str:
    return keys.of_item(key, [], level) if isinstance(level, int) else keys.of_name(key, level)


def _add_item(walk: SaveWalk, key: str, item: WriteItem, data: Any) -> int:
    if (whole := item.tensor_data) is not None:
        walk.check(key, data)
        local = _local_tensor(key, data, whole.size, whole.chunk.offsets, whole.chunk.sizes)
        walk.add(local, Hint())
        return item.tensor_storage_size() or 0
    # The planner has just pickled this, in this process.
    value = torch.load(io.BytesIO(data.getvalue()), weights_only=False)
    if (text := values.encode(key, value, inline=True)) is None:
        raise InvalidError(
            f"{item.index.fqn} is or holds an object that only pickle could store; convert it to "
            "plain values, as `vars` and `dataclasses.asdict` do"
        )
    walk.values[key] = text
    return len(text)


def _local_tensor(
    key: str,
    tensor: torch.Tensor,
    shape: Sequence[int],
    corner: Sequence[int],
    sizes: Sequence[int],
) -> LocalTensor:
    runs = tuple(((at, at + size),) for at, size in zip(corner, sizes, strict=True))
    local, *others = tensors.local_tensors(key, tensor.detach(), Placement(tuple(shape), runs))
    if others or local.key != key or tensor.is_quantized:
        raise InvalidError(f"{key} is made of several tensors; use shardmill.Checkpointer for it")
    return local


@dataclasses.dataclass(frozen=True)
class _Found:
    """The checkpoint that a rank has opened."""

    id: str
    is_worth_sharing: bool


@dataclasses.dataclass(frozen=True)
class _Shared:
    """The tag of a load's messages, and the boxes of one rank that another wants too."""

    tag: int
    boxes: frozenset[Any]


def _box(item: ReadItem) -> tuple[Any, ...]:
    return item.storage_index.fqn, tuple(item.storage_offsets), tuple(item.lengths)


def _with_shared_boxes(plans: list[LoadPlan]) -> list[LoadPlan]:
    # DCP does not say which group it loads in. Only one of the job's size is known to be the job.
    if world() is None or len(plans) != world().size():
        return plans
    if not all(plan.storage_data.is_worth_sharing for plan in plans):
        return plans
    boxes = [{_box(it) for it in plan.items if it.type is LoadItemType.TENSOR} for plan in plans]
    counts = Counter(box for own in boxes for box in own)
    if max(counts.values(), default=0) < 2:
        return plans
    tag = _FIRST_TAG + secrets.randbelow(_FIRST_TAG)
    shared = [_Shared(tag, frozenset(box for box in own if counts[box] > 1)) for own in boxes]
    return [dataclasses.replace(p, storage_data=it) for p, it in zip(plans, shared, strict=True)]


# Blocks to fill at once, and what is to be done after that.
_Batch = tuple[list[Block], list[Callable[[], object]]]


class Reader(_Located, StorageReader):
    """Loads `STORE@STEP` or `STORE@RUN:STEP`, or with `STORE` alone its latest checkpoint.

    A call's `checkpoint_id` replaces that location. Without `cast`, a tensor that is stored as
    another type is an error. `storage_timeout` is as for `shardmill.Checkpointer`.

    It also loads imports, and a `Checkpointer`'s saves except for their optimizer's settings and
    `PerRank` values. It raises on a damaged checkpoint, and does not fall back to an older one.
    If all ranks of the job load, replicas share their reads of a bucket or a network mount.
    """

    def __init__(
        self,
        checkpoint: Location | None = None,
        *,
        cast: bool = False,
        storage_timeout: float | None = None,
    ) -> None:
        super().__init__(checkpoint)
        self._cast = cast
        self._storage_timeout = storage_timeout

    def read_metadata(self) -> Metadata:
        self._checkpoint = _native.Checkpoint(self._where(), self._storage_timeout)
        # By DCP's name for each.
        self._tensors: dict[str, tuple[str, torch.dtype, list[int]]] = {}
        self._values: dict[str, Any] = {}
        paths: dict[str, tuple[str | int, ...]] = {}
        metadata = Metadata({}, planner_data=paths)
        imported = self._checkpoint.info()["metadata"].get("imported")
        was_dcp = isinstance(imported, dict) and imported.get("format") == "dcp"
        added = f"{imported.get('prefix')}/" if was_dcp else ""

        def enter(key: str, inner: Sequence[str | int], entry: Any) -> str:
            levels = map(keys.parse, key.removeprefix(added).split("/"))
            path = (*(name if mark == "[" else str(name) for mark, name in levels), *inner)
            name = ".".join(map(str, path))
            if paths.setdefault(name, path) != path:
                raise InvalidError(f"two keys are {name} to DCP; use shardmill.Checkpointer")
            metadata.state_dict_metadata[name] = entry
            return name

        def enter_value(key: str, path: Sequence[str | int], value: Any) -> None:
            self._values[enter(key, path[1:], BytesStorageMetadata())] = value

        for key, dtype_name, shape in self._checkpoint.tensors():
            dtype, size = tensors.dtype_of(key, dtype_name), torch.Size(shape)
            chunks = [ChunkStorageMetadata(torch.Size([0] * len(shape)), size)]
            entry = TensorStorageMetadata(TensorProperties(dtype), size, chunks)
            self._tensors[enter(key, (), entry)] = key, dtype, shape
        for key, text in self._checkpoint.values().items():
            # A `Checkpointer` stores a dict of plain values as one, and DCP asks for each.
            traverse_state_dict({"": values.decode(key, text)}, functools.partial(enter_value, key))
        return metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        found = _Found(self._checkpoint.info()["id"], self._checkpoint.is_worth_sharing())
        return dataclasses.replace(plan, storage_data=found)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data.id for plan in plans}) > 1:
            raise ConflictError(
                f"the ranks found different checkpoints in {self._where()}; load again, or name "
                "the step"
            )
        self._check_optimizers({item.storage_index.fqn for plan in plans for item in plan.items})
        return _with_shared_boxes(plans)

    def _check_optimizers(self, wanted: set[str]) -> None:
        """DCP asks only for what a state holds, and before its first step an optimizer has none."""
        optimizers = {name.partition(".param_groups.")[0] for name in wanted & self._values.keys()}
        for optimizer in sorted(optimizers - wanted):
            stored = {name for name in self._tensors if name.startswith(f"{optimizer}.state.")}
            if stored and not stored & wanted:
                raise InvalidError(
                    f"{optimizer} has not stepped, so DCP would load none of its stored state; "
                    "take it from `get_state_dict`, or load with shardmill.Checkpointer"
                )

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        items = plan.items
        if isinstance(shared := plan.storage_data, _Shared):
            batches = self._batches([it for it in items if _box(it) in shared.boxes], planner)
            self._read_together(batches, TorchGroup(world(), shared.tag))
            items = [item for item in items if _box(item) not in shared.boxes]
        for batch in self._batches(items, planner):
            self._read(batch)
        return _done(None)

    def _read_together(self, batches: Iterator[_Batch], ranks: TorchGroup) -> None:
        """Every rank takes part until all are done, even after a failure of its own."""
        failure = None
        while True:
            batch = None
            try:
                batch = None if failure else next(batches, None)
            except Exception as error:
                failure = error
            if not any(ranks.all_gather(b"more" if batch else b"")):
                break
            try:
                self._read(batch or ([], []), ranks)
            except Exception as error:
                failure = failure or error
        if failure:
            raise failure

    def _read(self, batch: _Batch, ranks: TorchGroup | None = None) -> None:
        blocks, endings = batch
        self._checkpoint.read(blocks, ranks)
        for end in endings:
            end()
        blocks.clear()
        endings.clear()

    def _batches(self, items: list[ReadItem], planner: LoadPlanner) -> Iterator[_Batch]:
        """Plain values are loaded on the way. Reading a batch empties it for the next."""
        # Another planner may hand out one scratch tensor again and again.
        batched = type(planner).resolve_tensor is DefaultLoadPlanner.resolve_tensor
        blocks: list[Block] = []
        endings: list[Callable[[], object]] = []
        size, checks = 0, registry.value_checks()
        for item in items:
            if item.type is LoadItemType.BYTE_IO:
                pickled = io.BytesIO()
                torch.save(self._values[item.storage_index.fqn], pickled)
                planner.load_bytes(item, io.BytesIO(pickled.getvalue()))
                continue
            tensor = planner.resolve_tensor(item).detach()
            for check in checks:
                check(item.dest_index.fqn, tensor)
            block, write_back = self._target(item, tensor).block(loading=True)
            blocks.append(block)
            endings += [write_back] if write_back else []
            endings.append(functools.partial(planner.commit_tensor, item, tensor))
            size += tensor.numel() * block.item
            if size >= _READ_BYTES or not batched:
                yield blocks, endings
                size = 0
        if blocks:
            yield blocks, endings

    def _target(self, item: ReadItem, tensor: torch.Tensor) -> LocalTensor:
        key, dtype, shape = self._tensors[item.storage_index.fqn]
        if dtype != tensor.dtype and not self._cast:
            raise InvalidError(
                f"{key} is stored as {dtype} and wanted as {tensor.dtype}; Reader(..., cast=True) "
                "converts between floating-point types"
            )
        return _local_tensor(key, tensor, shape, item.storage_offsets, item.lengths)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
