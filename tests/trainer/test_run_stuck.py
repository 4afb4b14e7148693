"""A job whose ranks wait for one another in vain ends soon, and loses no save that could be had."""

import shutil
import signal

import pytest

from support.paths import JOBS
from support.train_jobs import Job
from support.training import saved_steps, status

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


def start(words, folder, fault, timeout=1800):
    return Job([words / "data", folder, fault, timeout], 2, JOBS / "stuck.py")


def failure_of_rank_1(job):
    job.ranks[1].join()
    assert job.ranks[1].exitcode == 1
    return job.stderr.read()


@pytest.mark.parametrize(
    ("fault", "phase"),
    [
        ("hang", "compute"),
        ("hang while saving", "compute"),
        ("deadlock", "compute"),
        ("hang in a validation", "validation"),
        pytest.param("freeze in a validation", "validation", marks=pytest.mark.full),
    ],
)
def test_a_rank_that_is_told_to_stop_in_a_collective_exits(words, tmp_path, fault, phase):
    with start(words, tmp_path, fault) as job:
        assert next(iter(job)) == 3
        # Rank 1 is then in its collective, where Python's own handler does not run.
        job.ranks[1].join(1)
        job.signal(1, signal.SIGTERM)
        assert f"is stuck in the {phase} phase of step 3" in failure_of_rank_1(job)
        assert saved_steps(tmp_path) == [2]
    assert status(tmp_path)["reason"].startswith("rank 1 on ")


@pytest.mark.parametrize(
    "work",
    [
        "work",
        "long call on rank 0",
        "long call on all",
        pytest.param("short validations", marks=pytest.mark.full),
    ],
)
def test_it_waits_for_a_rank_that_is_still_working(words, tmp_path, work):
    with start(words, tmp_path, work) as job:
        assert next(iter(job)) == 3
        job.signal(1, signal.SIGTERM)
        job.wait(0)
    assert status(tmp_path)["durable_step"] in (3, 4)


def test_it_waits_for_a_rank_whose_validation_data_is_slow(words, tmp_path, mount):
    shutil.copytree(words / "data", mount.path / "data")
    with Job(
        [mount.path / "data", tmp_path / "run", "slow data", 1800], 2, JOBS / "stuck.py"
    ) as job:
        assert next(iter(job)) == 3
        mount.set(rules=[{"effect": {"delay": 25}, "calls": ["read"]}])
        job.signal(1, signal.SIGTERM)
        job.wait(0)
    assert status(tmp_path / "run")["durable_step"] in (3, 4)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("hang between steps", "the timeout of their process group"),
        ("never connect", "rank 0 has not joined within 5 s"),
        ("never save", "Timed out"),
        ("never load", "Timed out"),
        pytest.param("never snapshot", "Timed out", marks=pytest.mark.full),
        pytest.param("never start", "Timed out", marks=pytest.mark.full),
    ],
)
def test_a_rank_is_waited_for_as_long_as_in_the_jobs_own_collectives(words, tmp_path, fault, error):
    with start(words, tmp_path, fault, timeout=5) as job:
        assert error in failure_of_rank_1(job)


def test_ranks_that_share_a_core_are_warned(words, tmp_path):
    with start(words, tmp_path, "share a core") as job:
        assert job.wait(0).count("rank 0 is one of 2 that share 1") == 1
