"""Quality rules beside datatrove's, and decontamination and all stages against the plain rate.

`python -m benches.curate STEP` takes only every STEP-th document of the corpus, for a quick look.

Most of the corpus fails every set of rules, so verdicts are also compared on web-like prose: the
manuals' running text, with one paragraph a line. An evaluation passage joins runs of real words
from different places, so that many documents share a part of it and none has it by chance.
"""

import json
import random
import re
import resource
import shutil
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import inputs
from .harness import CORES, ROOT, SHARDMILL, Row, copies, corpus, measure, peer_python, scratch
from .ingest import DATATROVE

REPEATS = 5
RECIPES = ("gopher", "c4", "fineweb")
PASSAGES = 100_000
PLANTED = 1000
# datatrove gets every sixteenth English document and every fifth of the prose: 6 and 4 MB.
SLICE, PROSE_SLICE = 16, 5
PROSE_CHARACTERS = 2500

FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
# Each respells a passage, given as its words or characters.
RESPELLINGS = [
    " ".join,
    "".join,
    lambda units: " \n ".join(units).upper(),
    lambda units: "“" + ", ".join(units).title() + "”",
    lambda units: "\u3000".join(units).translate(FULL_WIDTH),
    "、".join,
]

Document = dict[str, str]


def save(path: Path, records: list[dict[str, str]]) -> Path:
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def megabytes(documents: list[Document]) -> float:
    return sum(len(document["text"].encode()) for document in documents) / 1e6


def prose(manuals: list[Document]) -> list[Document]:
    texts = [""]
    for manual in manuals:
        for paragraph in manual["text"].split("\n\n"):
            if paragraph[:1].isalpha():
                texts[-1] += " ".join(paragraph.split()) + "\n"
            if len(texts[-1]) > PROSE_CHARACTERS:
                texts.append("")
        texts.append("")
    return [{"id": f"prose/{n}", "text": text} for n, text in enumerate(filter(None, texts))]


def passages(documents: list[Document], unit: str, count: int) -> list[list[str]]:
    rng, units = random.Random(0), re.findall(unit, " ".join(it["text"] for it in documents))
    starts = (rng.sample(range(len(units) - 6), rng.randint(3, 7)) for _ in range(count))
    return [[unit for at in runs for unit in units[at : at + 6]] for runs in starts]


def plant(documents: list[Document], hidden: list[list[str]]) -> set[str]:
    """Puts each passage somewhere into a document of its own, and gives the ids of those."""
    rng = random.Random(0)
    hosts = rng.sample(documents, len(hidden))
    for number, (host, units) in enumerate(zip(hosts, hidden, strict=True)):
        at, respell = rng.randrange(len(host["text"])), RESPELLINGS[number % len(RESPELLINGS)]
        host["text"] = host["text"][:at] + respell(units) + host["text"][at:]
    return {host["id"] for host in hosts}


class Ingest:
    """One whole command, and what it has dropped."""

    def __init__(self, sources: list[Path], *flags: object) -> None:
        out, tokenizer = sources[0].parent / "out", inputs.tokenizer("GPT-2")
        command = ["ingest", *sources, "--tokenizer", tokenizer, "--out", out, "--json", *flags]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = measure(*SHARDMILL, *command)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        self.seconds, self.peak_mib = done.seconds, done.peak_mib
        listed = done.json()["dropped_file"]
        lines = Path(listed).read_bytes().splitlines() if listed else []
        self.dropped = {json.loads(line)["id"] for line in lines}
        shutil.rmtree(out)


