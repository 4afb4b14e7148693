"""The small model that several parts train, and the comparison of their losses."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import Loader
from .._batch import Batch
from ._bench import VOCABULARY, Bench, expect

Losses = dict[int, float]


def new_model(bench: Bench) -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers = torch.nn.Embedding(VOCABULARY, 64), torch.nn.Tanh(), torch.nn.Linear(64, VOCABULARY)
    return torch.nn.Sequential(*layers).to(bench.device)


def new_state(bench: Bench, model: torch.nn.Module, *, capturable: bool = False) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, capturable=capturable)
    loader = Loader(bench.data("zstd"), 64, 8, document_masks=True, device=bench.device)
    return {"model": model, "optimizer": optimizer, "loader": loader}


def row_losses(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    logits, targets = model(batch["input_ids"]).flatten(0, 1), batch["targets"]
    each = torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
    return each.view_as(targets).sum(1)


def take_step(state: dict[str, Any], batch: Batch) -> torch.Tensor:
    """Trains on a batch, and gives its mean loss."""
    state["optimizer"].zero_grad()
    loss: torch.Tensor = row_losses(state["model"], batch).sum() / batch["loss_tokens"]
    torch.autograd.backward(loss)
    state["optimizer"].step()
    return loss.detach()


def unbroken(bench: Bench, steps: int) -> Losses:
    """The losses of a plain loop on one rank, which saves nothing."""
    state = new_state(bench, new_model(bench))
    return {step: take_step(state, next(state["loader"])).item() for step in range(1, steps + 1)}


def expect_losses(found: Mapping[Any, float], right: Losses, tolerance: float = 1e-3) -> None:
    """The steps may be text, as JSON has them. Only those before a resume may be missing."""
    steps = [int(step) for step in found]
    expect(steps and steps == list(range(steps[0], max(right) + 1)), f"the steps were {steps}")
    for step, loss in zip(steps, found.values(), strict=True):
        close = abs(loss / right[step] - 1) < tolerance
        expect(close, f"step {step} has the loss {loss}, not {right[step]}")
