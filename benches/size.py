"""Our side of each benchmark at ten times its size, beside the same at its size.

Usage: python -m benches.size [--scale SHARE] [CASE...]

It needs 20 GB of memory and 40 GB of disk. Ingest and faulty storage have their own such rows.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from .checkpoint import STATE, train_state
from .harness import ROOT, SHARDMILL, Measured, Row, corpus, evict, measure, note, scratch
from .loader_data import LEAST_TOKENS, enlarge, ingest
from .size_history import write_ledger
from .supervision import LONG_RUN

SMALL_TENSORS, CHECKPOINTS = 10_000, 500
ONE_THREAD = {"OMP_NUM_THREADS": "1"}

# A name, a unit and a value.
Figures = Iterator[tuple[str, str, float]]


def timed(name: str, *words: object) -> Figures:
    """A whole `shardmill` command."""
    done = measure(*SHARDMILL, *words)
    yield from [(name, "s", done.seconds), (name, "MiB", done.peak_mib)]


def case(module: str, *words: object) -> Measured:
    return measure(sys.executable, "-m", f"benches.{module}", *words, env=ONE_THREAD)


def told(done: Measured) -> Figures:
    """What a case says of itself."""
    return ((name, unit, value) for name, unit, value in done.json())


def loader(folder: Path, times: int, scale: float) -> Figures:
    if not (folder.parent / "corpus").exists():
        ingest(corpus(), folder.parent / "corpus")
    enlarge(folder.parent / "corpus", folder / "data", LEAST_TOKENS * scale * times)
    script, settings = ROOT / "benches/loader_timed.py", json.dumps({"data": "data"})
    done = measure(sys.executable, script, "ours", folder, settings, env=ONE_THREAD)
    yield "batches", "M tokens/s", done.json()["rate"]
    yield "batches, with torch", "MiB", done.peak_mib
    yield "first batch", "ms", done.json()["first"]
    yield "resume at 90%", "ms", done.json()["resume"]


def state(folder: Path, times: int, scale: float) -> Figures:
    store, out = folder / "store", folder / "out"
    train_state()
    for name in "save", "load", "reshard":
        evict(folder)
        yield from told(case("size_tensors", name, store, STATE, times, scale))
    # No more than two copies fit the disk.
    for name, words in [("copy", ("copy",)), ("export", ("ckpt", "export"))]:
        evict(folder)
        yield from timed(name, *words, store, out)
        shutil.rmtree(out)
    for name, words in [
        ("export as bfloat16", ("export", store, out, "--dtype", "bfloat16")),
        ("import of that", ("import", out, f"{store}@2")),
        ("diff with that", ("diff", f"{store}@1", f"{store}@2")),
    ]:
        evict(folder)
        yield from timed(name, "ckpt", *words)


def dcp(folder: Path, times: int, scale: float) -> Figures:
    """At half the size, since DCP's own writer copies all of a state that is made of views."""
    store, own, scale = folder / "store", folder / "own", scale / 2
    train_state()
    for name in "dcp_save", "dcp_load":
        evict(folder)
        yield from told(case("size_tensors", name, store, STATE, times, scale))
    shutil.rmtree(store)
    case("size_tensors", "dcp_own", own, STATE, times, scale)
    evict(folder)
    yield from timed("import of DCP", "ckpt", "import", own, f"{store}@1")


def tensors(folder: Path, times: int, scale: float) -> Figures:
    store, out = folder / "store", folder / "out"
    yield from told(case("size_tensors", "small", store, round(SMALL_TENSORS * scale * times)))
    yield from timed("info", "ckpt", "info", store)
    yield from timed("verify", "ckpt", "verify", f"{store}@2")
    yield from timed("export", "ckpt", "export", store, out)
    yield from timed("import", "ckpt", "import", out, f"{store}@3")
    yield from timed("diff", "ckpt", "diff", f"{store}@1", f"{store}@2")


def checkpoints(folder: Path, times: int, scale: float) -> Figures:
    store, mirror = folder / "store", folder / "mirror"

    def saves(name: str, count: int = 40, **options: object) -> Figures:
        done = case("size_history", store, count, json.dumps(options))
        yield from [(name, "ms", done.json()["save"]), (name, "MiB", done.peak_mib)]
        if "keep_every" in options:
            yield "opening, and loading the latest", "ms", done.json()["load"]

    yield from saves("one of the last saves", round(CHECKPOINTS * scale * times))
    yield from timed("ls", "ckpt", "ls", store)
    yield from timed("log", "ckpt", "log", store)
    yield from timed("copy", "copy", store, mirror)
    yield from saves("a save and its mirror", mirrors=str(mirror))
    yield from saves("a save with keep_every=1", keep_every=1)
    yield from timed("prune to three", "ckpt", "prune", store, "--keep-last", 3)
    yield from saves("then a save with keep_last=3", keep_last=3)


def report(folder: Path, times: int, scale: float) -> Figures:
    steps, page = round(LONG_RUN * scale * times), folder / "page.html"
    write_ledger(folder, steps)
    done = measure(*SHARDMILL, "report", folder / "run", "--html", page, "--json")
    assert done.json()["steps"] == steps
    yield from [("with its page", "s", done.seconds), ("with its page", "MiB", done.peak_mib)]
    yield "the page", "MB", page.stat().st_size / 1e6


CASES = {
    "loader": ("Loader, 5.4G tokens", loader),
    "state": ("17 GB state", state),
    "dcp": ("8.7 GB state", dcp),
    "tensors": ("100,000 tensors", tensors),
    "checkpoints": ("5,000 checkpoints", checkpoints),
    "report": ("Report, 10M steps", report),
}


def run(scale: float = 1.0, cases: list[str] | None = None) -> list[Row]:
    """A row's ratio is its growth: the figure at full size over that at a tenth."""
    rows = []
    with scratch("size") as root:
        for title, figures in (CASES[name] for name in cases or CASES):
            title, both = title if scale == 1 else f"{scale:g} of {title}", []
            for times in 1, 10:
                note(f"  {title}: {'a tenth' if times == 1 else 'all'}")
                (folder := root / str(times)).mkdir()
                both.append(list(figures(folder, times, scale)))
                shutil.rmtree(folder)
            for (*_, small), (name, unit, large) in zip(*both, strict=True):
                rows.append(Row(f"{title}: {name}", unit, large, "at a tenth", small))
    return rows


if __name__ == "__main__":
    from .__main__ import table

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=float, default=1.0, help="a share of both sizes, to try it")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    arguments = parser.parse_args()
    if not 0.01 <= arguments.scale <= 1 or set(arguments.cases) - set(CASES):
        parser.error(f"the scale is from 0.01 to 1, and the cases are {', '.join(CASES)}")
    print(table(run(arguments.scale, arguments.cases)))