def quality(folder: Path, name: str, documents: list[Document], step: int) -> list[Row]:
    whole, part = save(folder / "all.jsonl", documents), documents[::step]
    datatrove = [peer_python(*DATATROVE), ROOT / "benches/curate_datatrove.py"]
    datatrove.append(save(folder / "part.jsonl", part))
    with ThreadPoolExecutor(CORES) as pool:
        peers = list(pool.map(lambda recipe: measure(*datatrove, recipe).json(), RECIPES))
    rows = []
    for recipe, peer in zip(RECIPES, peers, strict=True):
        runs = [Ingest([whole], "--quality", recipe) for _ in range(3)]
        ours = megabytes(documents) / statistics.median(run.cpu_seconds for run in runs)
        theirs, reasons = megabytes(part) / peer["seconds"], peer["reasons"]
        same = sum((it in runs[0].dropped) == bool(reason) for it, reason in reasons.items())
        kept = f"{sum(not reason for reason in reasons.values()) / len(part):.0%} kept"
        verdicts = f"{recipe}, {name} ({kept}): datatrove's verdict"
        rows += [
            Row(verdicts, "%", 100 * same / len(part), "target", 98, target=1),
            Row(f"{recipe}, {name}", "MB of text/CPU s", ours, "datatrove", theirs, target=30),
        ]
    return rows


def stages(folder: Path, files: dict[str, list[Document]], step: int) -> list[Row]:
    count = PASSAGES // step
    western = passages(files["en-docs"][::4] + files["en-prose"][::4], "[A-Za-z]+", count * 4 // 5)
    eastern = passages(files["zh"] + files["ja"], "[\u3041-\u3096\u4e00-\u9fff]", count // 5)
    questions = [*map(" ".join, western), *map("".join, eastern)]
    evaluation = save(folder / "eval.jsonl", [{"question": text} for text in questions])
    documents = [dict(document) for group in files.values() for document in group]
    half = PLANTED // step // 2
    planted = plant(documents, western[:half] + eastern[:half])
    source, size = save(folder / "corpus.jsonl", documents), megabytes(documents)

    clean = ("--decontaminate", evaluation)
    every = ("--language", "en,zh", "--quality", "fineweb", "--dedup", "near", *clean)
    # They take turns, so that a busy moment of the machine costs each the same.
    rounds = [[Ingest([source], *flags) for flags in [(), clean, every]] for _ in range(REPEATS)]
    plain, cleaned, curated = (
        size / statistics.median(run.seconds for run in way) for way in zip(*rounds, strict=True)
    )
    with copies([source] * 10) as ten:
        peak = Ingest(ten, *every).peak_mib
    dropped, unit = rounds[0][1].dropped, "MB of text/s"
    found = 100 * len(dropped & planted) / len(planted)
    others = 100 * len(dropped - planted) / (len(documents) - len(planted))
    kept = 1 - len(rounds[0][2].dropped) / len(documents)
    together = f"Language, quality, decontamination, near duplicates ({kept:.0%} kept)"
    return [
        Row(f"Decontamination, {count:,} passages", unit, cleaned, "plain", plain, target=0.8),
        Row("Planted passages found", "%", found, "target", 100, target=1),
        Row("Other documents dropped", "%", others, limit=0.01),
        Row(together, unit, curated, "plain", plain, target=1 / 3),
        Row("Their peak memory at ten times the corpus", "MiB", peak, limit=1024),
    ]


def run(step: int = 1) -> list[Row]:
    files = {}
    for path in corpus():
        records = map(json.loads, path.read_bytes().splitlines()[::step])
        files[path.stem] = [
            {**it, "id": f"{path.stem}/{n}/{it['id']}"} for n, it in enumerate(records)
        ]
    # The kernel's manual comes with translations into Chinese, Italian and others.
    manuals = [it for it in files["en-docs"] if "/translations/" not in it["id"]]
    with scratch("curate") as folder:
        return [
            *quality(folder, "English documents", manuals + files["en-prose"], SLICE),
            *quality(folder, "prose", prose(manuals), PROSE_SLICE),
            *stages(folder, files, step),
        ]


if __name__ == "__main__":
    from .__main__ import table

    print(table(run(*map(int, sys.argv[1:]))))
