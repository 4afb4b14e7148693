"""What `shardmill.Run` costs a step, whether its ledger adds up, and a report on a long run."""

import json
import math
import os
import random
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import shardmill

from .harness import SHARDMILL, TOKENIZER, Row, corpus, measure, note, scratch

STEP_SECONDS, STEPS, LONG_RUN = 0.1, 120, 1_000_000


def timed(data: str, run_dir: str) -> None:
    """On each rank: a tiny model's step and a sleep, without a Run and with one."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def awake(batches: Iterable[Any], record: Callable[..., None]) -> float:
        """The mean seconds a step outside the sleep, once the first steps are over."""
        times, woke = [], time.perf_counter()
        for _ in zip(range(STEPS), batches, strict=False):
            dozed = time.perf_counter()
            time.sleep(STEP_SECONDS)
            times.append(dozed - woke)
            woke = time.perf_counter()
            loss = model(torch.ones(8)).sum()
            loss.backward()
            optimizer.step()
            record(loss, loss)
        return statistics.mean(times[10:])

    bare = awake(shardmill.Loader(data, 2048, 32), lambda *_: None)
    state = {"model": model, "optimizer": optimizer, "loader": shardmill.Loader(data, 2048, 32)}
    dist.barrier()
    began = time.perf_counter()
    with shardmill.Run(run_dir, state, callback=lambda _: None) as run:
        supervised = awake(run, run.record)
    if dist.get_rank() == 0:
        print(json.dumps({"cost": supervised - bare, "wall": time.perf_counter() - began}))
    dist.destroy_process_group()


def long_run(data: Path, run_dir: Path) -> None:
    """A real ledger of empty steps, with made-up losses, in ten jobs."""
    draw = random.Random(0)
    for job in range(1, 11):
        state = {"loader": shardmill.Loader(data, 8, 1, framework="numpy")}
        steps = LONG_RUN * job // 10
        with shardmill.Run(run_dir, state, steps=steps, save_every=1000, keep_last=2) as run:
            for _ in run:
                spike = 3 * (run.step % 49_999 == 0)
                run.record(
                    2 + 9 / math.log(run.step + 2) + draw.gauss(0, 0.03) + spike, 1.0, lr=3e-4
                )


def run() -> list[Row]:
    rows = []
    with scratch("supervision") as folder:
        data = folder / "data"
        measure(*SHARDMILL, "ingest", corpus()[0], "--tokenizer", TOKENIZER, "--out", data)
        for ranks in 1, 2:
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
            torchrun += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
            job = ["--master-port", port, "-m", __name__, data, folder / str(ranks)]
            found = measure(*torchrun, *job, env={"GLOO_SOCKET_IFNAME": "lo"}).json()
            parts = measure(*SHARDMILL, "report", folder / str(ranks), "--json").json()["seconds"]
            cost, gap = found["cost"] / STEP_SECONDS, abs(sum(parts.values()) / found["wall"] - 1)
            rows += [
                Row(f"Supervision, {ranks} rank(s)", "% of 100 ms", 100 * cost, limit=0.5),
                Row("The ledger's parts against the job's own clock", "% off", 100 * gap, limit=1),
            ]
        note(f"Taking {LONG_RUN:,} steps")
        long_run(data, folder / "long")
        page = folder / "page.html"
        report = measure(*SHARDMILL, "report", folder / "long", "--html", page, "--json")
        name = f"A report on {report.json()['steps']:,} steps"
        rows.append(Row(name, "s", report.seconds, limit=5))
        rows.append(Row("Its page", "MB", os.path.getsize(page) / 1e6, limit=5))
        rows.append(Row("Its peak memory", "MiB", report.peak_mib))
    return rows


if __name__ == "__main__":
    timed(*sys.argv[1:])
