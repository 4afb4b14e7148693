"""What `shardmill.Run` costs a step, whether its ledger adds up, and a report on a long run."""

import json
import math
import os
import random
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import shardmill

from .harness import CACHE, SHARDMILL, TOKENIZER, Row, corpus, measure, note, scratch

STEP_SECONDS, STEPS, WARM_UP, LONG_RUN = 0.1, 220, 20, 1_000_000


def timed(data: str, run_dir: str) -> None:
    """On each rank: half-steps with a Run and without, in turns, so both meet the same noise."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    torch.manual_seed(0)

    def trainee() -> dict[str, Any]:
        model, loader = torch.nn.Linear(8, 1), shardmill.Loader(data, 2048, 32)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        return {"model": model, "optimizer": optimizer, "loader": loader}

    def awake(state: dict[str, Any], batches: Iterator[Any], record: Callable[..., None]) -> float:
        """Sleeps and meets the other ranks, as a step does, and gives the time of all the rest."""
        time.sleep(STEP_SECONDS / 2)
        dist.barrier()
        woke = time.perf_counter()
        loss = state["model"](torch.ones(8)).sum()
        loss.backward()
        state["optimizer"].step()
        record(loss, loss)
        next(batches)
        return time.perf_counter() - woke

    bare, state = trainee(), trainee()
    awake(bare, bare["loader"], lambda *_: None)
    began = time.perf_counter()
    with shardmill.Run(run_dir, state, callback=lambda _: None) as run:
        next(run)
        costs = [
            awake(state, run, run.record) - awake(bare, bare["loader"], lambda *_: None)
            for _ in range(STEPS)
        ]
        run.record()
    if dist.get_rank() == 0:
        cost = statistics.mean(costs[WARM_UP:])
        print(json.dumps({"cost": cost, "wall": time.perf_counter() - began}))
    dist.destroy_process_group()


def timed_trainer(data: str, run_dir: str) -> None:
    """On each rank: `shardmill train` with a sleep for a step, and all its time between steps."""
    import torch.distributed as dist

    from shardmill.__main__ import main
    from shardmill._train.backend import Backend

    edges: list[float] = []

    def launch(backend: Backend, _: object) -> float:
        edges.append(time.perf_counter())
        time.sleep(STEP_SECONDS)
        rows = [1.0] * len(backend._batch["targets"])
        if dist.is_initialized():
            dist.barrier()
        edges.append(time.perf_counter())
        backend._pending.steps.append([rows, 0.0, 1.0, STEP_SECONDS])
        return 0.0

    Backend.launch = launch
    flags = ["--data", data, "--model", "tiny", "--run-dir", run_dir, "--steps", STEPS]
    flags += ["--seq-len", 2048, "--global-batch-size", 32, "--save-every", STEPS]
    with suppress(SystemExit):
        main(["train", *map(str, flags)])
    if os.environ["RANK"] == "0":
        gaps = [start - end for end, start in zip(edges[1::2], edges[2::2], strict=False)]
        print(json.dumps({"cost": statistics.mean(gaps[WARM_UP:])}))


def on_ranks(ranks: int, job: Callable[[str, str], None], data: Path, run_dir: Path) -> Any:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    torchrun += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port]
    arguments = ["-m", __name__, job.__name__, data, run_dir]
    return measure(*torchrun, *arguments, env={"GLOO_SOCKET_IFNAME": "lo"}).json()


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
    data, long = CACHE / "supervision/data", CACHE / "supervision/long"
    if not (data / "log").exists():
        measure(*SHARDMILL, "ingest", corpus()[0], "--tokenizer", TOKENIZER, "--out", data)
    with scratch("supervision") as folder:
        for ranks in 1, 2:
            found = on_ranks(ranks, timed, data, folder / str(ranks))
            loop = on_ranks(ranks, timed_trainer, data, folder / f"train-{ranks}")["cost"]
            parts = measure(*SHARDMILL, "report", folder / str(ranks), "--json").json()["seconds"]
            cost, gap = found["cost"] / STEP_SECONDS, abs(sum(parts.values()) / found["wall"] - 1)
            rows += [
                Row(f"Supervision, {ranks} rank(s)", "% of 100 ms", 100 * cost, limit=0.5),
                Row("The ledger's parts against the job's own clock", "% off", 100 * gap, limit=1),
                Row(
                    "The trainer's whole loop", "% of 100 ms", 100 * loop / STEP_SECONDS, limit=0.5
                ),
            ]
        if not (long / "done").exists():
            note(f"Taking {LONG_RUN:,} steps")
            long_run(data, long)
            (long / "done").touch()
        page = folder / "page.html"
        report = measure(*SHARDMILL, "report", long, "--html", page, "--json")
        name = f"A report on {report.json()['steps']:,} steps"
        rows.append(Row(name, "s", report.seconds, limit=5))
        rows.append(Row("Its page", "MB", os.path.getsize(page) / 1e6, limit=5))
        rows.append(Row("Its peak memory", "MiB", report.peak_mib))
    return rows


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
