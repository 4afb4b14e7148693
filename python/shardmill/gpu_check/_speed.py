"""The speed targets. Each figure is a median, measured in the same run as those beside it."""

import functools
import itertools
import shutil
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch

from .. import Checkpointer, Loader
from .._batch import Batch
from . import _rates as rates
from ._bench import Bench, Found, expect

ROUNDS = 3


def _peer(measure: Callable[[], float]) -> float | None:
    """A peer that is missing or fails costs only its own figure."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            return measure()
    except KeyboardInterrupt:
        raise
    except BaseException:  # DCP's errors are not Exceptions.
        traceback.print_exc()
        return None


def _shown(figure: float | None, scale: float, unit: str) -> str:
    return "did not run" if figure is None else f"{figure * scale:.1f} {unit}"


def batches(bench: Bench) -> Found:
    arguments: Any = (bench.data("zstd"), *((128, 4) if bench.small else (4096, 32)))
    steps, busy = 5 if bench.small else 100, bench.busy(0.02)
    loader = Loader(*arguments, device=bench.device)

    def moved(pinned: bool) -> Iterator[Batch]:
        for batch in Loader(*arguments):
            yield {
                name: (tensor.pin_memory() if pinned else tensor).to(bench.device, None, pinned)
                for name, tensor in batch.items()
                if name != "step"
            }

    sources: dict[str, Iterator[Batch]] = {
        "ours": loader,
        "resident": itertools.cycle(list(itertools.islice(loader, 16))),
        "plain": moved(False),
        "pinned": moved(bench.is_cuda),
    }
    waits: dict[str, list[float]] = {name: [] for name in sources}
    times: dict[str, list[float]] = {name: [] for name in sources}

    def loop(name: str) -> None:
        for _ in range(steps):
            start = time.perf_counter()
            batch = next(sources[name])
            waits[name].append(time.perf_counter() - start)
            busy()
            # A loop that logs its loss has nothing queued when it asks for the next batch.
            (batch["input_ids"] + batch["targets"]).sum().item()

    for _, name in itertools.product(range(ROUNDS), sources):
        times[name].append(bench.seconds(functools.partial(loop, name)))
    bench.path(loader.stats()["device"])
    extra = {name: median(times[name]) / median(times["resident"]) - 1 for name in sources}
    shown = {name: f"{median(waits[name]) * 1e6:.0f} µs, step {extra[name]:+.2%}" for name in extra}
    return {
        "found": shown["ours"],
        "peers": f".to(device): {shown['plain']}; pinned and non-blocking: {shown['pinned']}",
        "target": "under 30 µs; step within 0.5% of batches already on the device",
        "met": median(waits["ours"]) < 30e-6 and extra["ours"] < 0.005,
    }


def snapshot(bench: Bench) -> Found:
    # Equal tiles are stored once, so zeros spare the disk. The copy takes no notice of values.
    state = {"tensors": rates.matrices(bench, rates.room(bench))}
    size, link = sum(tensor.nbytes for tensor in state["tensors"]), rates.link(bench, False)
    with Checkpointer(bench.work / "store", codec="none") as checkpoints:
        # A job loads as it starts, which pins the buffers.
        start_up, times = bench.seconds(lambda: checkpoints.load(state)), []
        for step in range(1 + ROUNDS):
            times.append(bench.seconds(functools.partial(checkpoints.save, step, state)))
            checkpoints.wait()
        bench.path_of(checkpoints, "save")
    rate = size / median(times[1:])
    return {
        "found": f"{size / 1e9:.1f} GB at {rate / 1e9:.1f} GB/s, {rate / link:.0%} of the link; "
        f"{times[0]:.2f} s for the first, after {start_up:.1f} s of pinning at start-up",
        "peers": f"one pinned copy: {link / 1e9:.1f} GB/s",
        "target": "16 GB at 90% of the pinned copy",
        "met": rate >= 0.9 * link and size > 0.99 * rates.FULL_BYTES,
    }


def _dcp_stager(bench: Bench, kind: str) -> Any:
    """Each keeps its pinned buffers. In torch 2.11 only the blocking one can be used twice."""
    from torch.distributed.checkpoint import staging

    if kind == "blocking":
        return staging.BlockingAsyncStager(cache_staged_state_dict=bench.is_cuda)
    options = staging.StagingOptions(
        use_pinned_memory=bench.is_cuda,
        use_shared_memory=False,
        use_async_staging=kind == "background",
        use_non_blocking_copy=bench.is_cuda,
    )
    return staging.DefaultStager(options)


def overlap(bench: Bench) -> Found:
    weights = torch.nn.ParameterList(rates.matrices(bench, rates.writable(bench) // 3))
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights.parameters(), fused=bench.is_cuda)
    optimizer.step()
    size = 3 * sum(weight.nbytes for weight in weights)
    busy = bench.busy(max(0.3, 3 * size / rates.link(bench, False)))

    def step(save: Callable[[], Callable[[], object]]) -> None:
        """`save` gives what must be waited for before the state changes."""
        copied = save()
        busy()
        copied()
        optimizer.step()

    def blocked(save: Callable[[], Callable[[], object]], finish: Callable[[], object]) -> float:
        """What a save adds to a step, once a first one has made its buffers."""
        added = []
        for _ in range(1 + ROUNDS):
            alone = bench.seconds(lambda: step(lambda: lambda: None))
            added.append(bench.seconds(lambda: step(save)) - alone)
            finish()
        return median(added[1:])

    with Checkpointer(bench.work / "ours", codec="none", keep_last=1) as checkpoints:
        checkpoints.overlap(optimizer)
        steps = itertools.count()

        def save() -> Callable[[], object]:
            checkpoints.save(next(steps), {"model": weights, "optimizer": optimizer})
            return lambda: None

        ours = blocked(save, checkpoints.wait)
        bench.path_of(checkpoints, "save")
    shutil.rmtree(bench.work / "ours")

    def with_dcp(kind: str) -> float:
        from torch.distributed.checkpoint import async_save  # type: ignore[attr-defined]

        stager, uploads, folder = _dcp_stager(bench, kind), [], bench.work / f"dcp-{kind}"

        def save() -> Callable[[], object]:
            state = {"model": weights.state_dict(), "optimizer": optimizer.state_dict()}
            saving: Any = async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=True)
            uploads.append(getattr(saving, "upload_completion", saving))
            staged = getattr(saving, "staging_completion", None)
            return staged.result if staged else lambda: None

        def finish() -> None:
            uploads.pop().result()
            shutil.rmtree(folder)

        try:
            return blocked(save, finish)
        finally:
            stager.close()

    kinds = ["blocking", "default", *["background"] * bench.is_cuda]
    tried = [_peer(functools.partial(with_dcp, kind)) for kind in kinds]
    best = min((seconds for seconds in tried if seconds is not None), default=None)
    return {
        "found": f"{ours * 1e3:.1f} ms for {size / 1e9:.1f} GB",
        "peers": f"dcp.async_save with its best pinned stager: {_shown(best, 1e3, 'ms')}",
        "target": "under 20 ms, and a tenth of DCP",
        "met": ours < 0.02 and best is not None and ours <= best / 10,
    }


def load(bench: Bench) -> Found:
    state = {
        f"w{n}": t.normal_() for n, t in enumerate(rates.matrices(bench, rates.writable(bench)))
    }
    size, last = sum(tensor.nbytes for tensor in state.values()), state[max(state)]
    right, folder = last.clone(), bench.work / "files"

    def rate(read: Callable[[], object]) -> float:
        times = []
        for _ in range(ROUNDS):
            last.zero_()
            rates.evict(folder)
            times.append(bench.seconds(read))
            expect(torch.equal(last, right), "a load gave other values")
        shutil.rmtree(folder)
        return size / median(times)

    def with_safetensors() -> float:
        from safetensors.torch import load_file, save_file

        folder.mkdir(exist_ok=True)
        save_file(state, folder / "state")
        return rate(lambda: last.copy_(load_file(folder / "state", str(bench.device))[max(state)]))

    def with_dcp() -> float:
        import torch.distributed.checkpoint

        dcp: Any = torch.distributed.checkpoint
        dcp.save(state, checkpoint_id=folder, no_dist=True)
        return rate(lambda: dcp.load(state, checkpoint_id=folder, no_dist=True))

    with Checkpointer(folder, codec="none") as checkpoints:
        checkpoints.save(1, state).wait()
        disk, link = rates.disk(folder), rates.link(bench, True)
        ours = rate(lambda: checkpoints.load(state, 1))
        path = bench.path_of(checkpoints, "load")
    peers = {"safetensors": _peer(with_safetensors), "DCP": _peer(with_dcp)}
    beside = {"disk": disk, "link": link, **peers}
    ahead = all(theirs is not None and ours > theirs for theirs in peers.values())
    return {
        "found": f"{size / 1e9:.1f} GB at {ours / 1e9:.1f} GB/s, by {path}",
        "peers": "; ".join(f"{name}: {_shown(it, 1e-9, 'GB/s')}" for name, it in beside.items()),
        "target": "90% of the slower of disk and link; ahead of safetensors and DCP",
        "met": ours >= 0.9 * min(disk, link) and ahead,
    }
