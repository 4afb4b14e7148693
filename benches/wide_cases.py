"""The calls from Python for `wide.py`. Each prepares, and gives the work that is timed.

Usage: python -m benches.wide_cases CASE ARGUMENT...
"""

import collections
import json
import random
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from shardmill import Checkpointer, Dataset, Loader, export_checkpoint
from shardmill import ingest as ingest_into

Work = Callable[[], object]
RECIPES: dict[str, dict[str, Any]] = {
    "concat": {},
    "masks": {"document_masks": True},
    **{packing: {"packing": packing} for packing in ("best_fit", "none")},
    **{
        objective: {"objective": objective} for objective in ("prefix_lm", "span_corruption", "ul2")
    },
}


def drain(items: Iterable[object]) -> None:
    collections.deque(items, maxlen=0)


def ingest(source: str, tokenizer: str, out: str) -> Work:
    return lambda: ingest_into(source, tokenizer, out)


def ingest_iterable(source: str, tokenizer: str, out: str) -> Work:
    files = sorted(Path(source).iterdir())
    texts = [json.loads(line)["text"] for path in files for line in path.read_bytes().splitlines()]
    return lambda: ingest_into(documents=texts, tokenizer=tokenizer, out=out)


def documents(data: str) -> Work:
    return lambda: drain(Dataset(data))


def by_number(data: str) -> Work:
    dataset = Dataset(data)
    numbers = random.Random(0).sample(range(len(dataset)), len(dataset) // 10)
    return lambda: drain(dataset[number] for number in numbers)


def batches(data: str, recipe: str) -> Work:
    import torch  # noqa: F401

    return lambda: drain(Loader(data, epochs=1, **RECIPES[recipe]))


def tensors(file: str) -> dict[str, Any]:
    from safetensors.torch import load_file

    return {key: tensor.clone() for key, tensor in load_file(file).items()}


def save(file: str, store: str) -> Work:
    state = tensors(file)
    return lambda: Checkpointer(store).save(1, state).wait()


def load(file: str, store: str) -> Work:
    state = tensors(file)
    return lambda: Checkpointer(store).load(state)


def export(store: str, out: str) -> Work:
    return lambda: export_checkpoint(store, out, prefix="")


if __name__ == "__main__":
    cases = (ingest, ingest_iterable, documents, by_number, batches, save, load, export)
    prepare: Any = {case.__name__: case for case in cases}[sys.argv[1]]
    work, start = prepare(*sys.argv[2:]), time.perf_counter()
    work()
    print(time.perf_counter() - start)
