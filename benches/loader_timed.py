"""Times one loader in its own environment: `loader_timed.py NAME FOLDER [SETTINGS AS JSON]`.

A peer's batch is one int64 tensor of 2,049 columns, half of what ours and the gather's hold.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

ROWS, LENGTH = 32, 2048
WARM_UP_SECONDS, SECONDS = 1.5, 2.0
STARTS = 5

Figures = dict[str, float]


def rate(batches: Iterator[Any]) -> float:
    """Millions of tokens a second."""
    for least in WARM_UP_SECONDS, SECONDS:
        start, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < least:
            next(batches)
            count += 1
    return count * ROWS * LENGTH / seconds / 1e6


def start_ms(first_batch: Callable[[], object]) -> float:
    times = []
    for _ in range(STARTS):
        start = time.perf_counter()
        held = first_batch()
        times.append(1000 * (time.perf_counter() - start))
        del held
        time.sleep(0.05)
    return statistics.median(times)


def endless(loader: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def blocks(folder: Path) -> np.ndarray:
    tokens = np.memmap(folder / "tokens.bin", np.uint16, "r").view(np.ndarray)
    return tokens[: len(tokens) - len(tokens) % (LENGTH + 1)].reshape(-1, LENGTH + 1)


def widened(rows: list[np.ndarray]) -> torch.Tensor:
    """Quicker than torch's own collation."""
    return torch.from_numpy(np.array(rows).astype(np.int64))


def ours(folder: Path, data: str, starts_only: bool = False, **options: Any) -> Figures:
    import shardmill

    sources = dict.fromkeys(sorted(folder.glob(data)), 1)

    def started(state: Any = None) -> Any:
        loader = shardmill.Loader(sources, LENGTH, ROWS, **options)
        if state:
            loader.load_state_dict(state)
        next(loader)
        return loader

    loader = started()
    loader.seek(int(0.9 * sum(source["rows"] for source in loader.summary())) // ROWS)
    state = loader.state_dict()
    figures = {"first": start_ms(started), "resume": start_ms(lambda: started(state))}
    return figures if starts_only else figures | {"rate": rate(started())}


def gather(folder: Path) -> Figures:
    tokens = np.memmap(folder / "tokens.bin", np.uint16, "r").view(np.ndarray)
    rows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)[::LENGTH]
    tokens[::1024].sum()  # maps every page
    order = np.random.default_rng(0).permutation(len(rows) // ROWS * ROWS).reshape(-1, ROWS)

    def batch(numbers: np.ndarray) -> dict[str, torch.Tensor]:
        found = rows[numbers]
        inputs, targets = found[:, :-1].astype(np.int64), found[:, 1:].astype(np.int64)
        return {"input_ids": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    return {"rate": rate(map(batch, endless(order)))}


def litdata(folder: Path, workers: int, quick_collation: bool = True) -> Figures:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    out, rows = folder / "litdata", blocks(folder)
    if not out.exists():
        out.mkdir()
        cache = Cache(str(out), chunk_bytes="64MB", item_loader=TokensLoader())
        for number, start in enumerate(range(0, len(rows), 64)):
            cache[number] = rows[start : start + 64].flatten()
        cache.done()
        cache.merge()

    def started(state: Any = None, workers: int = 0) -> Any:
        dataset = StreamingDataset(str(out), item_loader=TokensLoader(LENGTH + 1), shuffle=True)
        collate = widened if quick_collation else lambda rows: default_collate(rows).long()
        loader = StreamingDataLoader(
            dataset, batch_size=ROWS, num_workers=workers, collate_fn=collate
        )
        if state:
            loader.load_state_dict(state)
        batches = endless(loader)
        assert next(batches).shape == (ROWS, LENGTH + 1)
        return loader, batches

    figures = {"rate": rate(started(workers=workers)[1])}
    # It starts soonest without workers.
    loader, batches = started()
    next(itertools.islice(batches, int(0.9 * len(rows)) // ROWS, None))
    state = loader.state_dict()
    return figures | {"first": start_ms(started), "resume": start_ms(lambda: started(state))}


def grain(folder: Path, threads: int) -> Figures:
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter

    out = folder / "grain.array_record"
    if not out.exists():
        writer = ArrayRecordWriter(str(out), "group_size:1,zstd:3")
        for row in blocks(folder):
            writer.write(row.tobytes())
        writer.close()

    def batch(records: list[bytes]) -> torch.Tensor:
        rows = np.frombuffer(b"".join(records), np.uint16).reshape(ROWS, LENGTH + 1)
        return torch.from_numpy(rows.astype(np.int64))

    options = {"index_storage_option": "in_memory"}
    source = grain.sources.ArrayRecordDataSource(str(out), reader_options=options)
    dataset = grain.MapDataset.source(source).shuffle(seed=0).repeat().batch(ROWS, batch_fn=batch)
    reads = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
    return {"rate": rate(iter(dataset.to_iter_dataset(reads)))}


def mosaic(folder: Path, workers: int) -> Figures:
    from streaming import MDSWriter, StreamingDataset

    out = folder / "mosaic"
    if not out.exists():
        columns = {"ids": f"ndarray:uint16:{LENGTH + 1}"}
        with MDSWriter(out=str(out), columns=columns) as writer:
            for row in blocks(folder):
                writer.write({"ids": row})
    loader = DataLoader(
        StreamingDataset(local=str(out), shuffle=True, batch_size=ROWS),
        batch_size=ROWS,
        num_workers=workers,
        collate_fn=lambda samples: widened([sample["ids"] for sample in samples]),
    )
    return {"rate": rate(endless(loader))}


if __name__ == "__main__":
    name, folder, settings = [*sys.argv[1:], "{}"][:3]
    timed = {function.__name__: function for function in (ours, gather, litdata, grain, mosaic)}
    print(json.dumps(timed[name](Path(folder), **json.loads(settings))))
