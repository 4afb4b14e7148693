"""What `shardmill.Run` lets pass, what it never loses, and what it says before it starts."""

import pytest
import torch

import shardmill
from train_support import saved_steps


def loader_of(words):
    return shardmill.Loader(words / "data", seq_len=8, global_batch_size=2, framework="numpy")


def train_scaled(words, location, factor, steps=6, enabled=True):
    """`factor` gives what a step's loss is multiplied by."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=enabled)
    state = {"model": model, "optimizer": optimizer, "loader": loader_of(words)}
    with shardmill.Run(location, state | {"amp": [scaler]}, steps=steps, save_every=3) as run:
        for _ in run:
            optimizer.zero_grad()
            loss = model(torch.ones(1)).sum() * factor(run.step)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            run.record(loss, norm, row_losses=loss.detach().repeat(2))
    return run, scaler


@pytest.mark.parametrize("factor", [1e36, float("inf"), float("nan")])
def test_a_step_that_the_scaler_skips_does_not_end_the_run(words, tmp_path, factor):
    run, scaler = train_scaled(words, tmp_path, lambda step: factor if step == 3 else 1.0)
    assert (run.state, saved_steps(tmp_path), scaler.get_scale()) == ("finished", [3, 6], 2.0**15)


@pytest.mark.parametrize(("enabled", "step"), [(True, 41), (False, 1)])
def test_a_loss_that_no_scale_makes_finite_has_diverged(words, tmp_path, enabled, step):
    with pytest.raises(shardmill.InvalidError, match=f"step {step} has diverged"):
        train_scaled(words, tmp_path, lambda _: float("nan"), steps=100, enabled=enabled)
