"""What a release stores, in small, and all that a later one must read from it.

`python -m tests.support.golden_files tests/golden/N` writes a new set when a format changes. Sets
that are committed are never written again.
"""

import json
import os
import sys
import threading
from collections import Counter, OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers

import shardmill

from .commands import shardmill as command
from .commands import shardmill_json
from .training import WORDS, write_texts

DATASETS = ["text", "answers"]
KEPT = [{"tags": "a"}, {"lang": "en", "tags": [1.5, {"é": None}]}, {"lang": "en"}]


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
    fields = {"text": ["--shard-tokens", 1000, "--codec", "zstd"], "answers": ["--codec", "none"]}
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


def kinds():
    """Each kind of key and of value."""
    values = [2**70, -0.25, float("-inf"), 1 - 2j, "é", None, (1, [2]), {3}, frozenset("a")]
    values += [{1: 2}, {"$x": 1}, OrderedDict(b=1, a=2), Counter("aab"), deque([1], 3), b"\0\xff"]
    values += [bytearray(b"a"), np.float32(1.5), Path("a/b"), torch.Size([2]), torch.bfloat16]
    values += [torch.device("cpu")]
    half = (np.arange(3000) / 7).astype(np.float16).reshape(2, 30, 50)
    keyed = {"a/b%": half, "#": np.array(True), 3: [np.zeros((0, 2)), (np.arange(2),)]}
    return {"values": values, "keyed": keyed}


def learner():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def write_rarer(scratch):
    """Ids of 3 bytes over two frames and index pages, an appended version, and `kinds`."""
    ids = np.tile(np.arange(70_000, 70_030, dtype=np.uint32), 300)
    ids.tofile("wide.bin")
    flags = ["--format", "bin", "--dtype", "uint32", "--eos", 70_029]
    command("data", "import", "wide.bin", "wide", *flags)
    os.remove("wide.bin")
    Path("tokenizer.json").write_bytes((write_texts(scratch) / "tokenizer.json").read_bytes())
    for name, more in ("first.txt", []), ("second.txt", ["--append"]):
        Path(name).write_text(" ".join(WORDS[: len(name)]))
        command("ingest", name, "--tokenizer", "tokenizer.json", "--out", "grown", *more)
        os.remove(name)
    os.remove("tokenizer.json")

    state = learner()
    torch.nn.init.ones_(state["model"][0].weight)
    state["model"](torch.tensor([1.0, 2.0])).backward()
    state["optimizer"].param_groups[0]["lr"] = 0.5
    state["optimizer"].step()
    state |= kinds() | {"own": shardmill.PerRank(5)}
    with shardmill.Checkpointer("kinds", codec="float") as checkpoints:
        checkpoints.save(7, state, metadata={"by": "golden"}, files={"note": b"attached"}).wait()
        for entry in range(3, 102):
            checkpoints.pin(7, entry % 2 == 1)
    # Only the summary can then tell of the checkpoint.
    for entry in range(1, 100):
        os.remove(f"kinds/log/{entry:012}.json")


def write_lz():
    """Literals of every size, common and not, among copies that overlap and that do not."""
    rng = np.random.default_rng(0)
    words = [np.tile(rng.integers(60_000, size=n % 4 + 1) >> n % 13, n % 5 + 1) for n in range(400)]
    ids = np.concatenate([words[n] for n in rng.integers(400, size=1200)])
    ids.astype(np.uint16).tofile("lz.bin")
    flags = ["--format", "bin", "--dtype", "uint16", "--eos", 1, "--codec", "lz"]
    command("data", "import", "lz.bin", "lz", *flags)
    os.remove("lz.bin")


def write_split(scratch):
    """Kept fields, and a dataset for each value of one of them."""
    Path("tokenizer.json").write_bytes((write_texts(scratch) / "tokenizer.json").read_bytes())
    records = [{"text": WORDS[n], "meta": meta} for n, meta in enumerate(KEPT)]
    lines = "\n".join(map(json.dumps, records))
    Path("split.jsonl").write_text(lines)
    flags = ["--keep-field", "meta.tags", "--split-by", "meta.lang"]
    command("ingest", "split.jsonl", "--tokenizer", "tokenizer.json", "--out", "split", *flags)
    os.remove("split.jsonl")
    os.remove("tokenizer.json")


