"""The checkpoint measurements. Each runs in a process of its own, and prints JSON.

Usage: python -m benches.checkpoint_cases CASE STATE_FILE SCRATCH_FOLDER
"""

import itertools
import json
import mmap
import os
import shutil
import socket
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import shardmill

from .harness import CORES, TOKENIZER, evict, peak_mib

ROUNDS = 5
Tensors = dict[str, torch.Tensor]


def train(file: Path, *texts: Path) -> dict[str, float]:
    """bf16 weights, with their fp32 master copy and moments after real AdamW steps."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(TOKENIZER)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for path in texts[:3]:
        with path.open() as lines:
            text = " ".join(json.loads(line)["text"] for line in itertools.islice(lines, 50))
        ids = tokenizer(text, truncation=True, return_tensors="pt").input_ids
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    state = {}
    for name, weight in model.named_parameters():
        state |= {f"weight.{name}": weight.detach().bfloat16(), f"master.{name}": weight.detach()}
        state |= {f"{f}.{name}": optimizer.state[weight][f] for f in ("exp_avg", "exp_avg_sq")}
    save_file(state, draft := file.with_suffix(".draft"))
    draft.rename(file)
    return {}


def read_state(file: Path) -> Tensors:
    return {key: tensor.clone() for key, tensor in load_file(file).items()}


def change(state: Tensors) -> None:
    """Flips every sign, so that a save can share nothing with the one before."""
    for tensor in state.values():
        tensor.neg_()


def nbytes(state: Tensors) -> int:
    return sum(tensor.nbytes for tensor in state.values())


class Stopwatch:
    def __init__(self) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.times[name].append(time.perf_counter() - start)

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.times.items()}


def bare_disk(path: Path, memory: mmap.mmap, write: bool) -> None:
    """What the disk can do: O_DIRECT from 8 threads, with no copy and no checksum."""
    file = os.open(path, os.O_DIRECT | os.O_RDWR | os.O_CREAT)
    if write:
        os.posix_fallocate(file, 0, len(memory))
    view, block, move = memoryview(memory), 8 << 20, os.pwritev if write else os.preadv
    with ThreadPoolExecutor(8) as threads:
        starts = range(0, len(memory), block)
        list(threads.map(lambda at: move(file, [view[at : at + block]], at), starts))
    os.fsync(file)
    os.close(file)


def remove(folder: Path) -> None:
    """Freeing blocks keeps the disk busy, so that is over before the next measurement."""
    shutil.rmtree(folder)
    os.sync()


def save_and_load(file: Path, folder: Path) -> dict[str, float]:
    state, timed = read_state(file), Stopwatch()
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    memory = mmap.mmap(-1, nbytes(state) // 4096 * 4096, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    torch.frombuffer(memory, dtype=torch.int64).random_()
    ours, peer = folder / "ours", folder / "peer"
    checkpoints = shardmill.Checkpointer(ours)
    with timed("first_save"):
        checkpoints.save(0, state).wait()

    def load(name: str, source: Path, run: Callable[[], object]) -> None:
        change(target)
        evict(source)
        with timed(name):
            run()
        assert all(torch.equal(target[key], tensor) for key, tensor in state.items())

    for step in range(1, ROUNDS + 1):
        change(state)
        remove(ours / "main")
        with timed("save"):
            checkpoints.save(step, state).wait()
        load("load", ours, lambda: shardmill.Checkpointer(ours).load(target))
        for setting, threads in (("default", 1), ("threads", CORES)):
            with timed(f"dcp_save {setting}"):
                dcp.save(state, storage_writer=dcp.FileSystemWriter(peer, thread_count=threads))
            load(f"dcp_load {setting}", peer, lambda: dcp.load(target, checkpoint_id=peer))
            remove(peer)
        peer.mkdir()
        with timed("safetensors_save"):
            save_file(state, peer / "state")
            with (peer / "state").open("rb") as written:
                os.fsync(written.fileno())
        remove(peer)
        peer.mkdir()
        for name in ("disk_write", "disk_read"):
            with timed(name):
                bare_disk(peer / "bytes", memory, write=name == "disk_write")
        remove(peer)
    medians = timed.medians()
    return medians | {"dcp_load": min(medians["dcp_load default"], medians["dcp_load threads"])}


def rows_to_columns(file: Path, folder: Path) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torch.multiprocessing.spawn(reshard, (port, file, folder), nprocs=2)
    return json.loads((folder / "result").read_text())


def reshard(rank: int, port: int, file: Path, folder: Path) -> None:
    def sharded(tensor: torch.Tensor, dim: int) -> Any:
        placement = [dtensor.Shard(min(dim, tensor.dim() - 1))]
        return dtensor.distribute_tensor(tensor, mesh, placement, src_data_rank=None).clone()

    def from_disk() -> int:
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    mesh, state, timed = dtensor.init_device_mesh("cpu", (2,)), load_file(file), Stopwatch()
    rows = {key: sharded(tensor, 0) for key, tensor in state.items()}
    with shardmill.Checkpointer(folder / "ours") as checkpoints:
        checkpoints.save(1, rows)
    dcp.save(rows, checkpoint_id=folder / "peer")
    del rows
    columns, read = {key: sharded(tensor, 1) for key, tensor in state.items()}, torch.zeros(())
    loads = {
        "load": lambda: shardmill.Checkpointer(folder / "ours").load(columns),
        "dcp_load": lambda: dcp.load(columns, checkpoint_id=folder / "peer"),
    }
    for _, (name, load) in itertools.product(range(ROUNDS), loads.items()):
        change({key: tensor.to_local() for key, tensor in columns.items()})
        evict(folder)
        dist.barrier()
        before = from_disk()
        with timed(name):
            load()
            dist.barrier()
        read += (from_disk() - before) * (name == "load") / ROUNDS / nbytes(state)
        for key, tensor in state.items():
            assert torch.equal(columns[key].to_local(), tensor.chunk(2, tensor.dim() - 1)[rank])
    dist.all_reduce(read)
    if rank == 0:
        (folder / "result").write_text(json.dumps(timed.medians() | {"read": read.item()}))
    dist.destroy_process_group()


class MasterWeights(torch.optim.Optimizer):
    """Holds the state as a mixed-precision optimizer does. Its step costs only its hooks."""

    def __init__(self, state: Tensors) -> None:
        names = [key.removeprefix("weight.") for key in state if key.startswith("weight.")]
        self.weights = {name: state[f"weight.{name}"] for name in names}
        super().__init__(self.weights.values(), {})
        for name, weight in self.weights.items():
            fields = ("master", "exp_avg", "exp_avg_sq")
            self.state[weight] = {field: state[f"{field}.{name}"] for field in fields}

    def step(self, closure: None = None) -> None:
        pass


def spin(until: Callable[[], bool]) -> None:
    """Pure Python, which holds the GIL and one core."""
    while not until():
        sum(range(10_000))


def pause(file: Path, folder: Path) -> dict[str, float]:
    state, timed = read_state(file), Stopwatch()
    optimizer = MasterWeights(state)
    trained = {"model": optimizer.weights, "optimizer": optimizer}
    source, copy = (torch.ones(nbytes(state), dtype=torch.uint8).numpy() for _ in range(2))
    checkpoints, steps = shardmill.Checkpointer(folder / "ours"), itertools.count()
    checkpoints.save(next(steps), trained).wait()

    def prepare() -> int:
        change(state)
        remove(folder / "ours/main")
        return next(steps)

    for _ in range(ROUNDS):
        with timed("memcpy"):
            copy[:] = source
        step = prepare()
        with timed("idle"):
            with timed("blocked"):
                saving = checkpoints.save(step, trained)
            saving.wait()
        step = prepare()
        with timed("busy"):
            spin(checkpoints.save(step, trained).done)
    del source, copy

    checkpoints.overlap(optimizer)
    checkpoints.save(prepare(), trained).wait()
    for _ in range(ROUNDS):
        saving = checkpoints.save(prepare(), trained)
        end = time.perf_counter() + 1
        spin(lambda end=end: time.perf_counter() > end)
        with timed("hook"):
            optimizer.step()
        timed.times["overlapped"].append(saving.blocked + timed.times["hook"][-1])
        saving.wait()
    checkpoints.close()

    # DCP at its best: a stager that keeps its buffers, after a first save has made them.
    stager = DefaultStager(StagingOptions(False, False, False, False))
    for name in ["dcp_first"] + ["dcp_blocked"] * ROUNDS:
        with timed(name):
            saving = dcp.async_save(state, checkpoint_id=folder / "peer", async_stager=stager)
        saving.result()
        remove(folder / "peer")
    return timed.medians()


def size(file: Path, folder: Path) -> dict[str, float]:
    def written(name: str) -> int:
        return sum(path.stat().st_size for path in (folder / name).rglob("*") if path.is_file())

    state, sizes = read_state(file), {}
    weights = {key: tensor for key, tensor in state.items() if tensor.dtype is torch.bfloat16}
    for name, tensors in [("bfloat16", weights), ("all", state)]:
        shardmill.Checkpointer(folder / name, codec="float").save(1, tensors).wait()
        sizes[name] = written(name) / nbytes(tensors)

    checkpoints = shardmill.Checkpointer(folder / "second", codec="none")
    checkpoints.save(1, state).wait()
    first, left = written("second"), nbytes(state) // 20
    # Whole tensors from all over the state, up to a twentieth of its bytes.
    for tensor in (list(state.values())[n] for n in torch.randperm(len(state)).tolist()):
        if tensor.nbytes <= left:
            left -= tensor.neg_().nbytes
    checkpoints.save(2, state).wait()
    return sizes | {"second": (written("second") - first) / nbytes(state)}


def memory(file: Path, folder: Path) -> dict[str, float]:
    state, peaks = read_state(file), []
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_mib()
    with shardmill.Checkpointer(folder, keep_last=1) as checkpoints:
        for step in range(100):
            change(state)
            checkpoints.save(step, state)
            peaks.append(peak_mib())
    return {"beyond": peaks[-1] - before - nbytes(state) / 2**20, "growth": peaks[-1] - peaks[9]}


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.manual_seed(0)
    cases = (train, save_and_load, rows_to_columns, pause, size, memory)
    run: Any = {case.__name__: case for case in cases}[sys.argv[1]]
    print(json.dumps(run(*map(Path, sys.argv[2:]))))
