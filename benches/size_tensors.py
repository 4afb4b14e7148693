"""A huge state, and one of many small tensors. Each case is a process, and prints its figures.

Usage: python -m benches.size_tensors CASE STORE STATE_FILE COPIES SCALE
       python -m benches.size_tensors small STORE TENSORS

The huge state is copies of the file's tensors, or of a share of their rows. Copy `n` is rolled by
`n` elements, so that no tile repeats, yet all copies can be saved from the memory of one.
"""

import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardmill
from shardmill.dcp import Reader, Writer

from .harness import peak_mib

MEMORY_BUDGET = 2 << 30
FIGURES: list[tuple[str, str, float]] = []


@contextmanager
def measured(name: str) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")
    before, start = peak_mib(), time.perf_counter()
    yield
    FIGURES.append((name, "s", time.perf_counter() - start))
    FIGURES.append((name, "MiB beyond the state", peak_mib() - before))


def copies_of(file: str, copies: str, scale: str) -> Iterator[tuple[str, torch.Tensor]]:
    for key, whole in load_file(file).items():
        tensor = whole[: round(len(whole) * float(scale))]
        flat = torch.cat([tensor.flatten(), tensor.flatten()[: int(copies)]])
        for n in range(int(copies)):
            yield f"{n}.{key}", flat[n : n + tensor.numel()].view(tensor.shape)


def save(store: str, *source: str) -> None:
    state = dict(copies_of(*source))
    checkpoints = shardmill.Checkpointer(store, codec="none", memory_budget=MEMORY_BUDGET)
    with measured("durable save"):
        saved = checkpoints.save(1, {"model": state}).wait()
    assert saved["bytes_written"] > 0.98 * sum(tensor.nbytes for tensor in state.values())


def load(store: str, *source: str) -> None:
    state = {key: torch.ones_like(tensor) for key, tensor in copies_of(*source)}
    with measured("cold load"):
        shardmill.Checkpointer(store).load({"model": state})
    assert all(torch.equal(state[key], tensor) for key, tensor in copies_of(*source))


def dcp_save(store: str, *source: str) -> None:
    state = dict(copies_of(*source))
    with measured("dcp.save"):
        dcp.save(state, storage_writer=Writer(store, codec="none"))


def dcp_load(store: str, *source: str) -> None:
    state = {key: torch.ones_like(tensor) for key, tensor in copies_of(*source)}
    with measured("dcp.load"):
        dcp.load(state, storage_reader=Reader(store))
    assert all(torch.equal(state[key], tensor) for key, tensor in copies_of(*source))


def dcp_own(folder: str, *source: str) -> None:
    """Writes DCP's own format, to be imported."""
    dcp.save(dict(copies_of(*source)), checkpoint_id=folder)


def reshard(store: str, *source: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torch.multiprocessing.spawn(load_columns, (port, store, source), nprocs=2)


def load_columns(rank: int, port: int, store: str, source: tuple[str, ...]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    state = {}
    for key, tensor in copies_of(*source):
        halves = tensor.chunk(2, -1)
        offset = [0] * (tensor.dim() - 1) + [rank * halves[0].shape[-1]]
        own = torch.ones(halves[rank].shape, dtype=tensor.dtype)
        state[key] = shardmill.Shard(own, tensor.shape, offset)
    dist.barrier()
    with measured("load as columns, each of 2 ranks"):
        shardmill.Checkpointer(store).load({"model": state})
    for key, tensor in copies_of(*source):
        assert torch.equal(state[key].tensor, tensor.chunk(2, -1)[rank])
    if rank == 0:
        print(json.dumps(FIGURES))
    dist.destroy_process_group()


def small(store: str, count: str) -> None:
    """Tensors of 1 KiB."""

    def state(rows: torch.Tensor) -> dict[str, dict[str, torch.Tensor]]:
        return {"model": {f"layers.{n // 100}.experts.{n % 100}": it for n, it in enumerate(rows)}}

    source, target = torch.randn(int(count), 16, 16), torch.zeros(int(count), 16, 16)
    saved, loaded, checkpoints = state(source), state(target), shardmill.Checkpointer(store)
    for step, name in enumerate(["first save", "second save"], 1):
        source.neg_()
        with measured(name):
            checkpoints.save(step, saved).wait()
    with measured("load"):
        shardmill.Checkpointer(store).load(loaded)
    assert torch.equal(source, target)


if __name__ == "__main__":
    cases = (save, load, reshard, dcp_save, dcp_load, dcp_own, small)
    {case.__name__: case for case in cases}[sys.argv[1]](*sys.argv[2:])
    if FIGURES:
        print(json.dumps(FIGURES))
