"""A user's loop under `shardmill.Run`, in which one rank can be given a fault.

Its arguments are the dataset, the run's folder, and JSON: the `fault`, and keywords for the Run.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardmill
from shardmill._train.group import start_group

data, location, keywords = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
fault, faulty, at = (keywords.pop(name, None) for name in ("fault", "rank", "at"))
start_group()
fault = fault if dist.get_rank() == faulty else None

loader = shardmill.Loader(data, seq_len=32, global_batch_size=12)
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(loader.vocab_size, 16), nn.Linear(16, loader.vocab_size))
if keywords.pop("fsdp", False):
    fully_shard(model)
else:
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def strikes(name):
    return fault == name and loader.step >= at


def hang_here():
    time.sleep(3600)


class Extra:
    def state_dict(self):
        if strikes("hang in save"):
            hang_here()
        return {"kept": 1}

    def load_state_dict(self, state):
        pass


def show(figures):
    print(json.dumps(figures), flush=True)


state = {"model": model, "optimizer": optimizer, "loader": loader, "extra": Extra()}
with shardmill.Run(location, state, callback=show, **keywords) as run:
    for batch in run:
        if strikes("slow"):
            time.sleep(0.06)
        if strikes("die once") and not (mark := Path(f"{location}-died")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if strikes("raise"):
            raise RuntimeError("the device is on fire")
        logits = model(batch["input_ids"])
        if strikes("miscompute"):
            logits = logits * 1.05
        if strikes("hang in compute"):
            hang_here()
        losses = nn.functional.cross_entropy(logits.mT, batch["targets"], reduction="none")
        losses.mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.record(losses.mean(), norm, row_losses=losses.sum(1))
if dist.get_rank() == 0 and run.verdict:
    show(run.verdict)
dist.destroy_process_group()
