"""The storage benchmark's peers. `python -m benches.storage_peers FROM TO` writes LitData's chunks.

Like ours, each keeps one checkpoint on the mount, and calls it durable once its files and their
names are synced. Each loader holds 64 batches, which outlast a stall.
"""

import mmap
import os
import queue
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .loader_timed import blocks, endless, widened
from .storage_job import LENGTH, ROWS, Job, Tensors, in_background

WORKERS = {"num_workers": 2, "prefetch_factor": 32}
THREADS = 8


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def copy_into(folder: Path, file: Path) -> None:
    with file.open("rb") as source, (folder / file.name).open("wb") as copy:
        shutil.copyfileobj(source, copy, 8 << 20)
        copy.flush()
        os.fsync(copy.fileno())


class Keeper:
    """What a careful user writes around a peer's save: syncs, pruning and the copy from a disk."""

    def __init__(self, job: Job) -> None:
        self.job, self.remote = job, Path(job.mount, "saves")
        self.first = Path(job.local, "saves") if job.local else self.remote
        self.written: queue.SimpleQueue[int] = queue.SimpleQueue()
        in_background(self.serve)

    def folder(self, step: int) -> Path:
        """Where to write a save. On the mount, its files must be synced."""
        return self.first / str(step)

    def serve(self) -> None:
        last = None
        while True:
            step = self.written.get()
            # Under a backlog only the newest is copied.
            while self.job.local and not self.written.empty():
                shutil.rmtree(self.folder(step))
                step = self.written.get()
            target = self.remote / str(step)
            if self.job.local:
                target.mkdir(parents=True)
                # Side by side, as DCP itself writes. Its `.metadata` marks the save as whole.
                for pattern in "[!.]*", ".*":
                    with ThreadPoolExecutor(THREADS) as threads:
                        files = self.folder(step).glob(pattern)
                        list(threads.map(partial(copy_into, target), files))
            for folder in target, self.remote:
                sync(folder)
            self.job.note_durable(step)
            for old in filter(None, [last, self.job.local and self.folder(step)]):
                shutil.rmtree(old)
            last = target


class LitData:
    """LitData, and DCP with a stager that keeps its buffers and copies during the next step."""

    def __init__(self, job: Job, state: Tensors) -> None:
        from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        source: dict[str, Any] = {"input_dir": f"{job.mount}/data"}
        if job.local:
            source = {"input_dir": f"local:{job.mount}/data", "cache_dir": f"{job.local}/cache"}
        dataset = StreamingDataset(**source, item_loader=TokensLoader(LENGTH + 1), shuffle=True)
        self.batches = endless(
            StreamingDataLoader(
                dataset, batch_size=ROWS, drop_last=True, collate_fn=widened, **WORKERS
            )
        )
        options = StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=True,
            use_non_blocking_copy=False,
        )
        self.state, self.stager, self.keeper = state, DefaultStager(options), Keeper(job)
        self.saving: Any = None

    @staticmethod
    def warm_up() -> None:
        import litdata  # noqa: F401
        import torch.distributed.checkpoint  # noqa: F401

    def save(self, step: int) -> None:
        import torch.distributed.checkpoint as dcp

        if self.saving:
            self.saving.upload_completion.result()
        writer = dcp.FileSystemWriter(
            self.keeper.folder(step), thread_count=THREADS, sync_files=not self.keeper.job.local
        )
        self.saving = dcp.async_save(self.state, storage_writer=writer, async_stager=self.stager)
        self.saving.upload_completion.add_done_callback(
            lambda done: done.result() and self.keeper.written.put(step)
        )

    def before_update(self) -> None:
        self.saving.staging_completion.result()

    def stats(self) -> dict[str, Any]:
        return {}


class Memmap:
    """Shuffled rows of one mapped file, and `torch.save`."""

    def __init__(self, job: Job, state: Tensors) -> None:
        with Path(job.mount, "data/tokens.bin").open("rb") as file:
            self.map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.map.madvise(mmap.MADV_RANDOM)
        rows = len(self.map) // 2 // (LENGTH + 1)
        order = np.random.default_rng(0).permutation(rows // ROWS * ROWS).reshape(-1, ROWS)
        gather: Callable[[Any], Any] = self.gather
        self.batches = endless(DataLoader(order, batch_size=None, collate_fn=gather, **WORKERS))
        self.state, self.keeper = state, Keeper(job)

    @staticmethod
    def warm_up() -> None:
        pass

    def gather(self, numbers: np.ndarray) -> torch.Tensor:
        """The kernel is told of all rows first, so that it fetches them side by side."""
        size = 2 * (LENGTH + 1)
        starts = (numbers * size).tolist()
        for start in starts:
            before = start % mmap.PAGESIZE
            self.map.madvise(mmap.MADV_WILLNEED, start - before, before + size)
        return widened([np.frombuffer(self.map, np.uint16, LENGTH + 1, at) for at in starts])

    def save(self, step: int) -> None:
        folder = self.keeper.folder(step)
        folder.mkdir(parents=True)
        with (folder / "state.pt").open("wb", buffering=8 << 20) as file:
            torch.save(self.state, file)
            file.flush()
            if not self.keeper.job.local:
                os.fsync(file.fileno())
        self.keeper.written.put(step)

    def before_update(self) -> None:
        pass

    def stats(self) -> dict[str, Any]:
        return {}


def write_chunks(source: Path, out: Path) -> None:
    from litdata import TokensLoader
    from litdata.streaming import Cache

    out.mkdir()
    rows, cache = blocks(source), Cache(str(out), chunk_bytes="64MB", item_loader=TokensLoader())
    for number, start in enumerate(range(0, len(rows), 64)):
        cache[number] = rows[start : start + 64].flatten()
    cache.done()
    cache.merge()


if __name__ == "__main__":
    write_chunks(*map(Path, sys.argv[1:]))
