"""Files to synced shards, beside datatrove, gigatoken and the bare tokenizer."""

import gzip
import itertools
import json
import math
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import zstandard

import shardmill

from . import ingest_ids
from .harness import (
    CORES,
    ROOT,
    SHARDMILL,
    TOKENIZER,
    Measured,
    Row,
    copies,
    corpus,
    measure,
    note,
    peer_python,
    scratch,
)
from .ingest_ids import download

REPEATS = 5
MEMORY_MIB = 384
RATE = "MB of text/s"
# The bare tokenizer gets the better of these numbers of documents a call.
BATCHES = (1024, 1 << 20)
# What the loader fetches at once.
EXTENT_TOKENS = 1 << 16
FRAME_TOKENS = (1 << 13, 1 << 14)
DATATROVE = (
    "datatrove",
    "datatrove[io,processing]==0.10.1",
    "tokenizers==0.23.3",
    "regex",
    "spacy",
)
# It gets every fifth document, since all would take it minutes.
DATATROVE_STEP = 5


def deal(folder: Path, some: slice) -> Path:
    """The corpus in one equal file a core, as datatrove gives each task whole files."""
    lines = [line for path in corpus() for line in path.read_bytes().splitlines(keepends=True)]
    folder.mkdir()
    for part in range(CORES):
        (folder / f"{part:03}.jsonl").write_bytes(b"".join(lines[some][part::CORES]))
    return folder


def convert(plain: Path, suffix: str) -> Path:
    folder = plain.with_name(f"{plain.name}.{suffix}")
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


def ours(inputs: list[Path], tokenizer: Path, out: Path) -> list[object]:
    return [*SHARDMILL, "ingest", *inputs, "--tokenizer", tokenizer, "--out", out, "--json"]


def in_turns(commands: dict[str, list[object]], out: Path) -> dict[str, list[Measured]]:
    """The commands take turns, so that a busy moment of the machine costs each the same."""
    runs: dict[str, list[Measured]] = {name: [] for name in commands}
    for _, (name, command) in itertools.product(range(REPEATS), commands.items()):
        runs[name].append(run := measure(*command))
        note(f"{name}: {run.seconds:.2f} s, {run.peak_mib:,.0f} MiB")
        shutil.rmtree(out, ignore_errors=True)
    return runs


