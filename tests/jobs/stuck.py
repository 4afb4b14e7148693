"""Two ranks, of which rank 0 holds the other up in step 3.

Its arguments are the dataset, the run's folder, what rank 0 does, and the group's timeout.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import shardmill

data, location, fault, timeout = sys.argv[1:]
dist.init_process_group("gloo")
dist.barrier()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=float(timeout)))
rank = dist.get_rank()
torch.manual_seed(0)
state = {"loader": shardmill.Loader(data, 8, 2), "weights": torch.rand(1 << 19)}


def hold_up(*faults):
    if rank == 0 and fault in faults:
        time.sleep(3600)


if fault == "share a core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
hold_up("never connect")
if fault in ("never save", "never load", "never snapshot", "never start"):
    checkpoints = shardmill.Checkpointer(location, local_dir=f"{location}/local")
    checkpoints.save(1, state).wait()
    hold_up(fault)
    if fault == "never load":
        checkpoints.load(state)
    elif fault != "never start":
        getattr(checkpoints, fault.split()[1])(2, state)

# At this rate a save takes 20 s or more.
options = {"upload_limit": 50_000, "codec": "none"} if fault == "hang while saving" else {}
with shardmill.Run(location, state, steps=4, save_every=2, **options) as run:
    for _ in run:
        if run.step == 3:
            if rank == 1:
                print(run.step, flush=True)
            hold_up("hang", "hang while saving")
            end = time.monotonic() + 20
            while rank == 0 and fault == "work" and time.monotonic() < end:
                time.sleep(0.1)
        dist.all_reduce(torch.zeros(1))
        run.record(1.0)
        if run.step == 4:
            hold_up("hang between steps")
dist.destroy_process_group()
