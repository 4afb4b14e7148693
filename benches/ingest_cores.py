"""How much of an ingest could not be spread over more cores than this machine has.

The command runs with 128 threads. No number of cores could end it sooner than its busiest reader or
writer and its main thread take together, so that time is given as a share of all threads' time.
"""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from . import inputs
from .harness import SHARDMILL, Row, copies, corpus, scratch

THREADS = 128
FILES, COPIES = 32, 8
# These take the next job from a common queue, so a larger machine has more of them.
POOLS = ("shardmill-token", "shardmill-cpu", "shardmill-io", "shardmill-fs")


def serial_share(files: list[Path], out: Path) -> float:
    flags = ["--tokenizer", inputs.tokenizer("GPT-2"), "--out", out, "--threads", str(THREADS)]
    process = subprocess.Popen([*SHARDMILL, "ingest", *files, *flags], stdout=subprocess.DEVNULL)
    seconds: dict[int, float] = {}
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with suppress(OSError):
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                with suppress(OSError):
                    if not (thread / "comm").read_text().startswith(POOLS):
                        nanoseconds = (thread / "schedstat").read_text().split()[0]
                        seconds[int(thread.name)] = int(nanoseconds) / 1e9
        time.sleep(0.05)
    _, status, usage = ended
    if status:
        raise RuntimeError(f"the ingest of {files[0].parent} failed")
    shutil.rmtree(out)
    return (seconds.pop(process.pid) + max(seconds.values())) / (usage.ru_utime + usage.ru_stime)


def run() -> list[Row]:
    rows = []
    with scratch("cores") as folder:
        plain = inputs.deal(inputs.lines_of(corpus(large=True)), folder / "text", FILES)
        for suffix in "jsonl.gz", "parquet":
            with copies(sorted(inputs.convert(plain, suffix).iterdir()) * COPIES) as files:
                share = 100 * serial_share(files, folder / "out")
            rows.append(Row(f"Not spread over cores, {suffix}", "% of CPU time", share, limit=0.7))
    return rows
