"""Saving and loading a run's state."""

import _thread
import functools
import gc
import json
import logging
import operator
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import nullcontext
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from .. import _native
from .._errors import Error, InvalidError, NotFoundError
from .._locations import Location, as_text, plain
from .blocks import gpu_of
from .group import cpu_group, find_group, meet
from .load import Loading
from .options import CheckpointOptions, native_options
from .overlap import Overlap, WriteCheck, new_overlap
from .save import SaveWalk, state_to_save
from .saving import Saving, Snapshot
from .sizing import SizeEstimate
from .weights import Scan

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Handle = TypeVar("_Handle")


class Checkpointer:
    """The checkpoints of one run, in the store at a path or URL.

    All ranks make the same calls of `save`, `snapshot`, `load` and `follow`, in the same order. A
    state is a nested dict of tensors, arrays, modules, optimizers, loaders and plain values.

    >>> state = {"weight": np.ones(3), "epoch": 2}
    >>> with shardmill.Checkpointer("run/checkpoints", keep_last=3) as checkpoints:
    ...     saving = checkpoints.save(100, state)
    ...     state["weight"][:], state["epoch"] = 0, 0
    ...     checkpoints.load(state)
    100
    >>> state
    {'weight': array([1., 1., 1.]), 'epoch': 2}

    A `group` of your own needs `rank`, `size` and `all_gather(data)`. To share reads it also
    needs `send_receive(data, to, source)`, which sends bytes to one rank and returns those that
    another sends.

    Args:
        run: The branch. Runs in one store share tiles, and each has its own latest checkpoint.
        local_dir: A folder on a fast local disk. Saves go there first, so that they never wait
            for the store, and newer ones supersede those that are still queued for it.
        peer_copies: The number of other nodes that get a copy of what each rank puts in
            `local_dir`, so that a job which loses a node goes on from its last snapshot or save.
        peer_limit: The most bytes a second that a rank sends to those nodes, such as "1GB".
        upload_limit: The most bytes a second that a rank writes to the store and its mirrors
            together, such as "50MB".
        mirrors: Other stores, to which each checkpoint is copied in the background. `load` takes
            the newest from any of them, and from one what another has lost.
        keep_last: After each save, prune all but this many of the newest checkpoints.
        keep_every: Also keep the multiples of this step. Alone, it implies `keep_last=1`.
        codec: When floats are compressed, without loss. "auto", the default, does so while the
            store is slow, "float" always, and "none" never.
        memory_budget: The most bytes for a rank's save buffers, by default "16GiB". A larger
            state streams through them.
        timeout: The seconds that a commit waits without any further rank finishing, and that a
            save in `local_dir` waits for a failing store. The default is 1800.
        storage_timeout: The seconds that one call to the store may go without progress. None is
            300.
        check_replicas: Whether copies of a tensor on several ranks must agree. None checks all but
            a `Shard`'s, and those within one DDP group or one DTensor's mesh.
        group: The process group whose ranks save together. By default, all.
        distributed: False makes this process save and load on its own.
    """

    def __init__(
        self,
        location: Location,
        *,
        run: str = "main",
        group: Any = None,
        distributed: bool = True,
        **options: "Unpack[CheckpointOptions]",
    ) -> None:
        self.location, self.run = as_text(location), run
        native = native_options(CheckpointOptions, options) | {"run": run}
        ranks = cpu_group(group) if distributed else None
        self._rank, self._world_size = (ranks.rank, ranks.size) if ranks else (0, 1)
        self._ranks = ranks
        self._between_steps = getattr(ranks, "between_steps", nullcontext)
        self._limit_next_wait = getattr(ranks, "limit_next_wait", lambda: None)
        self._made_early = distributed and find_group(group) is None
        self._native: _native.Checkpointer | None
        self._native = _native.Checkpointer(self.location, native, ranks)
        self._at_exit = weakref.finalize(self, _wait_unattended, self._native, self._world_size)
        self._overlap: Overlap | None = None
        self._scan = Scan()
        self._has_saved = False
        self._saved_from: int | None = None
        self._loaded_by: dict[str, str] | None = None

    def save(
        self,
        step: SupportsIndex,
        state: Mapping[Any, Any],
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes | os.PathLike[str]] | None = None,
        milestone: bool = False,
    ) -> Saving:
        """Starts a save, and returns once the state may change.

        `metadata` is anything that JSON holds. `files` are attached by name, each given as its
        bytes or as a `Path`. Both are taken from rank 0. If an earlier save has failed unnoticed,
        all ranks raise its error instead. A `milestone` is never superseded, and neither is a
        multiple of `keep_every`.
        """

        def save(prepare: Any) -> _native.Saving:
            native = self._open()
            with self._between_steps():
                return native.save(prepare, bool(milestone))

        return Saving(*self._start(save, step, state, metadata, files))

    def snapshot(
        self,
        step: SupportsIndex,
        state: Mapping[Any, Any],
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes | os.PathLike[str]] | None = None,
        finite: str | Iterable[str] | None = None,
    ) -> Snapshot:
        """Starts a save that stays in `local_dir` and on the `peer_copies` other nodes.

        A restart's `load` goes on from the newest that is whole, and `close` uploads the last
        unless a save is newer. All ranks skip it if the last snapshot or save is still on its way
        to those places. A disk that is full, or a peer that fails, costs only a warning.

        A NaN or an infinity in the weights of a model loses the snapshot. `finite` names the keys
        to scan instead, in which `*` stands for any text. They are scanned in the background.

        The weights are those of torch modules, DeepSpeed engines and JAX parameters, so bare
        arrays or a `state_dict()` need `finite`. `finite=()` scans nothing. If a buffer or a
        frozen weight is infinite at the first snapshot, as a mask may be, each call sums the
        trained weights instead.
        """

        def patterns() -> list[str]:
            if finite is None:
                return self._scan.keys(state) if isinstance(state, Mapping) else []
            return [finite] if isinstance(finite, str) else list(finite)

        def snapshot(prepare: Any) -> _native.Snapshot:
            try:
                scanned = patterns()
            except Exception as error:
                # The other ranks hear of a failure only from `prepare`.
                prepare, scanned = functools.partial(_raise, error), []
            native = self._open()
            self._limit_next_wait()
            return native.snapshot(prepare, scanned)

        return Snapshot(*self._start(snapshot, step, state, metadata, files))

    def snapshots(self) -> list[int]:
        """The steps of this job's snapshots that `load` can still take: the last one or two.

        All ranks call it.
        """
        return self._meet().snapshots()

    def drop_snapshots(self, after: SupportsIndex) -> None:
        """Deletes this job's snapshots of later steps from all nodes. All ranks call it."""
        self._meet().drop_snapshots(_step(after))

    def _start(
        self,
        begin: Callable[[Any], _Handle],
        step: SupportsIndex,
        state: Mapping[Any, Any],
        metadata: Mapping[str, Any] | None,
        files: Mapping[str, bytes | os.PathLike[str]] | None,
    ) -> tuple[_Handle, float, WriteCheck | None]:
        """Gives the native handle, the seconds that this took, and the check of what overlaps."""
        start = time.perf_counter()
        versions: WriteCheck | None = None

        def prepare() -> tuple[int, SaveWalk, str, dict[str, bytes]]:
            nonlocal versions
            walk = state_to_save(state, self._rank, self._world_size, self._overlap)
            versions = walk.versions
            if not (walk.tensors or walk.values or self._world_size > 1):
                raise InvalidError("the state is empty")
            self._saved_from = gpu_of(block for block, _, _ in walk.tensors)
            attached = files if files and self._rank == 0 else {}
            contents = {name: _contents(name, file) for name, file in attached.items()}
            return _step(step), walk, _metadata(metadata), contents

        # The walk's many objects all die with the call. Meanwhile they would set off collections,
        # of which a full one takes ten times as long as the walk.
        collects = gc.isenabled()
        gc.disable()
        try:
            handle = begin(prepare)
        finally:
            if collects:
                gc.enable()
        self._has_saved = True
        return handle, time.perf_counter() - start, versions

    def load(
        self,
        state: MutableMapping[Any, Any],
        step: SupportsIndex | None = None,
        *,
        required: bool = False,
        init_from: Location | None = None,
        rewind: bool = False,
        prefix: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        rename: Mapping[str, str] | None = None,
        cast: bool = False,
        strict: bool = True,
    ) -> int | None:
        """Fills the state in place, and gives the step loaded, or None if there is no checkpoint.

        A newer snapshot or save that only `local_dir` and the peers have is loaded in its place,
        and if a dead job left it, it is uploaded in the background.

        An empty dict is given all that the checkpoint holds.

        Args:
            step: This step, which must be whole. By default, the latest that is.
            required: Whether a run without a checkpoint is an error.
            init_from: `STORE@STEP` or `STORE@RUN:STEP`, to start from while this run has none.
                The last five arguments then apply to that checkpoint alone.
            rewind: Whether to make the loaded step the run's latest at once.
            prefix: Load only the keys under these. `*` stands for any text.
            exclude: Do not load the keys under these.
            rename: New prefixes for stored keys, by the old. They apply before the two filters.
            cast: Whether to convert between float64, float32, float16 and bfloat16.
            strict: Whether a key that only one side has is an error, and not just a warning.
        """
        options = {
            "step": None if step is None else _step(step),
            "required": required,
            "init_from": plain(init_from),
            "rewind": rewind,
            "prefix": [prefix] if isinstance(prefix, str) else list(prefix),
            "exclude": [exclude] if isinstance(exclude, str) else list(exclude),
            "rename": dict(rename or {}),
            "cast": cast,
            "strict": strict,
        }
        loading = Loading(state, self._rank, self._world_size)
        loaded = self._meet().load(options, loading)
        loading.finish()
        self._loaded_by = loading.route
        if step is None and not self._has_saved:
            # A job that only reads a checkpoint should not pay for a snapshot's memory.
            estimate = SizeEstimate(state)
            if estimate.is_training or loaded is None:
                self._open().reserve(estimate.gpu, estimate.bytes // self._world_size)
        return loaded

    def overlap(self, optimizer: Any) -> None:
        """Promises that only `optimizer.step()` writes, moves or frees this optimizer's tensors.

        Saves then copy those during the next forward and backward pass, and the next step waits
        for what is left. A save fails if one of them is seen to be written before that. An
        optimizer that a CUDA graph may replay is copied at once instead.

        Weight clipping and `nn.Embedding(max_norm=...)` are such writes. They are detected by
        the tensors' version counters, which a write through `.data` or by a custom kernel does
        not move. On the CPU that is caught only if it changes one of eight sampled elements, and
        on a GPU it is not caught. Freeing one of the storages with `resize_(0)` can crash the
        process.
        """
        native = self._open()
        self._overlap = self._overlap or new_overlap(optimizer)
        self._overlap.add(optimizer)
        # A job that never loads would otherwise pin its buffers in its first save.
        estimate = SizeEstimate([optimizer, list(self._overlap.parameters(optimizer))])
        if estimate.gpu is not None:
            native.pin_buffers(estimate.gpu, estimate.bytes // self._world_size)

    def follow(
        self, timeout: float | None = None, *, into: MutableMapping[Any, Any] | None = None
    ) -> Iterator[int]:
        """Yields the latest step and then each new one, until none comes for `timeout` seconds.

        No job prunes a step until the next is asked for, unless this process cannot write to the
        store. A `load` of a step that has been pruned raises `NotFoundError`.

        The hold on a step is a small file in `STORE/.holds`, which expires within an hour if
        this process dies. Only the run's own store is watched, and not its mirrors.

        Args:
            timeout: By default, it waits for ever.
            into: A state to load each step into. One that is pruned first is passed over.
        """
        after = None
        while hold := self._open().follow(after, timeout):
            try:
                if into is None or self._load_unless_pruned(into, hold.step):
                    yield hold.step
            finally:
                hold.release()
            after = hold.number

    def _load_unless_pruned(self, state: MutableMapping[Any, Any], step: int) -> bool:
        try:
            self.load(state, step)
        except NotFoundError:
            return False
        return True

    def steps(self) -> list[int]:
        """The steps of the run's checkpoints, in the order of their commits."""
        return self._open().steps()

    def info(self, step: SupportsIndex | None = None) -> dict[str, Any]:
        """A checkpoint's step, time, parent, datasets, metadata and file names."""
        return self._open().info(None if step is None else _step(step))

    def read_file(self, name: str, step: SupportsIndex | None = None) -> bytes:
        """A file that was attached to a checkpoint."""
        return self._open().file(name, None if step is None else _step(step))

    def pin(self, step: SupportsIndex, pinned: bool = True) -> None:
        """Keeps a checkpoint from being pruned, or lets go of it. It first waits as `wait` does."""
        self._finish_overlap()
        self._open().pin(_step(step), pinned)

    def wait(self) -> None:
        """Waits for all saves, and raises if one has failed unnoticed."""
        self._finish_overlap()
        self._open().wait()

    def stats(self) -> dict[str, Any]:
        """How this rank's saves have fared, and the age of the last durable checkpoint.

        It touches no storage, and works from any thread and after `close`.

        Keys:
            saves: The saves begun. Each counts as `durable`, `superseded` or `failed`, or is in the
                `backlog`.
            backlog_seconds: The time since the oldest unfinished save was called.
            durable_step, durable_age_seconds: The newest checkpoint that this job has saved or
                loaded, or None, and the age of its state. After a load, the age counts from its
                commit.
            blocked_seconds, longest_blocked_seconds, waited_seconds: The time in the native part of
                `save`: in all, at most, and waiting for a buffer.
            bytes_written, retries: What durable saves wrote, and how often a save was retried after
                the store's own retries.
            local_step, local_bytes: The newest step in `local_dir`, and this rank's bytes there.
            direct, recovered: The saves that `local_dir` could not take, and those that this job
                has committed for a dead one.
            snapshots, snapshots_skipped, snapshots_lost: The snapshots begun, skipped, and missing
                from this rank's `local_dir`.
            snapshot_step, snapshot_blocked_seconds: The newest step that all ranks and their peers
                were known to have at the last `save` or `snapshot`, and the time in the native part
                of `snapshot`.
            loaded: The last load's `step`, whether that was `durable`, and all ranks'
                `local_bytes`, `peer_bytes` and `store_bytes`. If the nodes had only part of a later
                step, that is `lost_step`, with its `missing_ranks`.
            mirrors: On rank 0, each mirror's `location`, its latest `step`, how many checkpoints it
                is `behind`, this rank's `bytes_written`, and its last `error`.
            store, local: The storage counters of the store and of `local_dir`.

        Storage counters have an entry for each of `read`, `size`, `write`, `create`, `list` and
        `delete`. Beside those are `hedges`, `hedges_won`, `rereads` (reads that bypass the
        caches), and the present `in_flight` with its limit, `concurrency`.

        Keys of each entry:
            calls, bytes: The calls that have ended, and the bytes that they moved. A write is an
                append, a finish, or one request to a bucket.
            failures: The calls that ended in an error, other than a missing or taken name.
            retries, timeouts: The attempts after a failure or a stall, and the stalls.
            abandoned: The attempts left unanswered, because another won or the call timed out.
            latency: `p50`, `p90`, `p99`, `p999` and `max` of whole calls in seconds, accurate to
                7%, and `histogram`, a list of upper bounds with their counts.
        """
        stats = self._native.stats() if self._native else self._last_stats
        gpu = self._saved_from
        saved_by = None if gpu is None else _native.checkpoint_route(gpu)
        routes = {"save": saved_by, "load": self._loaded_by}
        return stats | {"device": routes if any(routes.values()) else None}

    def close(self) -> None:
        """Waits for saves and mirrors, warns of a mirror that is behind, and frees memory.

        `upload_limit` is lifted. With `local_dir`, older saves make way for the newest, unless they
        are milestones. A snapshot that is newer than any save is uploaded too, unless this is one
        of several ranks and is handling an exception, as the others may never get here.
        """
        if self._native is None:
            return
        self._finish_overlap()
        try:
            if self._world_size > 1 and _is_failure(sys.exc_info()[1]):
                # Freeing buffers could wait for a GPU that is stuck in a collective.
                self._native.close_alone()
            else:
                self._native.close()
                self._native.free_buffers()
        except Error:
            self._release()
            raise
        self._release()

    def _release(self) -> None:
        self._at_exit.detach()
        self._last_stats: dict[str, Any] = self.stats()
        self._native = None
        if self._overlap:
            self._overlap.remove()

    def _finish_overlap(self) -> None:
        if self._overlap:
            self._overlap.finish()

    def _meet(self) -> _native.Checkpointer:
        """Begins a call that all ranks make, and that waits for the last save's copy."""
        native = self._open()
        meet(self._ranks)
        self._finish_overlap()
        return native

    def _open(self) -> _native.Checkpointer:
        if self._native is None:
            raise InvalidError(f"the Checkpointer of {self.location} is closed")
        if self._made_early and cpu_group():
            raise InvalidError(
                "this Checkpointer was made before torch.distributed or jax.distributed was "
                "initialised; make it afterwards, or pass distributed=False"
            )
        return self._native

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and self.stats()["backlog"]:
            logging.getLogger("shardmill").warning("finishing saves; Ctrl-C again gives them up")
        try:
            self.close()
        except KeyboardInterrupt:
            self._at_exit.detach()  # or the exit would begin the same wait again
            raise

    def __repr__(self) -> str:
        return f"<Checkpointer {self.location!r}, run {self.run!r}>"


def _is_failure(error: BaseException | None) -> bool:
    """Whether this rank is stopping for a reason that the others may not have."""
    return bool(error.code) if isinstance(error, SystemExit) else isinstance(error, Exception)


def _wait_unattended(native: _native.Checkpointer, world_size: int) -> None:
    """A program that ends without `close` still finishes its saves.

    A snapshot's upload needs all ranks, and nothing here tells whether the others are ending too.
    """
    try:
        if world_size > 1:
            native.close_alone()
        else:
            native.close()
    except Error as error:
        logging.getLogger("shardmill").error("%s", error)
    except KeyboardInterrupt:
        if not threading.main_thread().is_alive():
            raise
        # Python ignores what a finalizer raises, so Ctrl-C is sent again once this has returned.
        threading.Timer(0.05, _thread.interrupt_main).start()


def _raise(error: Exception) -> None:
    raise error


def _step(step: SupportsIndex) -> int:
    if not hasattr(step, "__index__") or not 0 <= operator.index(step) < 1 << 63:
        raise InvalidError(f"a step is a whole number from 0, not {step!r:.80}")
    return operator.index(step)


def _metadata(metadata: Mapping[str, Any] | None) -> str:
    try:
        return json.dumps(dict(metadata or {}), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"metadata must be a dict that JSON can hold: {error}") from None


def _contents(name: str, file: bytes | os.PathLike[str]) -> bytes:
    if isinstance(file, bytes):
        return file
    if not isinstance(file, os.PathLike):
        raise InvalidError(f"give the file {name!r} as bytes, or as a pathlib.Path to read")
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InvalidError(f"cannot attach {name!r}: {error}") from None