def datatrove(folder: Path, tokenizer: Path, out: Path) -> tuple[dict[str, float], float]:
    """Its rate by format and its peak memory. The time that it takes to start does not count."""
    python, script = peer_python(*DATATROVE), ROOT / "benches/ingest_datatrove.py"
    part = deal(folder / "part", slice(None, None, DATATROVE_STEP))
    least = deal(folder / "least", slice(CORES))
    summary = measure(*ours([part], tokenizer, out)).json()
    shutil.rmtree(out)

    def once(inputs: Path, tasks: int) -> Measured:
        arguments = [inputs, tokenizer / "tokenizer.json", out, tasks]
        run = measure(python, script, *arguments, env={"RAYON_NUM_THREADS": str(CORES // tasks)})
        note(f"datatrove, {inputs.name}, {tasks} at once: {run.seconds:.1f} s")
        shutil.rmtree(out)
        return run

    def rate(part: Path, least: Path, tasks: int) -> tuple[float, float]:
        run, start = once(part, tasks), once(least, tasks)
        check_same("datatrove", run.json(), summary)
        return summary["text_bytes"] / 1e6 / (run.seconds - start.seconds), run.peak_mib

    # Of its two ways to use every core, the faster goes on.
    ways = {tasks: rate(part, least, tasks) for tasks in sorted({1, CORES})}
    tasks = max(ways, key=ways.__getitem__)
    parquet, _ = rate(convert(part, "parquet"), convert(least, "parquet"), tasks)
    return {"JSON Lines": ways[tasks][0], "Parquet": parquet}, ways[tasks][1]


def check_same(name: str, made: dict, summary: dict) -> None:
    is_same = made.get("content_hash", summary["content_hash"]) == summary["content_hash"]
    # The peers' Unicode tables differ, which moves a few tokens.
    if not is_same or not math.isclose(made["tokens"], summary["tokens"], rel_tol=1e-4):
        raise RuntimeError(f"{name} gave {made}, and JSON Lines {summary}")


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


def commands(plain: Path, gpt2: Path, out: Path) -> dict[str, list[object]]:
    python = peer_python("gigatoken", "gigatoken==0.10.0", "tokenizers==1.0.0")
    peer, file = [python, ROOT / "benches/ingest_fast_peers.py"], gpt2 / "tokenizer.json"
    parquet = convert(plain, "parquet")
    return {
        "JSON Lines": ours([plain], gpt2, out),
        "Parquet": ours([parquet], gpt2, out),
        "gzip": ours([convert(plain, "jsonl.gz")], gpt2, out),
        "zstd": ours([convert(plain, "jsonl.zst")], gpt2, out),
        "SmolLM2": ours([plain], download(ingest_ids.TOKENIZERS["SmolLM2"]), out),
        "gigatoken JSON Lines": [*peer, "gigatoken", plain, file, out],
        "gigatoken Parquet": [*peer, "gigatoken", parquet, file, out],
        **{f"bare {batch}": [*peer, "bare", plain, file, batch] for batch in BATCHES},
    }


def speeds(plain: Path, gpt2: Path, out: Path) -> list[Row]:
    runs = in_turns(commands(plain, gpt2, out), out)
    datatrove_rate, datatrove_peak = datatrove(plain.parent, gpt2, out)
    with copies([plain] * 10) as ten:
        tenfold = measure(*ours(ten, gpt2, out))
    shutil.rmtree(out)

    summary = runs["JSON Lines"][0].json()
    for name in runs.keys() - {"SmolLM2"}:
        check_same(name, runs[name][0].json(), summary)

    def seconds(name: str, run: Measured) -> float:
        return run.json()["seconds"] if name.startswith("bare") else run.seconds

    megabytes = summary["text_bytes"] / 1e6
    rate = {n: megabytes / statistics.median(seconds(n, run) for run in runs[n]) for n in runs}
    peak = {name: max(run.peak_mib for run in runs[name]) for name in runs}
    bare, rows = max(rate[f"bare {batch}"] for batch in BATCHES), []
    for name in ["JSON Lines", "Parquet"]:
        peers = [
            ("datatrove", datatrove_rate[name], 30),
            ("gigatoken", rate[f"gigatoken {name}"], 1),
            ("tokenizers 1.0 in memory", bare, 0.85),
        ]
        rows += [Row(f"Ingest {name}, gpt2", RATE, rate[name], *peer) for peer in peers]
    for title, name, share in [
        ("Ingest gzip, gpt2", "gzip", 0.75),
        ("Ingest zstd, gpt2", "zstd", 0.75),
        ("Ingest JSON Lines, SmolLM2", "SmolLM2", 0.7),
    ]:
        rows.append(Row(title, RATE, rate[name], "plain, gpt2", rate["JSON Lines"], share))
    rows.append(Row("Ten times the corpus", RATE, 10 * megabytes / tenfold.seconds))
    highest = max(peak[name] for name in ["JSON Lines", "Parquet", "gzip", "zstd", "SmolLM2"])
    for peer, theirs in [
        ("datatrove", datatrove_peak),
        ("gigatoken", peak["gigatoken JSON Lines"]),
    ]:
        rows.append(Row("Peak memory", "MiB", highest, peer, theirs, None, MEMORY_MIB, True))
    once = ("once", peak["JSON Lines"], None, MEMORY_MIB, True)
    return [*rows, Row("Peak memory at ten times", "MiB", tenfold.peak_mib, *once)]


def run() -> list[Row]:
    gpt2 = download(TOKENIZER)
    with scratch("ingest") as folder:
        plain, out = deal(folder / "whole", slice(None)), folder / "out"
        rows = speeds(plain, gpt2, out) + ingest_ids.check(out)
        measure(*ours([plain], gpt2, out))
        return rows + frame_sizes(out)
