"""Long histories: a job of many tiny saves, and a made-up ledger of many steps.

Usage: python -m benches.size_history STORE SAVES OPTIONS_AS_JSON
"""

import json
import math
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import xxhash

import shardmill

from .harness import TOKENIZER

LAST_SAVES = 50
# What a job with steps of 100 ms joins into one file.
STEPS_TO_A_FILE = 10_000


def saves(store: str, count: str, options: str) -> dict[str, float]:
    """Milliseconds to resume, and the mean of the last saves, each until its mirrors have it."""
    state, times = {"weights": np.zeros(256)}, []
    start = time.perf_counter()
    with shardmill.Checkpointer(store, **json.loads(options)) as checkpoints:
        done = checkpoints.load(state) or 0
        load = time.perf_counter() - start
        assert (state["weights"] == done).all()
        for step in range(done + 1, done + 1 + int(count)):
            state["weights"] += 1
            start = time.perf_counter()
            checkpoints.save(step, state)
            checkpoints.wait()
            while any(mirror["step"] != step for mirror in checkpoints.stats()["mirrors"]):
                time.sleep(0.001)
            times.append(time.perf_counter() - start)
    # A job's first save also opens the logs.
    return {"load": 1000 * load, "save": 1000 * statistics.mean(times[1:][-LAST_SAVES:])}


def write_ledger(folder: Path, steps: int) -> None:
    """Runs a job of one step in `folder / "run"`, and puts made-up steps in place of that one."""
    shardmill.ingest([{"text": "Any text will do. " * 10}], TOKENIZER, folder / "data")
    loader = shardmill.Loader(folder / "data", 8, 1, framework="numpy")
    with shardmill.Run(folder / "run", {"loader": loader}, steps=1) as run:
        for _ in run:
            run.record(1.0)
    files = sorted((folder / "run/ledger").glob("*/0*.json"))
    last = json.loads(files[-1].read_bytes())
    for file in files:
        file.unlink()
    began, draw = last["body"]["standing"]["time"], random.Random(0)
    for number, first in enumerate(range(0, steps, STEPS_TO_A_FILE)):
        end = min(first + STEPS_TO_A_FILE, steps)
        rows = ",".join(
            f"[{step},{began + 100 * step},{2 + 9 / math.log(step + 2) + draw.random() / 9:.6f},"
            "1.031234,0.0003,65536,[0,200,99500,0,0,300]]"
            for step in range(first + 1, end + 1)
        )
        standing = last["body"]["standing"] | {"step": end, "time": began + 100 * end}
        rest = last["body"] | {"first": first, "steps": "ROWS", "notes": [], "standing": standing}
        body = json.dumps(rest).replace('"ROWS"', f"[{rows}]")
        checksum = xxhash.xxh3_128_intdigest(body.encode()) ^ last["version"]
        text = json.dumps(last | {"xxh3": f"{checksum:032x}", "body": "BODY"})
        name = f"{100 * number:08}-{100 * (number + 1):08}.steps.json"
        files[-1].with_name(name).write_text(text.replace('"BODY"', body))


if __name__ == "__main__":
    print(json.dumps(saves(*sys.argv[1:])))
