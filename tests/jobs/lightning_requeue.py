"""Lightning under srun. Its first job has Slurm send the signal of a time limit, in step 3."""

import os
import subprocess
import sys

import lightning as L

from shardmill.integrations.lightning import ModelCheckpoint
from support.in_trainers import uneven_loader
from support.lightning_module import Module

data, run = sys.argv[1:]
# torch's own gloo group stands in for NCCL, and cannot find this interface by itself.
os.environ["GLOO_SOCKET_IFNAME"] = "eth0"


class Signalled(Module):
    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            print(f"trained {self.global_step}", flush=True)
            if self.global_step == 3:
                subprocess.run(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)


quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = L.Trainer(
    accelerator="cpu",
    devices=1,
    num_nodes=2,
    strategy="ddp",
    max_steps=100,
    limit_val_batches=0,
    callbacks=[ModelCheckpoint(run)],
    **quiet,
)
trainer.fit(Signalled(), uneven_loader(data))
