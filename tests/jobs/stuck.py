"""Two ranks, of which rank 0 holds the other up in step 3.

Its arguments are the dataset, the run's folder, what rank 0 does, and the group's timeout.
"""

import os
import signal
import subprocess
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


def long_call():
    """For 25 s no Python runs in this process, while its child computes."""
    spin = "import time\nend = time.time() + 25\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", spin], check=True)


if fault == "share a core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
groups = [dist.new_group(), dist.new_group()] if fault == "deadlock" else []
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
            if fault == "long call on rank 0" and rank == 0:
                long_call()
            if fault == "deadlock":
                dist.all_reduce(torch.zeros(1), group=groups[rank])
            for _ in range(25 if fault == "short validations" and rank == 0 else 0):
                with run.validation():
                    time.sleep(1)
            if fault == "long call on all":
                time.sleep(25)
            if fault == "slow data":
                with run.validation():
                    if rank == 0:
                        # The test meanwhile makes the storage slow.
                        time.sleep(2)
                        began = time.monotonic()
                        state["loader"].batch_at(100)
                        assert time.monotonic() - began > 20
                    dist.all_reduce(torch.zeros(1))
            if fault in ("hang in a validation", "freeze in a validation"):
                with run.validation():
                    if rank == 0 and fault == "freeze in a validation":
                        while run.stats()["durable_step"] != 2:
                            time.sleep(0.05)
                        os.kill(os.getpid(), signal.SIGSTOP)
                    hold_up(fault)
                    dist.all_reduce(torch.zeros(1))
        dist.all_reduce(torch.zeros(1))
        run.record(1.0)
        if run.step == 4:
            hold_up("hang between steps")
dist.destroy_process_group()
