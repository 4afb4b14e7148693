"""The Slurm guide, under a real Slurm."""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from shardmill import Dataset
from support.commands import shardmill_json
from support.paths import JOBS, ROOT
from support.slurm import Slurm, until
from support.train_jobs import train
from support.training import ENDLESS, saved_steps, status

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.timeout(1800)]

SBATCH = ["sbatch", "--parsable", "--output=job.log"]
TRAIN = [*SBATCH, "--ntasks-per-node=1", "--gpus-per-node=0", ROOT / "examples/train.sbatch"]
# With no decay, no step depends on the number of steps.
CONFIG = """
model = "tiny"
data = ["web"]
seq_len = 32
global_batch_size = 4
warmup_steps = 3
decay = "none"
save_every = 50
keep_last = 2
"""
STEP = re.compile(r"^step +(\d+)/\d+ +loss +(\S+)", re.MULTILINE)


@pytest.fixture
def slurm(tmp_path, monkeypatch, request):
    """Two nodes and a spare."""
    monkeypatch.chdir(tmp_path)
    Path("job.log").touch()
    with Slurm(tmp_path, 3, node_timeout=getattr(request, "param", 300)) as slurm:
        yield slurm
        print(*[line for line in log().splitlines() if not STEP.match(line)], sep="\n")


def log():
    return Path("job.log").read_text()


def starts():
    return len(list(Path("run/ledger").glob("*/job.json")))


def until_it_trains(earlier_starts):
    until(lambda: starts() > earlier_starts)
    printed = len(log())
    until(lambda: STEP.search(log(), printed))


def rank_on(node):
    for pid in node.processes():
        with suppress(OSError):
            if b"\0LOCAL_RANK=" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                return pid


@pytest.mark.parametrize("slurm", [10], indirect=True)
def test_a_run_goes_on_by_itself_after_each_fault(slurm, words):
    texts = [words / "first.jsonl", words / "second.jsonl"]
    ingest = ["shardmill", "ingest", *texts, "--tokenizer", words / "tokenizer.json", "--out"]
    line = " ".join(map(str, [*ingest, "web", "--task-bytes", "40kB"]))
    task = f"{line} --task $SLURM_ARRAY_TASK_ID/2"
    array = slurm.run("sbatch", "--parsable", "--array=0-1", "-c16", "--wrap", task)
    finish = slurm.run(*SBATCH, f"--dependency=afterany:{array}", "--wrap", f"{line} --finish")
    Path("run.toml").write_text(f"{CONFIG}steps = {ENDLESS}")
    job = slurm.run(*TRAIN[:-1], f"--dependency=afterok:{finish}", TRAIN[-1], "run.toml", "run")
    until_it_trains(0)
    assert len(Dataset("web")) == 800
    done = re.search(r"with (\d+) of \1 tasks done before", log())
    assert done and int(done[1]) > 1

    def stopped_and_saved(reason):
        found = until(lambda: (it := status("run"))["state"] != "running" and it)
        assert (found["state"], found["reason"]) == ("stopped", reason)
        assert saved_steps("run")[-1] == found["step"] == int(STEP.findall(log())[-1][0])

    def time_limit():
        # The signal is then due, and comes at Slurm's next look, within 30 s.
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")
        until(lambda: "requeueing" in log())
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=240")
        stopped_and_saved("SIGUSR1")

    def requeue():
        slurm.run("scontrol", "requeue", job)
        stopped_and_saved("SIGTERM")

    def killed_rank():
        os.kill(rank_on(slurm.nodes_of(job)[0]), signal.SIGKILL)

    def killed_node():
        slurm.nodes_of(job)[1].kill()
        steps = int(STEP.findall(log())[-1][0]) + 20
        Path("run.toml").write_text(f"{CONFIG}steps = {steps}")

    seconds = {}
    for fault, requeues in (time_limit, 1), (requeue, 2), (killed_rank, 2), (killed_node, 3):
        earlier, start = starts(), time.time()
        fault()
        # A stop begins at its last step.
        if fault is time_limit:
            start = time.time() - status("run")["silent_seconds"]
        until(lambda earlier=earlier: starts() > earlier)
        if fault is not killed_node:
            until_it_trains(earlier)
        seconds[fault.__name__] = round(time.time() - start, 1)
        print(f"seconds until it trains again: {seconds}")
        assert int(slurm.show(job)["Restarts"]) == requeues
    assert slurm.wait(job) == "COMPLETED"
    assert status("run")["state"] == "finished"

    whole = train(["--config", Path("run.toml").absolute(), "--run-dir", "whole"], 2)
    printed = {(int(step), loss) for step, loss in STEP.findall(log())}
    assert printed == {(step, f"{line['loss']:.4f}") for step, line in whole.items()}
    assert (
        shardmill_json("ckpt", "diff", "run/checkpoints", "whole/checkpoints")[0]["tensors"] == []
    )
    assert max(seconds.values()) < 60, seconds


@pytest.mark.parametrize("node", [0, 1], ids=["the script's", "another"])
def test_a_job_requeues_itself_long_before_slurm_gives_a_silent_node_up(slurm, node):
    # Its ranks stand still, as they do in a collective with that node.
    Path("bin/shardmill").write_text('#!/bin/sh\n[ "$1" = train ] && echo began && exec sleep 600')
    job = slurm.run(*TRAIN, "run.toml", "run")
    until(lambda: log().count("began") == 2)
    slurm.nodes_of(job)[node].unplug()
    until(lambda: slurm.show(job)["Restarts"] == "1", 60)
    # The log is written by the script's node.
    assert node == 0 or "requeueing: a node does not answer" in log()


def test_a_preempted_job_saves_and_comes_back(slurm, words):
    Path("run.toml").write_text(CONFIG.replace("web", str(words / "data")) + f"steps = {ENDLESS}")
    job = slurm.run(*TRAIN, "run.toml", "run")
    until_it_trains(0)
    slurm.run("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--wrap", "true")
    found = until(lambda: (it := status("run"))["state"] != "running" and it)
    assert (found["reason"], found["durable_step"]) == ("SIGTERM", found["step"])
    until(lambda: starts() == 2, 90)
    assert slurm.show(job)["Restarts"] == "1"


def test_a_job_that_only_fails_ends(slurm):
    Path("run.toml").write_text("no_such_key = 1")
    job = slurm.run(*TRAIN, "run.toml", "run")
    assert slurm.wait(job) == "FAILED"
    assert (log().count("restarting"), slurm.show(job)["Restarts"]) == (3, "0")


def test_lightning_requeues_its_job_once_it_is_saved(slurm, words):
    loop = f"srun python {JOBS}/lightning_requeue.py {words}/data run"
    job = slurm.run(
        *SBATCH, "--nodes=2", "--ntasks-per-node=1", "--open-mode=append", "--wrap", loop
    )
    assert slurm.wait(job) == "COMPLETED"
    assert slurm.show(job)["Restarts"] == "1"
    steps = [int(step) for step in re.findall(r"^trained (\d+)", log(), re.MULTILINE)]
    assert steps == list(range(1, status("run")["step"] + 1))
    assert starts() == 2
