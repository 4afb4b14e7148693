"""What a release stores, in small, and all that a later one must read from it.

`python tests/golden_files.py tests/golden/N` writes a new set, once, when a format changes. Sets
that are committed are never written again.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

import shardmill
from support import shardmill as command
from support import shardmill_json
from train_support import WORDS, write_texts

DATASETS = ["text", "answers"]


def open_loader():
    weights = {"text": {1: 3, 30: 1}, "answers": 1}
    return shardmill.Loader(weights, 6, {1: 2, 45: 4}, 7, framework="numpy", document_masks=True)


def empty_state():
    weights = {"trained": np.zeros((40, 50), np.float32), "frozen": np.zeros(5000, np.int16)}
    return {"weights": weights, "plain": {"name": "", "rates": []}, "loader": open_loader()}


def write(scratch):
    """Datasets with each codec and a loss mask, and a run of two jobs with a rewind."""
    tokenizer = write_texts(scratch) / "tokenizer.json"
    Path("tokenizer.json").write_bytes(tokenizer.read_bytes())
    lines = (scratch / "first.jsonl").read_text().splitlines()[:60]
    Path("text.jsonl").write_text("\n".join(lines))
    pairs = [
        {"id": f"n{n}", "q": " ".join(WORDS[n : n + 3]), "a": f" {WORDS[n + 90]}"}
        for n in range(20)
    ]
    Path("answers.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    fields = {"text": ["--shard-tokens", 1000], "answers": ["--codec", "none"]}
    fields["answers"] += ["--prompt-field", "q", "--completion-field", "a"]
    for name, more in fields.items():
        command("ingest", f"{name}.jsonl", "--tokenizer", "tokenizer.json", "--out", name, *more)
        os.remove(f"{name}.jsonl")
    os.remove("tokenizer.json")

    for steps in 20, 40:
        state = empty_state()
        state["weights"]["frozen"][:] = np.arange(5000)
        state["plain"] = {"name": "golden", "rates": [0.5, None]}
        care = {"save_every": 10, "keep_last": 2, "max_rewinds": 1, "skip_around": 1}
        with shardmill.Run("run", state, steps=steps, codec="float", **care) as run:
            for batch in run:
                state["weights"]["trained"] += np.arange(50) / 8 + batch["input_ids"].sum()
                rows = (batch["targets"] >= 0).sum(1) * (9.0 if run.step == 25 else 1.0)
                run.record(grad_norm=0.5, lr=0.25, row_losses=rows)


def read():
    """From the working directory."""
    found = {}
    for name in DATASETS:
        command("data", "verify", name)
        found[name] = shardmill_json("data", "cat", name, "--start", 15, "--limit", 3)
        found[f"{name} tokens"] = shardmill.Dataset(name).num_tokens
    command("ckpt", "verify", "run/checkpoints")
    state = empty_state()
    with shardmill.Checkpointer("run/checkpoints") as checkpoints:
        found["steps"] = [checkpoints.steps(), checkpoints.load(state)]
    found["plain"] = state["plain"]
    for name, weight in state["weights"].items():
        found[name] = [weight.astype(float).sum(), *weight.ravel()[::499].tolist()]
    batches = [next(state["loader"]), *map(state["loader"].batch_at, (1, 29, 45, 1000))]
    names = ["input_ids", "targets", "segment_ids"]
    found["batches"] = [[batch[name].tolist() for name in names] for batch in batches]

    [report] = shardmill_json("report", "run")
    names = ["jobs", "steps", "lost_steps", "tokens", "loss", "sources"]
    found["report"] = {name: report[name] for name in names}
    found["seconds"] = {name: round(time, 6) for name, time in report["seconds"].items()}
    found["incidents"] = [[each["kind"], each["step"]] for each in report["incidents"]]
    found["state"] = report["status"]["state"]
    [blame] = shardmill_json("blame", "run", "--step", 25, "--data", *DATASETS)
    origins = [[[each["file"], each["row"]] for each in row["documents"]] for row in blame["rows"]]
    found["blame"] = [[row["loss"] for row in blame["rows"]], origins]
    return found


if __name__ == "__main__":
    import tempfile

    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in read().items()]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
