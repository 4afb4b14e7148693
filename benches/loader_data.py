"""The loader benchmark's datasets: the corpus, repeated, and manifests that repeat it far more."""

import itertools
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import shardmill

from . import inputs
from .harness import SHARDMILL, copies, corpus, measure, note

# Two-byte ids that fill the loader's default memory budget over three times.
LEAST_TOKENS = (1 << 30) // 2
SOURCES = 10
# What an ingest of 64 GiB or more chooses, so that `enlarge` lists shards of a huge dataset's size.
TASK_BYTES = 1 << 30


def prepare(folder: Path) -> None:
    """Makes `part0` to `part9`, `lz`, `zstd`, `none`, `wide`, `short`, and two files of `lz`.

    Each part is the corpus in another order, and `short` is its paragraphs. The others hold each
    file many times in a row, so they are sorted by topic. Frames are compressed one by one, and
    gain nothing from the repeats. `wide` has Llama 3's ids.
    """
    note("Ingesting the corpus many times")
    for part, files in zip(range(SOURCES), itertools.permutations(corpus()), strict=False):
        ingest(files, folder / f"part{part}")
    dataset = shardmill.Dataset(folder / "part0")
    times, topics = -(-LEAST_TOKENS // dataset.num_tokens), Counter[str]()
    for number, document in enumerate(dataset):
        topics[dataset.origin(number).file] += len(document)
    ends = np.cumsum(list(topics.values()))
    (folder / "topics.json").write_text(json.dumps((ends * times).tolist()))
    with (folder / "tokens.bin").open("wb") as file:
        tokens = np.concatenate([document.astype(np.uint16) for document in dataset])
        for topic in np.split(tokens, ends[:-1]):
            np.tile(topic, times).tofile(file)

    with copies([path for path in corpus() for _ in range(times)]) as repeated:
        for codec in "lz", "zstd", "none":
            ingest(repeated, folder / codec, "--codec", codec, "--task-bytes", str(TASK_BYTES))
        ingest(repeated, folder / "wide", "--task-bytes", str(TASK_BYTES), tokenizer="Llama 3")
    paragraphs = (part for text in inputs.texts_of(corpus()) for part in text.split("\n\n"))
    shardmill.ingest(paragraphs, inputs.tokenizer("GPT-2"), folder / "short")


def ingest(files: Any, out: Path, *flags: str, tokenizer: str = "GPT-2") -> None:
    model = inputs.tokenizer(tokenizer)
    measure(*SHARDMILL, "ingest", *files, "--tokenizer", model, "--out", out, *flags)


def enlarge(dataset: Path, out: Path, tokens: float) -> float:
    """Makes a dataset of at least `tokens`, whose manifest lists the shards of another again and
    again. Gives the stored bytes of a token."""
    entry_path = min((dataset / "log").iterdir())
    entry = json.loads(entry_path.read_bytes())
    commit = entry["body"]["action"]["commit"]
    manifest = json.loads((dataset / commit["root"]["path"]).read_bytes())
    body = manifest["body"]
    stored = sum(shard["file"]["size"] for shard in body["shards"]) / body["tokens"]
    times = int(-(-tokens // body["tokens"]))
    for name in "shards", "documents", "tokens", "loss_tokens":
        body[name] *= times
    body["content_hash"] = xxhash.xxh3_128_hexdigest(os.fsencode(out.name))

    (out / "log").mkdir(parents=True)
    (out / "data").symlink_to(dataset / "data")
    data = seal(manifest)
    (out / "manifest.json").write_bytes(data)
    hashed = xxhash.xxh3_128_hexdigest(data)
    commit["root"] = {"path": "manifest.json", "size": len(data), "hash": hashed}
    commit["files"] = [shard[name] for shard in body["shards"] for name in ("file", "provenance")]
    (out / "log" / entry_path.name).write_bytes(seal(entry))
    return stored


def seal(document: dict[str, Any]) -> bytes:
    body = json.dumps(document["body"], separators=(",", ":")).encode()
    checksum = xxhash.xxh3_128_intdigest(body) ^ document["version"]
    return json.dumps(document | {"xxh3": f"{checksum:032x}"}, separators=(",", ":")).encode()
