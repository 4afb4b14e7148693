"""Print each figure beside its peer's, from one run on this machine."""

import argparse
import importlib
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from .harness import CACHE, CORES, Row, note

PARTS = (
    "wide",
    "ingest",
    "ingest_cores",
    "ingest_dedup",
    "ingest_datasets",
    "curate",
    "loader",
    "checkpoint",
    "frameworks",
    "bucket",
    "replicas",
    "convert",
    "supervision",
    "size",
    "scaling",
    "storage",
    "failures",
)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    CACHE.mkdir(exist_ok=True)
    filesystem = subprocess.check_output(["df", "--output=fstype", CACHE], text=True).split()[-1]
    return (
        f"{CORES} cores of {next(models, platform.machine())}, {memory:.0f} GiB, {filesystem}, "
        f"Linux {platform.release()}, Python {platform.python_version()}, "
        f"torch {metadata.version('torch')}"
    )


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cells(row: Row) -> list[str]:
    target = ""
    if row.limit is not None:
        target = f"under {row.limit:g}"
    elif row.target is not None:
        target = f"{row.target:g}x"
    return [
        row.name,
        row.unit,
        number(row.ours),
        "" if row.peer is None else f"{number(row.peer)} ({row.peer_name})",
        "" if row.ratio is None else f"{number(row.ratio)}x",
        target,
        {True: "met", False: "MISSED", None: ""}[row.met],
    ]


def table(rows: list[Row]) -> str:
    """In Markdown, for pasting into the docs."""
    lines = [["", "Unit", "Shardmill", "Peer", "Ratio", "Target", ""], *map(cells, rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(PARTS)}")
    print(machine(), flush=True)
    for part in parts:
        note(f"Measuring {part}")
        rows = importlib.import_module(f".{part}", __package__).run()
        print(f"\n{table(rows)}", flush=True)


if __name__ == "__main__":
    main()
