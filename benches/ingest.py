"""Files to synced shards, beside datatrove, gigatoken and the bare tokenizer."""

import itertools
import math
import shutil
import statistics
from pathlib import Path

from . import ingest_ids, inputs
from .harness import (
    CORES,
    ROOT,
    SHARDMILL,
    Measured,
    Row,
    corpus,
    measure,
    note,
    peer_python,
    scratch,
)
from .inputs import convert

REPEATS, LARGE_REPEATS = 5, 3
MEMORY_MIB = 384
RATE = "MB of text/s"
OVER_GIGATOKEN = {"GPT-2": 2, "Llama 3": 1.5, "Mistral": 1.5, "Pythia": 1.5}
# The bare tokenizer gets the better of these numbers of documents a call.
BATCHES = (1024, 1 << 20)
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
    return inputs.deal(list(inputs.lines_of(corpus()))[some], folder, CORES)


def ours(files: list[Path], tokenizer: Path, out: Path) -> list[object]:
    return [*SHARDMILL, "ingest", *files, "--tokenizer", tokenizer, "--out", out, "--json"]


def in_turns(
    commands: dict[str, list[object]], out: Path, repeats: int
) -> dict[str, list[Measured]]:
    """The commands take turns, so that a busy moment of the machine costs each the same."""
    runs: dict[str, list[Measured]] = {name: [] for name in commands}
    for _, (name, command) in itertools.product(range(repeats), commands.items()):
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

    def once(source: Path, tasks: int) -> Measured:
        arguments = [source, tokenizer / "tokenizer.json", out, tasks]
        run = measure(python, script, *arguments, env={"RAYON_NUM_THREADS": str(CORES // tasks)})
        note(f"datatrove, {source.name}, {tasks} at once: {run.seconds:.1f} s")
        shutil.rmtree(out)
        return run

    def its_rate(part: Path, least: Path, tasks: int) -> tuple[float, float]:
        run, start = once(part, tasks), once(least, tasks)
        check_same("datatrove", run.json(), summary)
        return summary["text_bytes"] / 1e6 / (run.seconds - start.seconds), run.peak_mib

    # Of its two ways to use every core, the faster goes on.
    ways = {tasks: its_rate(part, least, tasks) for tasks in sorted({1, CORES})}
    tasks = max(ways, key=ways.__getitem__)
    parquet, _ = its_rate(convert(part, "parquet"), convert(least, "parquet"), tasks)
    return {"JSON Lines": ways[tasks][0], "Parquet": parquet}, ways[tasks][1]


def check_same(name: str, made: dict, summary: dict) -> None:
    is_same = made.get("content_hash", summary["content_hash"]) == summary["content_hash"]
    # The peers' Unicode tables differ, which moves a few tokens.
    if not is_same or not math.isclose(made["tokens"], summary["tokens"], rel_tol=1e-4):
        raise RuntimeError(f"{name} gave {made}, and JSON Lines {summary}")


def beside_gigatoken(plain: Path, size: str, repeats: int, out: Path) -> list[Row]:
    """Our whole command, and gigatoken without its start and its imports."""
    rows = []
    for name, target in OVER_GIGATOKEN.items():
        folder = inputs.tokenizer(name)
        peer = [*fast_peers(), "gigatoken", plain, folder / "tokenizer.json", out]
        command = [*ours([plain], folder, out), "--bos", "none"]
        runs = in_turns({name: command, "gigatoken": peer}, out, repeats)
        summary = runs[name][0].json()
        check_same("gigatoken", runs["gigatoken"][0].json(), summary)
        our, their = (rate(it, summary) for it in runs.values())
        rows.append(Row(f"Ingest {size}, {name}", RATE, our, "gigatoken", their, target))
        our, their = (max(run.peak_mib for run in it) for it in runs.values())
        rows.append(Row("Its peak memory", "MiB", our, "gigatoken", their, None, MEMORY_MIB, True))
    return rows


def fast_peers() -> list[object]:
    python = peer_python("gigatoken", "gigatoken==0.10.0", "tokenizers==1.0.1")
    return [python, ROOT / "benches/ingest_fast_peers.py"]


def rate(runs: list[Measured], summary: dict) -> float:
    """A peer's side says how much of its time counts."""
    seconds = statistics.median(run.json().get("counted", run.seconds) for run in runs)
    return summary["text_bytes"] / 1e6 / seconds


def forms(plain: Path, gpt2: Path, out: Path) -> list[Row]:
    bare = [*fast_peers(), "bare", plain, gpt2 / "tokenizer.json"]
    smollm2, chats = inputs.tokenizer("SmolLM2"), convert(plain, "chat.jsonl")
    commands = {
        "JSON Lines": ours([plain], gpt2, out),
        "Parquet": ours([convert(plain, "parquet")], gpt2, out),
        "gzip": ours([convert(plain, "jsonl.gz")], gpt2, out),
        "zstd": ours([convert(plain, "jsonl.zst")], gpt2, out),
        **{f"bare {batch}": [*bare, batch] for batch in BATCHES},
        "SmolLM2": ours([plain], smollm2, out),
        "conversations": [*ours([chats], smollm2, out), "--messages-field", "messages"],
    }
    runs = in_turns(commands, out, REPEATS)
    summary = runs["JSON Lines"][0].json()
    for name in runs.keys() - {"SmolLM2", "conversations"}:
        check_same(name, runs[name][0].json(), summary)
    rates = {name: rate(runs[name], summary) for name in runs}
    rates["conversations"] = rate(runs["conversations"], runs["conversations"][0].json())
    rates["tokenizers 1.0 in memory"] = max(rates[f"bare {batch}"] for batch in BATCHES)
    datatrove_rates, datatrove_peak = datatrove(plain.parent, gpt2, out)
    rates |= {f"datatrove, {name}": value for name, value in datatrove_rates.items()}
    targets = [
        ("JSON Lines", "datatrove, JSON Lines", 30),
        ("Parquet", "datatrove, Parquet", 30),
        ("JSON Lines", "tokenizers 1.0 in memory", 0.85),
        ("gzip", "JSON Lines", 0.75),
        ("zstd", "JSON Lines", 0.75),
        ("SmolLM2", "JSON Lines", 0.7),
        ("conversations", "SmolLM2", 0.5),
    ]
    rows = [Row(f"Ingest {it}", RATE, rates[it], peer, rates[peer], x) for it, peer, x in targets]
    peak = max(run.peak_mib for name in runs if not name.startswith("bare") for run in runs[name])
    memory = Row("Peak memory", "MiB", peak, "datatrove", datatrove_peak, None, MEMORY_MIB, True)
    return [*rows, memory]


def run() -> list[Row]:
    with scratch("ingest") as folder:
        plain, out = deal(folder / "whole", slice(None)), folder / "out"
        large = inputs.deal(inputs.lines_of(corpus(large=True)), folder / "large", CORES)
        return [
            *beside_gigatoken(plain, "140 MB", REPEATS, out),
            *beside_gigatoken(large, "1 GB", LARGE_REPEATS, out),
            *forms(plain, inputs.tokenizer("GPT-2"), out),
            *ingest_ids.check(out),
        ]
