"""Deduplication and the shuffle against the plain rate, and MinHash beside datatrove's.

Pairs are planted by editing real documents at scattered places until the Jaccard similarity of
their runs of five words falls to a given value. Each Chinese or Japanese character is a word.
"""

import json
import random
import re
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import inputs
from .harness import (
    CORES,
    ROOT,
    SHARDMILL,
    Row,
    copies,
    corpus,
    measure,
    peer_python,
    scratch,
)
from .ingest import DATATROVE

REPEATS = 5
PAIRS = 200
NEAR, FAR = 0.85, 0.5
# Every fifteenth English document, to keep datatrove's side short.
SLICE = 15

EASTERN = "\u2e80-\U0003ffff"
WORD = re.compile(rf"([^\s{EASTERN}]+|\S)")
CHARACTER = re.compile("(.)", re.DOTALL)

Document = dict[str, str]


def runs(units: list[str]) -> set[tuple[str, ...]]:
    return set(zip(*(units[start:] for start in range(5)), strict=False))


def edit(text: str, unit: re.Pattern[str], jaccard: float, rng: random.Random) -> str | None:
    """A copy of `text` within 0.01 of this similarity, if one is found."""
    # The units are at the odd places, and the spaces between them stay.
    copy = unit.split(text)
    units = copy[1::2]
    original = edited = runs(units)
    if not 300 <= len(original) <= 3000:
        return None
    while True:
        shared = len(original & edited)
        excess = shared / (len(original) + len(edited) - shared) - jaccard
        if excess < 0.005:
            return "".join(copy) if excess > -0.01 else None
        for _ in range(max(1, int(excess * len(original) / 12))):
            at = rng.randrange(len(units))
            copy[2 * at + 1] = rng.choice(units)
        edited = runs(unit.findall("".join(copy)))


def plant(
    documents: list[Document], unit: re.Pattern[str], jaccard: float, name: str
) -> list[Document]:
    rng, planted = random.Random(name), []
    for document in rng.sample(documents, len(documents)):
        if len(planted) < PAIRS and (text := edit(document["text"], unit, jaccard, rng)):
            planted.append({"id": f"{name}/{len(planted)}", "text": text})
    return planted


def is_mostly_eastern(document: Document) -> bool:
    return len(re.sub(f"[{EASTERN}]+", "", document["text"])) < len(document["text"]) / 2


def save(folder: Path, documents: list[Document]) -> Path:
    """In one file a core, as datatrove gives each task whole files."""
    folder.mkdir()
    for part in range(CORES):
        share = documents[part * len(documents) // CORES : (part + 1) * len(documents) // CORES]
        lines = (json.dumps(document, ensure_ascii=False) + "\n" for document in share)
        (folder / f"{part:03}.jsonl").write_text("".join(lines), encoding="utf-8")
    return folder


def percent(planted: list[Document], dropped: set[str]) -> float:
    return 100 * sum(document["id"] in dropped for document in planted) / len(planted)


def run() -> list[Row]:
    tokenizer, files = inputs.tokenizer("GPT-2"), {}
    for path in corpus():
        texts = (json.loads(line)["text"] for line in path.read_bytes().splitlines())
        files[path.stem] = [{"id": f"{path.stem}/{n}", "text": t} for n, t in enumerate(texts)]
    english = (files["en-docs"] + files["en-prose"])[::SLICE]
    eastern = files["zh"] + files["ja"]
    plantings = {
        "near": (english, WORD, NEAR),
        "far": (english, WORD, FAR),
        "eastern": (eastern, WORD, NEAR),
        "eastern far": (eastern, WORD, FAR),
        "dense": (list(filter(is_mostly_eastern, eastern)), CHARACTER, NEAR),
        # Most are manual pages full of Latin markup, where five characters are about one word.
        "characters": (eastern, CHARACTER, NEAR),
    }
    with ProcessPoolExecutor(CORES) as pool:
        started = {name: pool.submit(plant, *how, name) for name, how in plantings.items()}
    planted = {name: future.result() for name, future in started.items()}
    near, far = planted["near"], planted["far"]
    everything = [document for group in (files | planted).values() for document in group]

    with scratch("dedup") as folder:
        whole = save(folder / "whole", everything)
        part, out = save(folder / "part", english + near + far), folder / "out"

        def ours(sources: list[Path], *flags: str) -> tuple[float, float, dict, set[str]]:
            command = ["ingest", *sources, "--tokenizer", tokenizer, "--out", out, "--json", *flags]
            done = measure(*SHARDMILL, *command)
            notes = done.json()["dropped_file"]
            lines = Path(notes).read_bytes().splitlines() if notes else []
            shutil.rmtree(out)
            return done.seconds, done.peak_mib, done.json(), {json.loads(x)["id"] for x in lines}

        # They take turns, so that a busy moment of the machine costs each the same.
        ways = [(), ("--dedup", "near"), ("--shuffle",)]
        rounds = [[ours([whole], *flags) for flags in ways] for _ in range(REPEATS)]
        megabytes, dropped = rounds[0][0][2]["text_bytes"] / 1e6, rounds[0][1][3]
        plain, dedup, shuffled = (
            megabytes / statistics.median(result[0] for result in way)
            for way in zip(*rounds, strict=True)
        )
        both = ("--dedup", "near", "--shuffle")
        with copies(sorted(whole.iterdir()) * 10) as ten:
            peak, peak_at_ten = ours([whole], *both)[1], ours(ten, *both)[1]
            # Nine tenths of those are duplicates, and never reach the shuffle.
            shuffled_at_ten = ours(ten, "--shuffle")[1]

        seconds = statistics.median(ours([part], "--dedup", "near")[0] for _ in range(REPEATS))
        datatrove = [peer_python(*DATATROVE), ROOT / "benches/ingest_dedup_datatrove.py"]
        peer = measure(*datatrove, part, out, CORES)
        # The time that it takes to start does not count, and ours does.
        least = save(folder / "least", [min(near, key=lambda one: len(one["text"]))] * CORES)
        peer_seconds = peer.seconds - measure(*datatrove, least, folder / "start", CORES).seconds
        peer_dropped = set(peer.json()["dropped"])

    size = sum(len(document["text"].encode()) for document in english + near + far) / 1e6
    unit, peers = "MB of text/s", "datatrove"
    found = {name: percent(documents, dropped) for name, documents in planted.items()}
    return [
        Row("Exact and near deduplication", unit, dedup, "plain", plain, target=0.85),
        Row("Shuffle", unit, shuffled, "plain", plain),
        Row(f"MinHash of {size:.0f} MB", unit, size / seconds, peers, size / peer_seconds, 10),
        Row("Pairs at 0.85 found, English", "%", found["near"], "target", 99, target=1),
        Row("The same, Chinese and Japanese", "%", found["eastern"], "target", 95, target=1),
        Row("By characters, mostly in those scripts", "%", found["dense"], "target", 95, target=1),
        Row("By characters, Latin markup too", "%", found["characters"]),
        Row("Pairs at 0.85 found by datatrove, English", "%", percent(near, peer_dropped)),
        Row("Pairs at 0.5 taken for duplicates, English", "%", found["far"], limit=5),
        Row("The same, by datatrove", "%", percent(far, peer_dropped)),
        Row("Pairs at 0.5 taken, Chinese and Japanese", "%", found["eastern far"], limit=5),
        Row("Peak memory, deduplicated and shuffled", "MiB", peak, limit=384),
        Row("The same at ten times the corpus", "MiB", peak_at_ten, "once", peak, None, 384, True),
        Row("Only shuffled, at ten times", "MiB", shuffled_at_ten, limit=384),
    ]
