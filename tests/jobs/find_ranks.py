"""Saves and loads on several nodes, with a backend that has no CPU group, as NCCL has none."""

import sys
import time

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

import shardmill
from shardmill._checkpoint import cpu_group

location, first, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
store = dist.TCPStore(first, 29500, 2, is_master=rank == 0)
dist.init_process_group("fake", store=store, rank=rank, world_size=2)
state = {"weights": torch.zeros(4)}
with shardmill.Checkpointer(location) as checkpoints:
    checkpoints.save(1, {"weights": torch.ones(4)}).wait()
    assert checkpoints.load(state) == 1 and state["weights"].sum() == 4

# No rank goes on to the next step's collective while another waits for storage.
with cpu_group().between_steps():
    if rank == 1:
        time.sleep(1)
        store.set("stored", "")
assert store.check(["stored"])
cpu_group().all_gather(b"")
