"""`shardmill.Run` on several ranks: planted faults are named, and torchrun's signals obeyed."""

import json
import signal
import subprocess
import time

import pytest

from support.commands import run, shardmill, shardmill_json, torchrun
from support.paths import JOBS, ROOT
from support.train_jobs import Job, train, train_until_killed
from support.training import ENDLESS, figures, incidents, report, saved_steps, status

pytestmark = pytest.mark.slow

LOOP = JOBS / "supervised.py"
EXAMPLES = ROOT / "examples"


def loop(words, run_dir, **keywords):
    return [words / "data", run_dir, json.dumps(keywords)]


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_slow_rank_is_named(words, tmp_path, fsdp):
    with Job(
        loop(words, tmp_path, steps=22, fault="slow", rank=1, at=1, fsdp=fsdp), 3, LOOP
    ) as job:
        assert len(list(job)) == 22
        assert "rank 1 on " in next(
            line for line in job.wait(0).splitlines() if "straggler" in line
        )
    assert [straggler["rank"] for straggler in incidents(tmp_path, "straggler")] == [1]
    assert max(report(tmp_path)["ranks"], key=lambda rank: rank["own_seconds"])["rank"] == 1


@pytest.mark.parametrize(("phase", "rank"), [("compute", 1), ("save", 0)])
def test_a_hung_rank_is_named_with_its_phase_and_its_stack(words, tmp_path, phase, rank):
    fault = {"fault": f"hang in {phase}", "rank": rank, "at": 4}
    with Job(loop(words, tmp_path, save_every=2, hang_timeout=4, **fault), 3, LOOP) as job:
        said = job.wait(1)
    [error] = [line for line in said.splitlines() if line.startswith("error: rank")]
    assert error.startswith(f"error: rank {rank} on ") and f"{phase} phase of step 4" in error
    assert "in hang_here" in said
    found = status(tmp_path)
    assert (found["state"], f"error: {found['reason']}") == ("failed", error)


def test_a_rank_whose_data_hangs_is_named(words, mount, tmp_path):
    shardmill("copy", words / "data", mount.backing / "data")
    mount.set(rules=[{"effect": "hang", "calls": ["read"], "path": ".shard"}])
    given = [mount.path / "data", tmp_path / "run", json.dumps({"hang_timeout": 2})]
    with Job(given, 1, LOOP):
        while not list(tmp_path.glob("run/ledger/*/hang-*/finding.json")):
            time.sleep(0.1)
        mount.set(rules=[])
    assert "in the data phase of step 1" in status(tmp_path / "run")["reason"]


def test_a_frozen_rank_is_named_by_the_others(words, tmp_path):
    with Job(loop(words, tmp_path, hang_timeout=3), 2, LOOP) as job:
        next(iter(job))
        job.signal(0, signal.SIGSTOP)
        while (found := status(tmp_path))["state"] == "running":
            time.sleep(0.5)
    assert found["reason"].startswith("rank 0 on ") and "does not answer" in found["reason"]


def test_a_rank_that_raises_is_on_record(words, tmp_path):
    with Job(loop(words, tmp_path, fault="raise", rank=1, at=3), 2, LOOP) as job:
        job.wait(1)
    assert status(tmp_path)["reason"] == "rank 1: RuntimeError: the device is on fire"


def test_a_replay_names_a_rank_that_miscomputed_and_changes_nothing(words, tmp_path):
    def replay(step, ranks):
        with Job(loop(words, tmp_path, replay=step), ranks, LOOP) as job:
            *_, verdict = job
            job.wait(0)
        return verdict

    train(loop(words, tmp_path, steps=9, save_every=4, fault="miscompute", rank=2, at=7), 3, LOOP)
    before = sorted(tmp_path.rglob("*"))
    assert replay(6, 3)["repeats"] and replay(3, 1)["repeats"]
    for ranks in 3, 1:
        verdict = replay(8, ranks)
        assert (verdict["from_step"], verdict["compared_step"]) == (4, 7)
        assert (verdict["repeats"], verdict["suspects"]) == (False, [2])
    assert sorted(tmp_path.rglob("*")) == before
    refusal = shardmill("replay", tmp_path, "--step", 3, status=1).stderr
    assert "shardmill.Run(..., replay=3)" in refusal


def test_under_torchrun_a_killed_rank_costs_the_steps_since_the_last_save(words, tmp_path):
    given = loop(words, tmp_path / "run", steps=30, save_every=5, fault="die once", rank=1, at=23)
    lines = run(torchrun(2, "--max-restarts", 1, LOOP, *given)).stdout.splitlines()
    lines = list(map(json.loads, lines))
    [restart] = incidents(tmp_path / "run", "restart")
    steps = [line["step"] for line in lines]
    again = steps.index(30) - (30 - restart["step"]) + 1
    assert restart["step"] >= max(line.get("saved_step", 0) for line in lines[:again]) > 0
    assert steps[again:] == list(range(restart["step"] + 1, 31))
    whole = train(loop(words, tmp_path / "whole", steps=30), 2, LOOP)
    assert [line["loss"] for line in lines] == [whole[step]["loss"] for step in steps]


def test_torchrun_lets_a_save_outlast_its_usual_grace(words, mount):
    flags = ["--signals-to-handle", "SIGTERM,SIGUSR1", "--shutdown-timeout", 300]
    command = torchrun(2, *flags, LOOP, *loop(words, mount.path, save_every=ENDLESS))
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as launcher:
        launcher.stdout.readline()
        mount.set(rules=[{"effect": "hang", "calls": ["write"], "path": "checkpoints"}])
        launcher.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.communicate(timeout=34)
        assert status(mount.backing)["state"] == "running"
        mount.set(rules=[])
        last = json.loads(launcher.communicate()[0].splitlines()[-1])["step"]
    found = status(mount.path)
    assert (found["state"], found["reason"], found["step"]) == ("stopped", "SIGTERM", last)
    assert saved_steps(mount.path) == [last]
    shardmill_json("ckpt", "verify", mount.path / "checkpoints")


@pytest.mark.parametrize(
    ("example", "ranks"), [("plain_loop", 2), ("titan_loop", 4), ("hf_trainer", 2)]
)
def test_an_example_resumes_exactly(words, tmp_path, example, ranks):
    program, data = EXAMPLES / f"{example}.py", words / "data"
    train_until_killed([data, tmp_path / "killed", ENDLESS], ranks, program)
    saved = saved_steps(tmp_path / "killed")[-1]
    assert status(tmp_path / "killed")["state"] == "failed"
    rest, whole = (
        train([data, tmp_path / name, saved + 5], ranks, program) for name in ("killed", "whole")
    )
    assert list(rest) == list(range(saved + 1, saved + 6))
    assert figures(rest) == figures(whole, rest)
    assert whole[saved + 5]["loss"] < whole[1]["loss"]
    assert status(tmp_path / "killed")["state"] == "finished"
