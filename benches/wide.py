"""Every feature through each interface, on a small and a large input, with the slowest first.

The inputs are from the large corpus, which nothing else is tuned on, and GPT-2's training state.
A command's time includes starting Python. The calls from Python and Rust are timed within their
processes. A rate counts the text that a dataset was made from, or the bytes of a state.
"""

import itertools
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file

from . import inputs
from .checkpoint import STATE, train_state
from .harness import ROOT, SHARDMILL, Row, corpus, measure, note, scratch

SMALL_STEP = 500
FILES = 16
PYTHON = (sys.executable, "-m", "benches.wide_cases")
RUST = (ROOT / "target/release/examples/timed",)
INTERFACES = {"command": SHARDMILL, "Python": PYTHON, "Rust": RUST}
RECIPES = ("concat", "masks", "best_fit", "none", "prefix_lm", "span_corruption", "ul2")

# A feature, the interface that it is called through, and the arguments.
Case = tuple[str, str, list[object]]


def data_cases(plain: Path, kept: Path, out: Path) -> Iterator[Case]:
    """What a case writes in `kept` serves later ones. `out` is removed after each."""
    gpt2, data = inputs.tokenizer("GPT-2"), kept / "data"

    def ingest(name: str, source: Path, *flags: str, model: Path = gpt2, to: Path = out) -> Case:
        words = ["ingest", source, "--tokenizer", model, "--out", to, *flags]
        return f"Ingest {name}", "command", words

    yield ingest("JSON Lines", plain, to=data)
    yield "Ingest JSON Lines", "Python", ["ingest", plain, gpt2, out]
    yield "Ingest JSON Lines", "Rust", ["ingest", plain, gpt2, out]
    yield "Ingest an iterable", "Python", ["ingest_iterable", plain, gpt2, out]
    for suffix in "jsonl.gz", "jsonl.zst", "parquet", "csv":
        yield ingest(suffix, inputs.convert(plain, suffix))
    for name in list(inputs.TOKENIZERS)[1:]:
        yield ingest(f"with {name}", plain, model=inputs.tokenizer(name))
    chats, model = inputs.convert(plain, "chat.jsonl"), inputs.tokenizer("SmolLM2")
    yield ingest("conversations", chats, "--messages-field", "messages", model=model)
    for flags in "--dedup exact", "--dedup near", "--shuffle":
        yield ingest(flags, plain, *flags.split())

    for words in ["info", "--exact"], ["verify"], ["cat", "--limit", 10**9]:
        yield f"data {words[0]}", "command", ["data", words[0], data, *words[1:]]
    for kind, name in ("bin", "ids.bin"), ("megatron", "ids"), ("parquet", "ids.parquet"):
        file, flags = kept / kind / name, ["--format", kind]
        yield f"data export, {kind}", "command", ["data", "export", data, file, *flags]
        flags += ["--tokenizer", gpt2]
        yield f"data import, {kind}", "command", ["data", "import", file, out, *flags]
    yield "Copy a dataset", "command", ["copy", data, out]
    for interface in "Python", "Rust":
        yield "Read every document", interface, ["documents", data]
    yield "Read every tenth document by its number", "Python", ["by_number", data]
    for recipe in RECIPES:
        yield f"An epoch, {recipe}", "Python", ["batches", data, recipe]
    yield "An epoch, concat", "Rust", ["batches", data]


def state_cases(state: Path, kept: Path, out: Path) -> Iterator[Case]:
    for interface in "Python", "Rust":
        yield "Save", interface, ["save", state, kept / interface]
        yield "Load", interface, ["load", state, kept / interface]
    store, model = kept / "Python", kept / "model"
    yield "ckpt verify", "command", ["ckpt", "verify", store]
    yield "ckpt export", "command", ["ckpt", "export", store, model, "--prefix", ""]
    yield "ckpt export", "Python", ["export", store, out]
    yield "ckpt import", "command", ["ckpt", "import", model, kept / "imported", "--prefix", ""]
    yield "ckpt diff", "command", ["ckpt", "diff", store, kept / "imported"]
    yield "Copy a checkpoint", "command", ["copy", store, out]


def timed(cases: Iterator[Case], out: Path) -> dict[str, float]:
    seconds = {}
    for feature, interface, words in cases:
        name = f"{feature} ({interface})"
        run = measure(*INTERFACES[interface], *words, keeps_stdout=interface != "command")
        seconds[name] = run.seconds if interface == "command" else run.json()
        note(f"{name}: {seconds[name]:.2f} s")
        shutil.rmtree(out, ignore_errors=True)
    return seconds


def of_size(is_small: bool) -> dict[str, tuple[float, int]]:
    """The seconds and the bytes of each case."""
    with scratch("wide") as folder:
        step, out = SMALL_STEP if is_small else 1, folder / "out"
        lines = itertools.islice(inputs.lines_of(corpus(large=True)), 0, None, step)
        plain = inputs.deal(lines, folder / "text", FILES)
        size = sum(len(text.encode()) for text in inputs.texts_of(plain.iterdir()))
        found = {name: (s, size) for name, s in timed(data_cases(plain, folder, out), out).items()}
    with scratch("wide") as folder:
        state, out = folder / "small.safetensors" if is_small else STATE, folder / "out"
        if is_small:
            save_file({key: it for key, it in load_file(STATE).items() if it.dim() == 1}, state)
        seconds = timed(state_cases(state, folder, out), out)
        return found | {name: (s, state.stat().st_size) for name, s in seconds.items()}


def run() -> list[Row]:
    build = ["cargo", "build", "--quiet", "--release", "--workspace", "--example", "timed"]
    subprocess.run(build, cwd=ROOT, check=True)
    train_state()
    small = [Row(f"Small: {name}", "s", s) for name, (s, _) in of_size(is_small=True).items()]
    large = of_size(is_small=False)
    rates = [Row(f"Large: {name}", "MB/s", size / s / 1e6) for name, (s, size) in large.items()]
    return sorted(rates, key=lambda row: row.ours) + sorted(small, key=lambda row: -row.ours)
