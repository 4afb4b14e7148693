"""Jobs that are killed, and go on from an overlapped save or snapshot."""

import os
import signal
from typing import Any

from .. import Checkpointer
from ._bench import Bench, Found, expect
from ._training import Losses, expect_losses, new_model, new_state, take_step, unbroken

STEPS, SAVE_EVERY, KILL_AT = 16, 4, 12


def job(bench: Bench, local_dir: str | None, kill_at: int = 0) -> Losses:
    """With a `local_dir` it takes a snapshot at each step, and no save."""
    state, losses = new_state(bench, new_model(bench)), {}
    options: dict[str, Any] = {"local_dir": local_dir} if local_dir else {}
    with Checkpointer(bench.work / "store", **options) as checkpoints:
        checkpoints.overlap(state["optimizer"])
        for step in range((checkpoints.load(state) or 0) + 1, STEPS + 1):
            losses[step] = take_step(state, next(state["loader"]))
            if local_dir:
                snapshot = checkpoints.snapshot(step, state)
                while step == kill_at and snapshot.state == "skipped":
                    snapshot = checkpoints.snapshot(step, state)
                if step == kill_at:
                    snapshot.wait_replicated()
            elif step % SAVE_EVERY == 0:
                checkpoints.wait()
                checkpoints.save(step, state)
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
        bench.path_of(checkpoints, "save")
    return {step: loss.item() for step, loss in losses.items()}


def _kill_and_resume(bench: Bench, local_dir: str | None, earliest: int) -> Found:
    [killed] = bench.spawn("_recovery.job", local_dir=local_dir, kill_at=KILL_AT)
    expect(f"signal {signal.SIGKILL:d}" in killed.get("error", ""), f"it was not killed: {killed}")
    resumed = job(bench, local_dir)
    expect(min(resumed) >= earliest, f"it resumed at step {min(resumed)}")
    expect_losses(resumed, unbroken(bench, STEPS))
    return {"found": f"it went on at step {min(resumed)}, with an unbroken run's losses"}


def saves(bench: Bench) -> Found:
    return _kill_and_resume(bench, None, KILL_AT - SAVE_EVERY + 1)


def snapshots(bench: Bench) -> Found:
    with bench.memory_disk() as local_dir:
        return _kill_and_resume(bench, local_dir, KILL_AT + 1)
