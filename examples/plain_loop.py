"""A plain PyTorch loop under `shardmill.Run`, alone or with DDP.

    python examples/plain_loop.py DATASET RUN STEPS
    torchrun --nproc-per-node 2 examples/plain_loop.py DATASET RUN STEPS

Kill it at any point. The same command goes on with the losses of an unbroken run.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import shardmill


def main(data: str, location: str, steps: int) -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    loader = shardmill.Loader(data, seq_len=32, global_batch_size=8)
    torch.manual_seed(0)
    words = loader.vocab_size
    model: nn.Module = nn.Sequential(nn.Embedding(words, 64), nn.Dropout(0.1), nn.Linear(64, words))
    if dist.is_initialized():
        # Without the flag, DDP adds gradients in another order after a job's first step.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
    state = {"model": model, "optimizer": optimizer, "warmup": warmup, "loader": loader}

    with shardmill.Run(location, state, steps=steps, save_every=4, callback=show) as run:
        for batch in run:
            torch.manual_seed(run.seed)
            logits = model(batch["input_ids"])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
            loss.backward()
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            warmup.step()
            run.record(loss, grad_norm)

    if dist.is_initialized():
        dist.destroy_process_group()


def show(figures: dict[str, float]) -> None:
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
