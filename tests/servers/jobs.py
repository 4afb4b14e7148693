"""What runs on the nodes. Each function takes the store's location first."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import shardmill
from shardmill import _doctor, _native

DOCUMENTS = [
    [1 + (number * 7 + at) % 199 for at in range(3 + number % 57)] for number in range(400)
]
KEEP_EVERY = 10
# In float32s for each of two halves. The larger half is uploaded in several parts.
SMALL, LARGE = 1 << 15, 5 << 20
LARGE_STEP = 2


def command(location, *arguments):
    """Runs `shardmill`, with STORE in its arguments standing for the location."""
    words = [str(word).replace("STORE", location) for word in arguments]
    command = [sys.executable, "-m", "shardmill", *words]
    return subprocess.run(command, capture_output=True, text=True)


def doctor(location, group, port):
    """The exit status and the output of one rank of `doctor` on two nodes.

    torch cannot be imported in the NFS guest, so without a `port` for torchrun, `group` joins the
    ranks.
    """
    arguments = ["shardmill", "doctor", location, "--json"]
    output = Path(f"doctor-{group.rank}.json")
    with output.open("w") as file:
        if port:
            launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            launch += [f"--node-rank={group.rank}", "--master-addr=127.0.0.1"]
            launch += [f"--master-port={port}", "-m"]
            done = subprocess.run(launch + arguments, stdout=file, stderr=subprocess.DEVNULL)
            status = done.returncode
        else:
            os.dup2(file.fileno(), 1)
            os.environ.update(WORLD_SIZE="2", LOCAL_RANK="0")
            _doctor.join = lambda: group
            status = _native.run_command(arguments)
    yield status, output.read_text()


def write_texts():
    vocabulary = {"<|endoftext|>": 0} | {f"w{token}": token for token in range(1, 200)}
    tokenizer = {
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w1"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
    }
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    texts = [" ".join(f"w{token}" for token in document) for document in DOCUMENTS]
    Path("text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def ingest(location, name):
    inputs = ["text.jsonl", "--tokenizer", "tokenizer.json"]
    return command(location, "ingest", *inputs, "--out", f"STORE/{name}")


def check_dataset(location, name):
    """One epoch of the loader gives each document once."""
    options = {"seq_len": 64, "packing": "none", "epochs": 1, "framework": "numpy"}
    loader = shardmill.Loader(f"{location}/{name}", **options)
    rows = [row[row > 0].tolist() for batch in loader for row in batch["input_ids"]]
    assert sorted(filter(None, rows)) == sorted(DOCUMENTS)


def weights(job, step):
    """No two saves hold the same, even of one step."""
    size = LARGE if step % 50 == LARGE_STEP else SMALL
    return np.random.default_rng([job, step]).random((2, size), np.float32)


def frozen():
    return np.random.default_rng(0).random(4 * SMALL, np.float32)


def state(job, step, group, last=False):
    own = whole = weights(job, step)
    if group:
        own = shardmill.Shard(whole[group.rank, None], shape=whole.shape, offset=(group.rank, 0))
    return {"weights": own, "frozen": frozen(), "job": job, "last": last}


def load(checkpoints, step):
    """Loads a step, compares every bit of it, and gives its plain values."""
    found = {"weights": np.zeros_like(weights(0, step)), "frozen": frozen() * 0}
    found |= {"job": None, "last": None}
    assert checkpoints.load(found, step) == step
    assert found.pop("weights").tobytes() == weights(found["job"], step).tobytes(), step
    assert found.pop("frozen").tobytes() == frozen().tobytes(), step
    return found


def train(location, name, group, job, prunes, saves=None):
    """Resumes, and yields each step once it is acknowledged. Without `saves` it never ends."""
    retention = {"keep_last": 1, "keep_every": KEEP_EVERY} if prunes else {}
    with shardmill.Checkpointer(f"{location}/{name}", group=group, **retention) as checkpoints:
        step = checkpoints.load({"frozen": frozen()}, prefix="frozen") or 0
        last = saves and step + saves
        while step != last:
            step += 1
            checkpoints.save(step, state(job, step, group, step == last)).wait()
            yield step


def follow(location, name):
    """Loads and yields each step that it is given, up to the last."""
    with shardmill.Checkpointer(f"{location}/{name}") as checkpoints:
        for step in checkpoints.follow():
            last = load(checkpoints, step)["last"]
            yield step
            if last:
                return


def listed(location, name):
    with shardmill.Checkpointer(f"{location}/{name}") as checkpoints:
        return checkpoints.steps()


def savers(location, name, steps):
    """The job that saved each of these steps, all of which must load."""
    with shardmill.Checkpointer(f"{location}/{name}") as checkpoints:
        return {step: load(checkpoints, step)["job"] for step in steps}


def refusal(location, name, group):
    """The error that a job gets in place of its first save."""
    try:
        step = next(train(location, name, group, 0, prunes=True))
    except shardmill.Error as error:
        yield str(error)
    else:
        raise AssertionError(f"step {step} was acknowledged on a store that must be refused")
