"""Datasets as inputs, against the rate of ingesting their text."""

import shutil
import statistics
from pathlib import Path

from . import inputs
from .harness import SHARDMILL, Row, corpus, measure, scratch

UNIT = "MB of text/s"


def run(*, large: bool = True, repeats: int = 3) -> list[Row]:
    files, gpt2 = corpus(large=large), ("--tokenizer", inputs.tokenizer("GPT-2"))
    # It leaves out about a tenth of the documents, from all over the corpus.
    keep = ("--filter", "id != *y*")
    with scratch("datasets") as folder:

        def ingest(*arguments: object, out: Path = folder / "out") -> tuple[float, float, dict]:
            done = measure(*SHARDMILL, "ingest", *arguments, "--out", out, "--json")
            shutil.rmtree(folder / "out", ignore_errors=True)
            return done.seconds, done.peak_mib, done.json()

        datasets = [folder / file.stem for file in files]
        for file, dataset in zip(files, datasets, strict=True):
            ingest(file, *gpt2, out=dataset)
        ways = [(*files, *gpt2), datasets, (*files, *gpt2, *keep), (*datasets, *keep)]
        # They take turns, so that a busy moment of the machine costs each the same.
        rounds = [[ingest(*way) for way in ways] for _ in range(repeats)]
        other = ("--tokenizer", inputs.tokenizer("SmolLM2"))
        again, direct = ingest(*datasets, *other), ingest(*files, *other)

    text, merged, text_filtered, filtered = rounds[0]
    for ours, theirs in [(merged, text), (filtered, text_filtered), (again, direct)]:
        if ours[2]["content_hash"] != theirs[2]["content_hash"]:
            raise RuntimeError("datasets as inputs give other documents than their files do")
    megabytes = text[2]["text_bytes"] / 1e6
    text_rate, merge_rate, text_filter_rate, filter_rate = (
        megabytes / statistics.median(result[0] for result in way)
        for way in zip(*rounds, strict=True)
    )
    share = filtered[2]["filtered"] / filtered[2]["records"]
    return [
        Row(f"Merging {len(files)} datasets", UNIT, merge_rate, "their text", text_rate, 3),
        Row(f"Filtering out {share:.0%}", UNIT, filter_rate, "their text", text_filter_rate, 3),
        Row("Re-tokenizing", UNIT, megabytes / again[0], "their text", megabytes / direct[0]),
        Row("Peak memory of the merge", "MiB", merged[1], limit=384),
    ]
