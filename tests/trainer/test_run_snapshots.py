"""Snapshots of a `Run` in one process: which of them a restart or a rewind may go on from."""

import tempfile
import time
from pathlib import Path

import pytest
import torch

import shardmill
from support.training import incidents, report, saved_steps, status

pytestmark = pytest.mark.slow


class CrashError(Exception):
    pass


def train(words, location, disk, during=lambda run, model: None, masked=False, **keywords):
    """Gives the steps that a job takes, and those in its state. `during` may give a loss."""
    model, taken = torch.nn.Linear(100, 1), []
    model.weight.data.zero_()
    if masked:
        model.register_buffer("mask", torch.tensor(-torch.inf))
    state = {"model": model, "loader": shardmill.Loader(words / "data", 8, 2)}
    keywords = {"snapshot_every": 1, "save_minutes": "never", "local_dir": disk} | keywords
    try:
        with shardmill.Run(location, state, **keywords) as run:
            for _ in run:
                run.wait_replicated()
                taken.append(run.step)
                model.weight.data[0, run.step] += 1
                run.record(during(run, model) or 1.0)
    except CrashError:
        assert run.state == "failed"
    return taken, model.weight[0].nonzero().flatten().tolist()


def crash_at(step, otherwise=lambda run, model: None):
    def during(run, model):
        if run.step == step:
            raise CrashError
        return otherwise(run, model)

    return during


def test_a_restart_goes_on_from_a_snapshot_and_a_stop_makes_it_durable(words, tmp_path):
    run_dir, disk = tmp_path / "run", tmp_path / "disk"
    train(words, run_dir, disk, crash_at(8), snapshot_every=3)
    assert status(run_dir)["durable_step"] is None
    (run_dir / "STOP").touch()
    assert train(words, run_dir, disk) == ([], list(range(1, 7)))
    assert (saved_steps(run_dir), status(run_dir)["durable_step"]) == ([6], 6)
    [failure] = report(run_dir)["failures"]
    assert failure["from_snapshot"] and failure["store_bytes"] == 0 < failure["local_bytes"]
    assert failure["resumed_step"] == 6


@pytest.mark.parametrize("masked", [False, True])
def test_a_snapshot_of_weights_that_are_not_finite_is_never_used(words, tmp_path, masked):
    def spoil(run, model):
        if run.step == 4:
            model.bias.data[0] = torch.nan

    run_dir, disk = tmp_path / "run", tmp_path / "disk"
    if masked:
        # A state with a harmless infinity is checked before its snapshot, as before a save.
        with pytest.raises(shardmill.Error, match="step 4 has diverged"):
            train(words, run_dir, disk, spoil, masked)
    else:
        train(words, run_dir, disk, crash_at(7, spoil))
    assert train(words, run_dir, disk, masked=masked, steps=5)[0] == [4, 5]


def test_a_run_rewinds_to_a_snapshot_and_no_restart_undoes_that(words, tmp_path):
    def spike(run, model):
        return 9.0 if run.step == 20 else None

    run_dir, disk = tmp_path / "run", tmp_path / "disk"
    care = {"max_rewinds": 1, "skip_around": 0, "steps": 23}
    taken, _ = train(words, run_dir, disk, crash_at(21, spike), **care)
    assert taken == list(range(1, 22))
    assert [rewind["step"] for rewind in incidents(run_dir, "rewind")] == [19]
    assert train(words, run_dir, disk, spike, **care) == ([21, 22, 23], [*range(1, 20), 21, 22, 23])


def test_snapshots_from_before_a_rewind_to_a_checkpoint_are_never_used(words, tmp_path):
    def during(run, model):
        if spiked and run.step == 2:
            raise CrashError
        spiked.extend([True] * (run.step == 20))
        return 9.0 if run.step == 20 else None

    run_dir, disk, spiked = tmp_path / "run", tmp_path / "disk", []
    care = {"max_rewinds": 1, "skip_around": 5, "steps": 27}
    train(words, run_dir, disk, during, **care)
    assert train(words, run_dir, disk, **care)[1] == [*range(1, 15), 26, 27]


def test_a_stop_after_a_rewind_to_a_snapshot_makes_that_durable(words, tmp_path):
    def spike(run, model):
        return 9.0 if run.step == 20 else None

    train(words, tmp_path / "run", tmp_path / "disk", spike, max_rewinds=1, skip_around=0, steps=20)
    assert saved_steps(tmp_path / "run") == [1, 19]


def test_auto_takes_costly_snapshots_rarely_once_it_has_measured_them(words, tmp_path):
    def during(run, model):
        run.files["slow"] = lambda: time.sleep(0.1) or b""
        counts.append(run.stats()["snapshots"])

    counts = []
    train(words, tmp_path / "run", tmp_path / "disk", during, steps=30, snapshot_every="auto")
    assert counts == [0, 1, 2] + [3] * 27


def test_a_recovery_waits_for_no_write_to_the_store(words, mount, tmp_path):
    def heal(run, model):
        if run.step == 9:
            mount.set(rules=[])

    train(words, mount.path, tmp_path / "disk", crash_at(6))
    mount.set(rules=[{"effect": "hang", "calls": ["create", "write", "link", "rename", "delete"]}])
    began = time.monotonic()
    taken, _ = train(words, mount.path, tmp_path / "disk", heal, steps=10, storage_timeout=60)
    assert taken == [6, 7, 8, 9, 10] and time.monotonic() - began < 60
    assert (report(mount.path)["steps"], saved_steps(mount.path)[-1]) == (10, 10)


def test_a_run_does_not_finish_on_a_snapshot_whose_upload_has_failed(words, mount, tmp_path):
    train(words, mount.path, tmp_path / "disk", crash_at(6))
    mount.set(rules=[{"effect": "enospc", "calls": ["write"], "path": "step-"}])
    with pytest.raises(shardmill.StorageError, match="No space"):
        train(words, mount.path, tmp_path / "disk", steps=5)
    assert status(mount.path)["state"] == "failed"
    mount.set(rules=[])
    assert train(words, mount.path, tmp_path / "disk", steps=5) == ([], [1, 2, 3, 4, 5])
    assert (status(mount.path)["state"], saved_steps(mount.path)) == ("finished", [5])


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"snapshot_every": 0}, "not a number of steps from 1"),
        ({"snapshot_every": "often"}, "not a number of steps from 1"),
        ({"local_dir": None}, "snapshots need a folder on each node.*local_dir"),
    ],
)
def test_wrong_arguments_are_named(words, tmp_path, keywords, expected):
    with pytest.raises(shardmill.InvalidError, match=expected):
        train(words, tmp_path / "run", tmp_path / "disk", **keywords)


def test_a_finished_run_keeps_only_its_last_save_in_memory(words, tmp_path):
    runs, spares = [], []

    def look(run, _model):
        runs.append(run)
        spares.extend(Path(disk).glob("**/spare/*"))

    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        train(words, tmp_path, disk, look, steps=8)
        assert spares and not list(Path(disk).glob("**/spare/*"))
        assert runs[0].state == "finished" and len(list(Path(disk).glob("**/*.tiles"))) == 1


def test_the_report_names_the_node_that_a_restart_lacks(words, tmp_path, monkeypatch):
    for node, step in ("a", 2), ("a", 3), ("b", 4):
        monkeypatch.setenv("SHARDMILL_NODE", node)
        train(words, tmp_path / "run", tmp_path / "disk", crash_at(step))
    restarts = [
        it["what"] for it in report(tmp_path / "run")["incidents"] if it["kind"] == "restart"
    ]
    assert [what.endswith("; it has lost host a") for what in restarts] == [False, True]
