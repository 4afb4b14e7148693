"""Whether batches, saves and loads move the right bytes."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch

from .. import Checkpointer, Loader, Shard
from .._batch import Batch
from . import _rates as rates
from ._bench import DATASETS, Bench, Found, expect, run_all

# Its copy takes tens of milliseconds on the fastest link, and an optimizer's step far less.
RACE_BYTES = 3 * 10**9


def _modes() -> Iterator[dict[str, Any]]:
    for packing, either in itertools.product(["concat", "best_fit", "none"], [False, True]):
        for objective in ["causal", "prefix_lm"]:
            yield {"packing": packing, "objective": objective, "document_masks": either}
        for objective in ["span_corruption", "ul2"]:
            yield {"packing": packing, "objective": objective, "encoder_decoder": either}
        sliced = {"context_rank": 1, "context_size": 2, "context_layout": "zigzag"}
        yield {"packing": packing, "document_masks": either, "rank": 0, "world_size": 1, **sliced}


def _compare(bench: Bench, found: Batch, expected: Batch, what: object) -> None:
    expect(found.keys() == expected.keys(), f"{what}: the keys are {list(found)}")
    for name, array in expected.items():
        right, tensor = torch.from_numpy(array), found[name]
        place = right.device if name in ("step", "max_seqlen") else bench.device
        alike = tensor.device == place and tensor.dtype == right.dtype
        expect(alike and torch.equal(tensor.cpu(), right), f"{what}: {name} differs")


def batches(bench: Bench) -> Found:
    # One of the modes cuts documents on purpose.
    logging.getLogger("shardmill").addFilter(lambda it: "lose their ends" not in it.getMessage())
    steps, modes, paths = 3 if bench.small else 24, list(_modes()), set()
    pairs = zip(itertools.cycle(DATASETS), modes) if bench.small else None
    for name, mode in pairs or itertools.product(DATASETS, modes):
        loader = Loader(bench.data(name), 256, 8, device=bench.device, **mode)
        on_host = Loader(bench.data(name), 256, 8, framework="numpy", **mode)
        # All are held until the ring has come round several times.
        for batch in list(itertools.islice(loader, steps)):
            _compare(bench, batch, next(on_host), (name, mode))
        paths.add(bench.path(loader.stats()["device"]))
    return {"found": f"{len(modes)} modes, by {'; '.join(sorted(paths))}"}


def streams(bench: Bench) -> Found:
    steps, busy = 12 if bench.small else 200, bench.busy(0.005)
    arguments: Any = bench.data("raw"), 512, 16
    loader = Loader(*arguments, document_masks=True, device=bench.device)
    places: list[Any] = [contextlib.nullcontext()]
    places += [bench.side_stream() for _ in range(2)]
    held = []
    for place in itertools.islice(itertools.cycle(places), steps):
        with place:
            busy()
            held.append({name: tensor.clone() for name, tensor in next(loader).items()})
    path = bench.path(loader.stats()["device"])
    del loader
    bench.wait()
    on_host = Loader(*arguments, document_masks=True, framework="numpy")
    for step, batch in enumerate(held, 1):
        _compare(bench, batch, next(on_host), f"step {step}")
    return {"found": f"{steps} steps, by {path}"}


def _tensors(bench: Bench, seed: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(seed)
    side = 200 if bench.small else 3000

    def new(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=bench.device)

    return {
        "packed": new(side, 2 * side),
        "transposed": new(side, side + 1).bfloat16().T,
        "columns": new(side, side).half()[1:, 3:-4],
        "every_third": new(side * 30).double()[::3],
        "permuted": new(2, 3, 4, 5, 6, 7).permute(5, 3, 1, 4, 2, 0),
        "flags": (new(side * side + 1) > 0)[1:],
        "scalar": new(),
        "empty": new(0, 3),
        "on_host": torch.randn(side),
    }


def state(bench: Bench) -> Found:
    busy, paths = bench.busy(0.2), set()
    codec: Any
    for codec in ["none", "float"]:
        checkpoints = Checkpointer(bench.work / codec, codec=codec)
        # The first round's copies are checked by Shardmill itself, which waits for the device.
        for step in [1, 2]:
            right, tensors = _tensors(bench, step), _tensors(bench, 0)
            busy()
            for name, tensor in tensors.items():
                tensor.copy_(right[name])
            whole, rows = tensors["packed"], len(tensors["packed"]) // 2
            halves = [Shard(whole[at : at + rows], whole.shape, (at, 0)) for at in (0, rows)]
            saving = checkpoints.save(step, {**tensors, "packed": halves})
            for tensor in tensors.values():
                tensor.zero_()
            saving.wait()

            on_host: dict[str, Any] = {}
            checkpoints.load(on_host)
            busy()
            for tensor in tensors.values():
                tensor.fill_(1)
            sides = (0, whole[:, :77]), (77, whole[:, 77:])
            columns = [Shard(part, whole.shape, (0, at)) for at, part in sides]
            checkpoints.load({**tensors, "packed": columns})
            for name, tensor in right.items():
                expect(torch.equal(on_host[name], tensor.cpu()), f"{name} was saved wrongly")
                expect(torch.equal(tensors[name], tensor), f"{name} was loaded wrongly")
        paths |= {f"{call} by {bench.path_of(checkpoints, call)}" for call in ("save", "load")}
        checkpoints.close()
    return {"found": "; ".join(sorted(paths))}


def race(bench: Bench) -> Found:
    """The device is still writing the state when `save` returns, and the next step follows at once.

    So a copy that starts too early and a step that does not wait both give other values.
    """
    size = rates.SMALL_BYTES if bench.small else min(RACE_BYTES, rates.writable(bench))
    weights = torch.nn.ParameterList(rates.matrices(bench, size // 3))
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights.parameters(), fused=bench.is_cuda)
    state, busy = {"model": weights, "optimizer": optimizer}, bench.busy(1.0)

    def tensors() -> list[torch.Tensor]:
        return [*weights, *(it for weight in weights for it in optimizer.state[weight].values())]

    with Checkpointer(bench.work / "race", codec="none", keep_last=1) as checkpoints:
        checkpoints.overlap(optimizer)
        optimizer.step()
        right, raced = [tensor.detach().clone() for tensor in tensors()], False
        # The first round's copies are checked by Shardmill itself, which slows them down.
        for step in [1, 2, 3]:
            busy()
            optimizer.step()
            for copy, tensor in zip(right, tensors(), strict=True):
                copy.copy_(tensor.detach())
            saving = checkpoints.save(step, state)
            raced |= bench.is_busy()
            optimizer.step()
            saving.wait()
            checkpoints.load(state, step)
            expect(all(map(torch.equal, right, tensors())), f"save {step} has other values")
        path = bench.path_of(checkpoints, "save")
    expect(raced or bench.small or not bench.is_cuda, "each save waited for the device")
    return {"found": f"3 saves of {sum(it.nbytes for it in right) / 1e9:.2f} GB, by {path}"}


def expandable(bench: Bench) -> Found:
    """Such memory is mapped in pieces by the driver's virtual memory calls."""
    if bench.is_cuda:
        held = torch.empty(1 << 20, device=bench.device)
        segments = torch.cuda.memory_snapshot()
        expect(any(it["is_expandable"] for it in segments), f"{held.device} has no such segments")
    return run_all({it.__name__: functools.partial(it, bench) for it in (streams, state, race)})
