"""JSON Lines to synced shards, beside datatrove. Both are timed as whole commands."""

import gzip
import itertools
import json
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import zstandard
from huggingface_hub import snapshot_download

import shardmill

from .harness import (
    CORES,
    ROOT,
    SHARDMILL,
    TOKENIZER,
    Row,
    corpus,
    measure,
    note,
    peer_python,
    scratch,
)

REPEATS = 5
# What the loader fetches at once.
EXTENT_TOKENS = 1 << 16
FRAME_TOKENS = (1 << 13, 1 << 14)
OTHER_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name: str) -> Path:
    """So that neither side's time holds a request to the Hub."""
    return Path(snapshot_download(name, allow_patterns=["token*.json", "config.json"]))


def deal(folder: Path) -> Path:
    """The corpus in one equal file a core, as datatrove gives each task whole files."""
    lines = [line for path in corpus() for line in path.read_bytes().splitlines(keepends=True)]
    folder.mkdir()
    for part in range(CORES):
        (folder / f"{part:03}.jsonl").write_bytes(b"".join(lines[part::CORES]))
    return folder


def convert(plain: Path, suffix: str) -> Path:
    folder = plain.with_name(suffix)
    folder.mkdir()
    for path in plain.iterdir():
        target = folder / f"{path.stem}.{suffix}"
        if suffix == "parquet":
            table = pyarrow.Table.from_pylist(list(map(json.loads, path.read_bytes().splitlines())))
            pyarrow.parquet.write_table(table, target, row_group_size=1000)
        elif suffix == "jsonl.gz":
            target.write_bytes(gzip.compress(path.read_bytes(), 6))
        else:
            target.write_bytes(zstandard.compress(path.read_bytes()))
    return folder


def ours(inputs: list[Path], tokenizer: Path, out: Path, repeats: int) -> tuple[float, float, dict]:
    """The median seconds, the peak memory and the summary."""
    runs = []
    for _ in range(repeats):
        runs.append(
            measure(*SHARDMILL, "ingest", *inputs, "--tokenizer", tokenizer, "--out", out, "--json")
        )
        shutil.rmtree(out)
    seconds = statistics.median(run.seconds for run in runs)
    return seconds, max(run.peak_mib for run in runs), runs[0].json()


def datatrove(plain: Path, tokenizer: Path, out: Path, summary: dict) -> tuple[float, float]:
    """The seconds and the peak memory of the faster of its two ways to use every core."""
    python = peer_python("datatrove", "datatrove[io]==0.10.1", "tokenizers==0.23.3", "regex")
    script, runs = ROOT / "benches/ingest_datatrove.py", []
    for tasks in sorted({1, CORES}):
        threads = {"RAYON_NUM_THREADS": str(CORES // tasks)}
        run = measure(python, script, plain, tokenizer / "tokenizer.json", out, tasks, env=threads)
        note(f"datatrove, {tasks} task(s): {run.seconds:.1f} s, {run.peak_mib:,.0f} MiB")
        tokens = run.json()["tokens"]
        if tokens != summary["tokens"]:
            raise RuntimeError(f"datatrove made {tokens:,} tokens, and we {summary['tokens']:,}")
        shutil.rmtree(out)
        runs.append((run.seconds, run.peak_mib))
    return min(runs)


def frame_sizes(dataset: Path) -> list[Row]:
    """What each size of frame would cost. An extent meets one frame more than it fills."""
    ids = np.concatenate([document.astype("<u2") for document in shardmill.Dataset(dataset)])
    extents = ids[: len(ids) - len(ids) % EXTENT_TOKENS].reshape(-1, EXTENT_TOKENS)
    compress, decompress = zstandard.ZstdCompressor(3), zstandard.ZstdDecompressor()
    stored, seconds = dict.fromkeys(FRAME_TOKENS, 0), dict.fromkeys(FRAME_TOKENS, 0.0)
    # The sizes take turns, so that a busy moment of the machine costs each the same.
    for extent, size in itertools.product(extents, FRAME_TOKENS):
        for frame in [compress.compress(frame.tobytes()) for frame in extent.reshape(-1, size)]:
            start = time.thread_time()
            decompress.decompress(frame)
            seconds[size] += time.thread_time() - start
            stored[size] += len(frame)
    rows = []
    for size in FRAME_TOKENS:
        used = extents.size * EXTENT_TOKENS / (EXTENT_TOKENS + size)
        name = f"Frames of {size >> 10}K"
        rows += [
            Row(f"{name}, stored", "bytes a token", stored[size] / extents.size),
            Row(f"{name}, fetched", "bytes a token used", stored[size] / used),
            Row(f"{name}, decoded", "M tokens used/s a core", used / seconds[size] / 1e6),
        ]
    return rows


def run() -> list[Row]:
    tokenizer, other = download(TOKENIZER), download(OTHER_TOKENIZER)
    with scratch("ingest") as folder:
        plain, out = deal(folder / "jsonl"), folder / "out"
        seconds, peak, summary = ours([plain], tokenizer, out, REPEATS)
        peer_seconds, peer_peak = datatrove(plain, tokenizer, out, summary)
        megabytes, unit = summary["text_bytes"] / 1e6, "MB of text/s"
        rate, peer_rate = megabytes / seconds, megabytes / peer_seconds
        rows = [
            Row("Ingest JSON Lines, gpt2", unit, rate, "datatrove", peer_rate, target=20),
            Row(
                "Peak memory", "MiB", peak, "datatrove", peer_peak, limit=512, lower_is_better=True
            ),
        ]
        seconds, peak, _ = ours([plain] * 10, tokenizer, out, 1)
        rows.append(Row("Ten times the corpus", unit, 10 * megabytes / seconds))
        rows.append(Row("Peak memory at ten times", "MiB", peak, limit=512))
        for name, suffix in [("gzip", "jsonl.gz"), ("zstd", "jsonl.zst"), ("Parquet", "parquet")]:
            seconds, _, same = ours([convert(plain, suffix)], tokenizer, out, 3)
            if same["content_hash"] != summary["content_hash"]:
                raise RuntimeError(f"{name} gave another dataset than JSON Lines")
            rows.append(Row(f"Ingest {name}, gpt2", unit, megabytes / seconds))
        seconds, _, _ = ours([plain], other, out, 3)
        rows.append(Row("Ingest JSON Lines, SmolLM2", unit, megabytes / seconds))
        measure(*SHARDMILL, "ingest", plain, "--tokenizer", tokenizer, "--out", out)
        return rows + frame_sizes(out)
