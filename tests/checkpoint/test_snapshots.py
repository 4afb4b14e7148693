"""Snapshots from Python, with real processes and memory disks. ckpt/tests has the lost nodes."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import shardmill
from support.commands import run, torchrun
from support.nodes import Nodes, Unavailable

# More than one of the files in which a part is kept.
ELEMENTS = 10 << 20


@pytest.fixture
def disk():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


KILLED = f"""
import os, signal, sys
import numpy as np, shardmill

checkpoints = shardmill.Checkpointer(sys.argv[1], local_dir=sys.argv[2])
state = dict(weights=np.arange({ELEMENTS}.0), epoch=0)
checkpoints.load(state)
for step in 1, 2, 3:
    state["weights"] += 1
    state["epoch"] = step
    attached = dict(metadata=dict(loss=0.5), files=dict(notes=b"a"))
    # The first is skipped until the pages that the load has asked for are there.
    while (snapshot := checkpoints.snapshot(step, state, **attached)).state == "skipped":
        assert step == 1
    assert snapshot.wait_replicated() and snapshot.state == "replicated"
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_restart_after_sigkill_loads_the_snapshot_and_close_makes_it_durable(tmp_path, disk):
    run([sys.executable, "-c", KILLED, tmp_path, disk], status=-signal.SIGKILL)
    assert shardmill.Checkpointer(tmp_path).steps() == []
    assert bytes_in(disk) < 2.1 * 8 * ELEMENTS

    recovered, stored = {}, {}
    with shardmill.Checkpointer(tmp_path, local_dir=disk) as checkpoints:
        assert checkpoints.load(recovered) == 3
        loaded = checkpoints.stats()["loaded"]
        assert (loaded["durable"], loaded["store_bytes"]) == (False, 0)
        assert loaded["local_bytes"] >= 8 * ELEMENTS
    checkpoints = shardmill.Checkpointer(tmp_path)
    assert checkpoints.load(stored) == 3
    for state in recovered, stored:
        assert state["epoch"] == 3
        assert np.array_equal(state["weights"], np.arange(ELEMENTS) + 3.0)
    assert (checkpoints.info()["metadata"], checkpoints.read_file("notes")) == ({"loss": 0.5}, b"a")


def test_a_bad_state_is_lost_or_dropped_and_close_uploads_what_is_left(tmp_path, disk, caplog):
    with shardmill.Checkpointer(tmp_path, local_dir=disk) as checkpoints:

        def snapshot(step, weight):
            state = {"model": np.full(5, weight, np.float32), "best": np.array([np.inf])}
            return checkpoints.snapshot(step, state, finite="model").wait_replicated()

        assert [snapshot(1, 1.0), snapshot(2, np.nan), snapshot(3, 1e30)] == [True, False, True]
        assert "snapshots are being lost, from step 2: model is not finite" in caplog.text
        assert checkpoints.snapshots() == [1, 3]
        checkpoints.drop_snapshots(after=2)
    assert shardmill.Checkpointer(tmp_path).steps() == [1]


@pytest.mark.parametrize("mask", [0.0, -np.inf])
def test_the_weights_of_a_module_are_scanned_unasked(tmp_path, disk, mask):
    import torch

    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.full([2], mask))
    state = {"net": model, "best": np.array([np.inf])}
    with shardmill.Checkpointer(tmp_path, local_dir=disk) as checkpoints:
        assert checkpoints.snapshot(1, state).wait_replicated()
        model.bias.data[1] = np.nan
        assert not checkpoints.snapshot(2, state).wait_replicated()
        assert checkpoints.snapshot(3, state, finite=()).wait_replicated()
        with pytest.raises(shardmill.InvalidError, match="use a string or an integer"):
            checkpoints.snapshot(4, {1.5: model})


def test_a_snapshot_without_a_local_dir_is_refused(tmp_path):
    with pytest.raises(shardmill.InvalidError, match="give local_dir"):
        shardmill.Checkpointer(tmp_path).snapshot(1, {"epoch": 1})


FULL = """
import os, sys
import numpy as np, shardmill

state, ballast = dict(weights=np.ones(1 << 20)), os.path.join(sys.argv[2], "ballast")
with shardmill.Checkpointer(sys.argv[1], local_dir=sys.argv[2]) as checkpoints:
    def snapshots(*steps):
        return [checkpoints.snapshot(step, state).wait_replicated() for step in steps]

    assert snapshots(1) == [True]
    with open(ballast, "wb") as file:
        file.write(bytes(20 << 20))
    assert snapshots(2, 3, 4) == [False] * 3 and checkpoints.snapshots() == [1]
    checkpoints.save(5, state).wait()
    os.remove(ballast)
    checkpoints.wait()
    assert snapshots(6, 7, 8) == [True] * 3
"""


