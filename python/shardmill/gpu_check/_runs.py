"""Loops under `Run`: alone, with a CUDA graph, and on several ranks."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .. import Checkpointer, Error, Loader, Run, attention_mask, micro_batches
from ._bench import Bench, Found, WrongError, expect
from ._training import (
    Losses,
    expect_losses,
    new_model,
    new_state,
    row_losses,
    take_step,
    unbroken,
)

STEPS = 8
CAPTURE_AT = 4


@contextlib.contextmanager
def _run(
    bench: Bench, name: str, state: dict[str, Any], **options: Any
) -> Iterator[tuple[Run, Losses]]:
    """A run with overlapped saves, and the losses that it has reported on rank 0."""
    losses: Losses = {}

    def note(figures: dict[str, Any]) -> None:
        losses[figures["step"]] = figures["loss"]

    options = {"steps": STEPS, "overlap": True} | options
    with Run(bench.work / name, state, callback=note, **options) as run:
        yield run, losses
    bench.path(state["loader"].stats()["device"])


def _train(bench: Bench, name: str, model: torch.nn.Module, **options: Any) -> Losses:
    """A user's loop. Without saves, Shardmill's calls in it must not sync after the first step."""
    state = new_state(bench, model)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    with _run(bench, name, state, **options) as (run, losses):
        while True:
            is_plain_step = "save_every" not in options and 1 < run.step < STEPS - 1
            guard = bench.no_sync if is_plain_step else contextlib.nullcontext
            with guard():
                if (batch := next(run, None)) is None:
                    break
                parts, tokens = micro_batches(batch, 3), state["loader"].global_loss_tokens(batch)
                attention_mask(parts[0])
            rows = []
            for part in parts:
                rows.append(row_losses(model, part))
                torch.autograd.backward(rows[-1].sum() * ranks / tokens)
            gradients = [it.grad for it in model.parameters() if it.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            with guard():
                run.record(grad_norm=norm, row_losses=torch.cat(rows).detach())
    return losses


def no_syncs(bench: Bench) -> Found:
    expect_losses(
        _train(bench, "plain", new_model(bench), save_minutes="never"), unbroken(bench, STEPS)
    )
    state = new_state(bench, new_model(bench))
    try:
        with _run(bench, "diverged", state, save_every=4) as (run, _):
            for batch in run:
                run.record(take_step(state, batch) * (math.nan if run.step == 3 else 1))
    except Error as error:
        expect("step 3" in str(error), f"a NaN at step 3 gave: {error}")
    else:
        raise WrongError("a NaN at step 3 went unnoticed")
    with Checkpointer(bench.work / "diverged/checkpoints") as checkpoints:
        expect(not checkpoints.steps(), "a step after the NaN was saved")
    return {"found": f"{STEPS} steps with a plain loop's losses"}


def graph(bench: Bench) -> Found:
    """The capture follows a save, so the loader and the save are both at work behind it."""
    state = new_state(bench, new_model(bench), capturable=bench.is_cuda)
    inputs = state["loader"].batch_at(1)
    step: Callable[[], torch.Tensor] = functools.partial(take_step, state, inputs)
    # PyTorch wants the steps before a capture on a side stream.
    with bench.side_stream(), _run(bench, "run", state, save_every=3) as (run, losses):
        for batch in run:
            for name in "input_ids", "targets", "loss_tokens":
                inputs[name].copy_(batch[name])
            if run.step == CAPTURE_AT:
                step = bench.captured(step)
            run.record(step())
    expect_losses(losses, unbroken(bench, STEPS))

    # Step 6 was saved between two replays, each of which writes the weights and calls no hook.
    state = new_state(bench, new_model(bench), capturable=bench.is_cuda)
    with Checkpointer(bench.work / "run/checkpoints") as checkpoints:
        checkpoints.load(state, 6)
    expect_losses({n: take_step(state, next(state["loader"])).item() for n in (7, 8)}, losses)
    return {"found": "captured and replayed" if bench.is_cuda else "the CPU has no graphs"}


def rank_job(bench: Bench, rank: int, ranks: int, backend: str) -> Found:
    """Trains half of the steps, and the rest in a new model that resumes.

    Over NCCL each rank has a GPU of its own and a shard of the model. Over gloo all have one GPU.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if backend == "nccl" and bench.is_cuda:
        torch.cuda.set_device(rank)
        bench.device = torch.device("cuda", rank)
    name = f"{backend}-{ranks}"
    address = (bench.work / f"{name}.store").as_uri()
    used = backend if bench.is_cuda else "gloo"
    dist.init_process_group(used, init_method=address, world_size=ranks, rank=rank)
    dist.all_reduce(ones := torch.ones(1, device=bench.device))
    expect(ones.item() == ranks, "an all-reduce was wrong")
    # The count of a batch on the host is summed by the same group.
    on_host = Loader(bench.data("zstd"), 64, 8)
    expect(on_host.global_loss_tokens(next(on_host)).item() == 64 * 8, "a step's count was wrong")
    losses: Losses = {}
    for steps in STEPS // 2, STEPS:
        layers = new_model(bench)
        model: torch.nn.Module = layers
        if backend == "nccl":
            mesh = init_device_mesh(bench.kind, (ranks,))
            for module in layers[0], layers:
                fully_shard(module, mesh=mesh)
        else:
            model = torch.nn.parallel.DistributedDataParallel(layers)
        taken = _train(bench, name, model, steps=steps, save_every=3)
        expect(not taken.keys() & losses.keys(), "the second job did not resume")
        losses |= taken
    dist.destroy_process_group()
    return {"losses": losses}


def _on_ranks(bench: Bench, backend: str, counts: list[int]) -> Found:
    jobs = [bench.spawn("_runs.rank_job", ranks=count, backend=backend) for count in counts]
    for results in jobs:
        errors = [result["error"] for result in results if "error" in result]
        expect(not errors, f"with {len(results)} ranks: {'; '.join(errors)}")
        expect_losses(results[0]["losses"], unbroken(bench, STEPS))
    return {"found": f"one rank's losses, with a world size of {' and '.join(map(str, counts))}"}


def fsdp(bench: Bench) -> Found:
    has_two = bench.is_cuda and torch.cuda.device_count() > 1
    return _on_ranks(bench, "nccl", [1, 2] if has_two else [1])


def shared_device(bench: Bench) -> Found:
    return _on_ranks(bench, "gloo", [2])