def resumed_run(steps, local_dir):
    """A run that takes snapshots and ranks its checkpoints, and the state that it trains."""
    state = learner() | {"loader": shardmill.Loader("text", 6, 2, framework="numpy")}
    options = {"save_every": 2, "keep_last": 1, "keep_best": 1, "best_metric": "loss"}
    options |= {"local_dir": local_dir, "snapshot_every": 1}
    return shardmill.Run("resumed", state, steps=steps, **options), state


def write_resumed(scratch):
    """Two jobs, which store the optional fields: tails, origins, rankings, pins and annotations."""
    for steps in 4, 6:
        run, state = resumed_run(steps, scratch / "local")
        with run:
            for _ in run:
                state["model"](torch.ones(2)).backward()
                state["optimizer"].step()
                run.record(loss=1 + abs(run.step - 2) / 100)
                if run.step == 3:
                    run.pin()


def packers():
    return {
        packing: shardmill.Loader("text", 64, 2, packing=packing, framework="numpy")
        for packing in ("best_fit", "whole")
    }


def write_packed():
    """Loaders that pack whole documents, whose rows depend on the version of their state."""
    loaders = packers()
    for loader in loaders.values():
        loader.seek(3)
    with shardmill.Checkpointer("packed") as checkpoints:
        checkpoints.save(3, loaders).wait()


def write_model():
    """A transformers model beside its loader, which an export describes from the attached files."""
    loader = shardmill.Loader("text", 6, 2)
    sizes = {"n_embd": 2, "n_head": 1, "n_layer": 1, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=loader.vocab_size, **sizes)
    )
    torch.nn.init.constant_(model.lm_head.weight, 0.25)
    with shardmill.Checkpointer("model") as checkpoints:
        checkpoints.save(1, {"model": model, "loader": loader}).wait()


def write_prefixes(ranks=129):
    """A job so wide that its last rank's pack is in a `ranks-` folder. Its ranks are threads."""
    barrier, messages = threading.Barrier(ranks), [b""] * ranks

    class Group:
        def __init__(self, rank):
            self.rank, self.size = rank, ranks

        def all_gather(self, data):
            messages[self.rank] = data
            barrier.wait()
            gathered = list(messages)
            barrier.wait()
            return gathered

    def save(rank):
        state = {f"of {rank}": np.arange(rank, rank + 300)} if rank in (0, ranks - 1) else {}
        with shardmill.Checkpointer("prefixes", group=Group(rank)) as checkpoints:
            checkpoints.save(1, state).wait()

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(save, range(ranks)))


def read_packed():
    if not Path("packed").exists():
        return {}
    loaders = packers()
    with shardmill.Checkpointer("packed") as checkpoints:
        checkpoints.load(loaders)
    return {name: next(loader)["input_ids"].tolist() for name, loader in loaders.items()}


def read_rarer():
    wide, grown = shardmill.Dataset("wide"), [shardmill.Dataset("grown", n) for n in (1, 2)]
    found = {"wide": [len(wide), wide[273].tolist(), list(wide.origin(299))]}
    found["grown"] = [[dataset.decode(ids) for ids in dataset] for dataset in grown]
    state = learner() | {"own": shardmill.PerRank(0)}
    with shardmill.Checkpointer("kinds") as checkpoints:
        found["kinds"] = [checkpoints.load(state), state["own"].value]
        found["kinds"] += [checkpoints.info()["metadata"], checkpoints.read_file("note").decode()]
    weight, optimizer = state["model"][0].weight, state["optimizer"]
    found["learner"] = [weight.tolist(), optimizer.state[weight]["exp_avg"].tolist()]
    found["learner"].append(optimizer.param_groups[0]["lr"])
    return found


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
    return found | read_rarer() | read_packed()


if __name__ == "__main__":
    import tempfile

    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        write_rarer(Path(folder))
        write_lz()
        write_packed()
        write_model()
        write_prefixes()
        write_split(Path(folder))
        write_resumed(Path(folder))
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in read().items()]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
