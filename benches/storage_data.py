"""The storage benchmark's inputs: the same real tokens in each contender's format, and a state."""

import os
import shutil
from pathlib import Path

import numpy as np

import shardmill

from .checkpoint import CASES, STATE
from .harness import (
    CACHE,
    SHARDMILL,
    TOKENIZER,
    copies,
    corpus,
    measure,
    note,
    peer_python,
)
from .loader import PEERS
from .loader_data import ingest

INPUTS = CACHE / "storage/inputs"
# Ten minutes of training and two of reading ahead, so that no token is read twice.
LEAST_TOKENS = 750_000_000


def litdata_python() -> Path:
    return peer_python("litdata", *PEERS["litdata"])


def prepare() -> None:
    """Makes the state, and a folder of `INPUTS` for each contender, unless they exist."""
    if not STATE.exists():
        note("Training GPT-2 for a few steps")
        measure(*CASES, "train", STATE, *corpus())
    python = litdata_python()
    if INPUTS.exists():
        return
    note(f"Writing {LEAST_TOKENS:,} tokens in three formats")
    draft = INPUTS.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    for name in "work", "memmap":
        (draft / name).mkdir(parents=True)
    ingest(corpus(), draft / "work/once")
    tokens = np.concatenate([it.astype(np.uint16) for it in shardmill.Dataset(draft / "work/once")])
    times = -(-LEAST_TOKENS // len(tokens))
    with (draft / "memmap/tokens.bin").open("wb") as file:
        for _ in range(times):
            tokens.tofile(file)
    # Frames are compressed one by one, and gain nothing from the repeats.
    with copies(corpus() * times) as files:
        ingest(files, draft / "shardmill")
    measure(python, "-m", "benches.storage_peers", draft / "memmap", draft / "litdata")
    shutil.rmtree(draft / "work")
    draft.rename(INPUTS)


def link(contender: str, times: int, folder: Path) -> None:
    """More `times` are for Shardmill alone. They are stored anew, or a cache would serve them."""
    if times == 1:
        shutil.copytree(INPUTS / contender, folder, copy_function=os.link)
        return
    with copies([INPUTS / "memmap/tokens.bin"] * times) as files:
        flags = ("--format", "bin", "--dtype", "uint16", "--tokenizer", TOKENIZER)
        measure(*SHARDMILL, "data", "import", files[0].parent, folder, *flags)
