"""One training job on an emulated accelerator: `python -m benches.storage_job SETTINGS_AS_JSON`.

It says when it is ready, starts at a line on stdin, and prints what happened as JSON.
"""

import itertools
import json
import mmap
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

# A step of 200 ms on these takes a million tokens a second.
STEP_SECONDS, ROWS, LENGTH = 0.2, 98, 2048
# The loader's, to read as many seconds ahead at ten times the tokens.
TENFOLD_BUDGET = {"memory_budget": 3 << 29}
Tensors = dict[str, torch.Tensor]


@dataclass
class Job:
    contender: str
    mount: str
    local: str | None  # a folder on the node's own disk
    state_file: str | None
    state_share: float  # of its bytes, for a quick run
    seconds: float
    saves: list[float]  # when they are due
    drain: float = 0  # how long to wait for the last save, after the clock has stopped
    reads: bool = True  # or one batch is repeated
    times: int = 1  # the tokens of a step
    copies: int = 1  # of the state
    start: float = 0
    saved: dict[int, float] = field(default_factory=dict)  # by step: when, and when durable
    durable: dict[int, float] = field(default_factory=dict)

    def now(self) -> float:
        return time.perf_counter() - self.start

    def note_durable(self, step: int) -> None:
        self.durable[step] = self.now()


class Contender(Protocol):
    batches: Iterator[torch.Tensor]

    def save(self, step: int) -> None: ...

    def before_update(self) -> None:
        """Returns once the state may change, at the end of the step after a save."""

    def stats(self) -> dict[str, Any]: ...


class Shardmill:
    def __init__(self, job: Job, state: Tensors) -> None:
        import shardmill

        self.job = job
        cache_dir, local_dir = (job.local and f"{job.local}/{it}" for it in ("cache", "saves"))
        budget = TENFOLD_BUDGET if job.times > 1 else {}
        self.loader = shardmill.Loader(
            f"{job.mount}/data", LENGTH, ROWS * job.times, cache_dir=cache_dir, **budget
        )
        self.batches = (batch["input_ids"] for batch in self.loader)
        if not job.reads:
            self.batches = itertools.repeat(next(self.batches))
        if state:
            from .checkpoint_cases import MasterWeights

            self.optimizer = MasterWeights(state)
            self.state = {
                "model": self.optimizer.weights,
                "optimizer": self.optimizer,
                "loader": self.loader,
            }
            self.checkpoints = shardmill.Checkpointer(
                f"{job.mount}/saves", keep_last=1, local_dir=local_dir
            )
            self.checkpoints.load(self.state)
            self.checkpoints.overlap(self.optimizer)

    @staticmethod
    def warm_up() -> None:
        from .checkpoint_cases import MasterWeights

        # The first optimizer of a process imports torch's compiler.
        fields = ("weight", "master", "exp_avg", "exp_avg_sq")
        MasterWeights({f"{name}.w": torch.zeros(1) for name in fields}).step()

    def save(self, step: int) -> None:
        import shardmill

        def watch() -> None:
            # One that was superseded has no time of its own.
            with suppress(shardmill.Error):
                if saving.wait()["step"] == step:
                    self.job.note_durable(step)

        saving = self.checkpoints.save(step, self.state)
        in_background(watch)

    def before_update(self) -> None:
        self.optimizer.step()

    def stats(self) -> dict[str, Any]:
        return self.loader.stats()


def in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()


def read_state(file: str, share: float) -> Tensors:
    """Reads a safetensors file into memory that, like a GPU's, is not given to forked workers."""
    state = {}
    with open(file, "rb") as source:
        header = json.loads(source.read(int.from_bytes(source.read(8), "little")))
        header.pop("__metadata__", None)
        start, size = source.tell(), max(it["data_offsets"][1] for it in header.values())
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)
        memory.madvise(mmap.MADV_HUGEPAGE)
        for key, entry in header.items():
            (first, end), (rows, *others) = entry["data_offsets"], entry["shape"]
            kept = max(1, round(rows * share))
            view = memoryview(memory)[first : first + (end - first) // rows * kept]
            source.seek(start + first)
            source.readinto(view)
            dtype = {"F32": torch.float32, "BF16": torch.bfloat16}[entry["dtype"]]
            state[key] = torch.frombuffer(view, dtype=dtype).view(kept, *others)
    return state


def multiplied(file: str, share: float, times: int) -> Tensors:
    """The state, and further copies of it that share its memory and have a `#` in their keys."""
    from .size_tensors import copies_of

    copies = ((*key.split(".", 1), it) for key, it in copies_of(file, str(times), str(share)))
    return {key if n == "0" else f"{key}#{n}": tensor for n, key, tensor in copies}


def change(state: Tensors) -> None:
    """Moves every number to the next that its type has, so no save repeats any earlier one."""
    for tensor in (tensor for key, tensor in state.items() if "#" not in key):
        tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32).add_(1)


def train(job: Job, state: Tensors, make: Callable[[Job, Tensors], Contender]) -> dict[str, Any]:
    """A step is the sleep, and before a save the change of the state. All else is lost time."""
    losses: list[tuple[str, float, float]] = []  # what for, from when, and for how long
    due, step = list(job.saves), 0

    def lose(cause: str, call: Callable[[], Any]) -> Any:
        start = job.now()
        result = call()
        losses.append((cause, start, job.now() - start))
        return result

    contender = lose("start", lambda: make(job, state))
    in_steps = 0.0
    while job.now() < job.seconds:
        step += 1
        batch = lose("data" if step > 1 else "start", lambda: next(contender.batches))
        assert batch.dtype == torch.int64 and len(batch) == ROWS * job.times
        assert batch.shape[1] >= LENGTH
        start = job.now()
        time.sleep(STEP_SECONDS)
        in_steps += job.now() - start
        if step - 1 in job.saved:
            lose("save", contender.before_update)
        if due and job.now() >= due[0]:
            start = job.now()
            change(state)
            in_steps += job.now() - start
            job.saved[step] = job.now()
            due = [at for at in due if at > job.saved[step]]
            lose("save", lambda step=step: contender.save(step))
    seconds = job.now()
    while job.saved and max(job.saved) not in job.durable and job.now() < seconds + job.drain:
        time.sleep(0.1)
    return {
        "seconds": seconds,
        "in_steps": in_steps,
        "steps": step,
        "losses": losses,
        "saves": [(at, job.durable.get(step)) for step, at in job.saved.items()],
        "state_bytes": sum(tensor.nbytes for tensor in state.values()),
        "stats": contender.stats(),
    }


def main() -> None:
    from .storage_peers import LitData, Memmap

    warnings.filterwarnings("ignore", "torch.distributed is disabled|This DataLoader will create")
    job = Job(**json.loads(sys.argv[1]))
    make: Any = {"shardmill": Shardmill, "litdata": LitData, "memmap": Memmap}[job.contender]
    make.warm_up()
    state: Tensors = {}
    if job.state_file and job.copies > 1:
        state = multiplied(job.state_file, job.state_share, job.copies)
    elif job.state_file:
        state = read_state(job.state_file, job.state_share)
    if job.local:
        Path(job.local).mkdir()
    print("ready", flush=True)
    sys.stdin.readline()
    job.start = time.perf_counter()
    print(json.dumps(train(job, state, make)), flush=True)
    # Saves that are under way no longer count.
    os._exit(0)


if __name__ == "__main__":
    main()