def test_a_full_memory_disk_costs_snapshots_and_one_warning(tmp_path):
    try:
        nodes = Nodes(1, disk_bytes=32 << 20)
    except Unavailable as error:
        pytest.skip(str(error))
    with nodes:
        command = [sys.executable, "-c", FULL, tmp_path, nodes[0].disk]
        job = nodes[0].popen(command, stderr=subprocess.PIPE, text=True)
        warnings = job.communicate(timeout=120)[1]
    assert job.returncode == 0, warnings
    assert warnings.count("snapshots are being lost, from step 2") == 1, warnings
    assert shardmill.Checkpointer(tmp_path).steps() == [5, 8]


# Its own mount namespace shows it a cgroup of 1 GiB, whose use it sets by hand.
LIMITED = """
import sys
from pathlib import Path
import numpy as np, shardmill

def use(mib):
    Path("/sys/fs/cgroup/memory").mkdir(exist_ok=True)
    for folder, limit, used in (".", "max", "anon"), ("memory", "limit_in_bytes", "total_rss"):
        Path(f"/sys/fs/cgroup/{folder}/memory.{limit}").write_text(str(1 << 30))
        Path(f"/sys/fs/cgroup/{folder}/memory.stat").write_text(f"{used} {mib << 20}")

state = dict(weights=np.ones(20 << 20))
with shardmill.Checkpointer(sys.argv[1], local_dir=sys.argv[2]) as checkpoints:
    def snapshots(*steps):
        return [checkpoints.snapshot(step, state).wait_replicated() for step in steps]

    use(0)
    assert snapshots(1) == [True]
    use(900)
    assert snapshots(2, 3) == [False] * 2 and checkpoints.snapshots() == [1]
    checkpoints.save(4, state).wait()
    checkpoints.wait()
    use(0)
    assert snapshots(5) == [True]
"""


def test_a_cgroup_that_is_nearly_full_costs_snapshots_and_one_warning(tmp_path, disk):
    mount = 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*inside, "true"], check=False).returncode:
        pytest.skip("this user cannot have a mount namespace")
    command = [*inside, sys.executable, "-c", LIMITED, tmp_path, disk]
    job = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=120, check=False)
    assert job.returncode == 0, job.stderr
    warning = "being lost, from step 2: a memory disk counts against the cgroup's limit of 1024 MiB"
    assert job.stderr.count(warning) == 1, job.stderr
    assert shardmill.Checkpointer(tmp_path).steps() == [4, 5]


RANKS = f"""
import os, sys
import torch, torch.distributed as dist, shardmill

dist.init_process_group("gloo")
node = os.environ["SHARDMILL_NODE"] = "ab"[dist.get_rank()]
weight = torch.nn.Parameter(torch.zeros({4 * ELEMENTS}))
weight.grad = torch.ones_like(weight)
optimizer = torch.optim.SGD([weight], lr=1)
state = dict(weight=weight, optimizer=optimizer)
options = dict(local_dir=os.path.join(sys.argv[2], node), peer_copies=1, check_replicas=False)
with shardmill.Checkpointer(sys.argv[1], **options) as checkpoints:
    checkpoints.overlap(optimizer)
    for step in 1, 2, 3:
        optimizer.step()
        snapshot = checkpoints.snapshot(step, state)
        # A step must not wait for the copy of a snapshot that was skipped.
        assert step != 2 or checkpoints.snapshot(step, state).state == "skipped"
        assert snapshot.wait_replicated()
    written = checkpoints.snapshot(4, state)
    with torch.no_grad():
        weight += 100
    assert not written.wait_replicated() and written.state == "lost"
    dist.barrier()
    if node == "b":
        raise RuntimeError("this rank fails alone")
    dist.barrier()
"""


@pytest.mark.slow
def test_overlapped_snapshots_outlive_a_rank_that_fails_and_its_node(tmp_path, disk, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    (script := tmp_path / "job.py").write_text(RANKS)
    failed = run(torchrun(2, script, tmp_path / "store", disk), status=1)
    assert "RuntimeError: this rank fails alone" in failed.stderr, failed.stderr
    assert "weight was written outside optimizer.step()" in failed.stderr

    state = {"weight": np.zeros(4 * ELEMENTS, np.float32)}
    with shardmill.Checkpointer(tmp_path / "store", local_dir=disk / "a") as checkpoints:
        assert checkpoints.steps() == []
        assert checkpoints.load(state) == 3
    assert (state["weight"] == -3).all()
