"""Checkpoints across real processes. The scripts in tests/jobs hold the cases."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from jobs.resume import train
from shardmill import InvalidError, _native
from shardmill._frameworks.torch.group import TorchGroup, new_gloo
from support.commands import run, torchrun
from support.nodes import Nodes, Unavailable
from support.paths import JOBS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [2, 3, 6, 7])
def test_every_rank_gets_all_messages_of_any_lengths(size, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "get_rank", lambda group: group.rank())
    monkeypatch.setattr(dist, "get_world_size", lambda group: group.size())
    monkeypatch.setattr(TorchGroup, "_on_cpu", lambda self: self._group)
    draw, store = random.Random(size), dist.HashStore()
    lengths = [0, 0, 1, 120, 121, 5000, 70_000]
    rounds = [[draw.randbytes(draw.choice(lengths)) for _ in range(size)] for _ in range(20)]

    def talk(rank):
        ranks = TorchGroup(new_gloo(store, rank, size))
        return ranks, [ranks.all_gather(messages[rank]) for messages in rounds]

    with ThreadPoolExecutor(size) as threads:
        for ranks, heard in list(threads.map(talk, range(size))):
            assert heard == rounds
            # The watchdog tells by this count that a rank has come to an exchange.
            assert ranks._group._get_sequence_number_for_group() >= len(rounds)


def test_a_group_connects_only_ranks_that_talk():
    before = len(os.listdir("/proc/self/fd"))
    # This would wait for the other ranks, if it were to connect to them.
    group = new_gloo(dist.HashStore(), 5, 16_384)
    assert group.size() == 16_384 and len(os.listdir("/proc/self/fd")) < before + 10


def test_ranks_find_each_other_though_their_host_names_lead_to_loopback(tmp_path):
    try:
        nodes = Nodes(2, loopback_names=True)
    except Unavailable as error:
        pytest.skip(f"namespaces are unavailable: {error}")
    with nodes:
        job = [sys.executable, JOBS / "find_ranks.py", tmp_path, nodes[0].name]
        ranks = [nodes[rank].popen([*job, rank]) for rank in range(2)]
        assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.parametrize("line", ["NCCL_SOCKET_IFNAME=lo", "\ufeffNCCL_SOCKET_IFNAME==lo\r\n\r\n"])
def test_the_interface_may_be_named_in_nccls_own_file(line, tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    (tmp_path / "nccl.conf").write_bytes(line.encode())
    assert _native.job_interface() == ("lo", "127.0.0.1")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "absent")
    with pytest.raises(InvalidError, match="NCCL_SOCKET_IFNAME=absent"):
        _native.job_interface()


def test_tensors_move_between_layouts_and_ranks_fail_together(tmp_path):
    output = run(torchrun(4, JOBS / "layouts.py", tmp_path))
    assert "rng was saved for each of 4 ranks and there are now 2" in output.stderr


def test_four_replicas_read_a_network_mount_once(mount):
    command = map(str, torchrun(4, JOBS / "shared_reads.py", mount.path))
    read, before = {}, 0
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        for name in job.stdout:
            now = mount.counters()["bytes_read"]
            read[name.strip()], before = now - before, now
            print(file=job.stdin, flush=True)
    assert job.returncode == 0
    stored = sum(file.stat().st_size for file in mount.backing.glob("main/*/*"))
    assert 0.9 * stored < read["checkpointer"] < 1.1 * stored
    assert 0.9 * stored < read["dcp"] < 1.1 * stored
    assert min(read["all_gather alone"], read["turned off"]) > 3 * stored


def test_the_loss_goes_on_from_fsdp_with_tp_to_a_pipeline_to_one_process(tmp_path):
    def on_ranks(ranks, *stages):
        command = torchrun(ranks, JOBS / "resume.py", tmp_path / "moved", *stages)
        return json.loads(run(command).stdout)

    losses = on_ranks(4, "fsdp_tp:3", "hybrid:3", "fsdp_tp:3") + on_ranks(2, "pipeline:3")
    losses += train(tmp_path / "moved", "single", 3)
    unbroken = train(tmp_path / "unbroken", "single", 15)
    assert losses == pytest.approx(unbroken, rel=1e-4)
    assert losses[-1] < 0.7 * losses[0]


def test_a_subgroups_checkpointer_leaves_torchs_groups_alone(tmp_path):
    run(torchrun(3, JOBS / "refusals.py", tmp_path, "subgroup_without_a_cpu_backend"))


def test_what_a_load_on_ranks_could_get_wrong_is_restored_or_refused(tmp_path):
    cases = ["state_that_ddp_does_not_keep_equal", "optimizers_that_could_not_be_loaded"]
    cases += ["fsdp1_weights_in_each_form", "empty_buffers_under_ddp"]
    cases += ["buffers_of_each_rank_under_fsdp2"]
    run(torchrun(2, JOBS / "refusals.py", tmp_path, *cases))
