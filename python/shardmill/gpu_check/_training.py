"""A small model's training, with overlapped saves. As a program, it kills itself half-way."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from .. import Checkpointer, Loader
from ._bench import VOCABULARY, Bench, expect

STEPS, SAVE_EVERY, KILL_AT = 16, 4, 12


def train(device: torch.device, data: Path, run: Path, kill_at: int = 0) -> dict[int, float]:
    """The loss at each step that it takes."""
    torch.manual_seed(0)
    layers = torch.nn.Embedding(VOCABULARY, 64), torch.nn.Tanh(), torch.nn.Linear(64, VOCABULARY)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = Loader(data, 64, 8, device=device)
    state, losses = {"model": model, "optimizer": optimizer, "loader": loader}, {}
    with Checkpointer(run) as checkpoints:
        checkpoints.overlap(optimizer)
        for step in range((checkpoints.load(state) or 0) + 1, STEPS + 1):
            batch = next(loader)
            logits = model(batch["input_ids"]).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, batch["targets"].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[step] = loss.detach()
            if step % SAVE_EVERY == 0:
                checkpoints.wait()
                checkpoints.save(step, state)
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return {step: loss.item() for step, loss in losses.items()}


def resumes(bench: Bench) -> dict[str, Any]:
    """Training that is killed during a save resumes to the same losses."""
    data, run = bench.data("zstd"), bench.work / "killed"
    whole = train(bench.device, data, bench.work / "whole")
    killed = subprocess.run([sys.executable, "-m", __name__, str(bench.device), data, run])
    expect(killed.returncode != 0, "the job outlived its kill")
    resumed = train(bench.device, data, run)
    expect(min(resumed) > KILL_AT - SAVE_EVERY, f"it resumed at step {min(resumed)}")
    for step, loss in resumed.items():
        expect(abs(loss / whole[step] - 1) < 1e-4, f"step {step}: {loss}, not {whole[step]}")
    return {"found": f"from step {min(resumed)}, and the loss fell to {whole[STEPS]:.3f}"}


if __name__ == "__main__":
    train(torch.device(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), KILL_AT)
