"""What all parts of the check share: the device, a scratch folder and made-up datasets."""

import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import Checkpointer, __version__, _cuda
from . import _worker

Found = dict[str, Any]
"""What a part gives: a sentence under `found`, and any figures."""

VOCABULARY = 1000
# By name: the size of the vocabulary, which decides how wide ids are, and the codec.
DATASETS = {"zstd": (VOCABULARY, "zstd"), "raw": (VOCABULARY, "none"), "wide": (70_000, "none")}


MEMORY_DISK = Path("/dev/shm")
# The settings that the report may show, since they bear on the results and are no secrets.
SETTINGS = ("SHARDMILL_GPU_PATH", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class WrongError(Exception):
    """What the device did is not what it should have done."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise WrongError(otherwise)


def run_all(cases: Mapping[str, Callable[[], object]]) -> Found:
    """Runs each case, also after another has failed."""
    failures = []
    for name, case in cases.items():
        try:
            case()
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{name}: {type(error).__name__}: {error}")
    expect(not failures, "\n".join(failures))
    return {"found": ", ".join(cases)}


class Bench:
    """`folder` has the datasets, and `work` is one part's own. Only computing opens the device."""

    def __init__(self, kind: str, folder: str | Path, work: str | Path, small: bool) -> None:
        self.kind, self.folder, self.work, self.small = kind, Path(folder), Path(work), small
        self.is_cuda = kind == "cuda"
        self.device = torch.device("cuda:0" if self.is_cuda else "cpu")

    def data(self, name: str) -> Path:
        return self.folder / "data" / name

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.is_cuda else "the CPU"

    def spawn(self, function: str, **arguments: Any) -> list[Found]:
        """Calls a function in a new process, or with `ranks` in so many, each with its `rank`."""
        fields = {"kind": self.kind, "folder": self.folder, "work": self.work, "small": self.small}
        folder, started = Path(tempfile.mkdtemp(dir=self.work)), {}
        for rank in range(arguments.get("ranks", 1)):
            own = {"rank": rank} if "ranks" in arguments else {}
            result = folder / f"{rank}.json"
            command = _worker.command(function, fields, result, **arguments, **own)
            started[result] = subprocess.Popen(command)
        while None in (statuses := [process.poll() for process in started.values()]):
            # The others would wait for a rank that has failed.
            for process in started.values() if any(statuses) else ():
                process.kill()
            time.sleep(0.1)
        return [_worker.read_result(result, process.wait()) for result, process in started.items()]

    def memory_disk(self) -> "tempfile.TemporaryDirectory[str]":
        """A folder in memory, unless that is as small as a container's is by default."""
        is_roomy = MEMORY_DISK.is_dir() and shutil.disk_usage(MEMORY_DISK).free > 1 << 30
        return tempfile.TemporaryDirectory("", "gpu-check-", MEMORY_DISK if is_roomy else self.work)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Makes it an error for a PyTorch call to wait for the device."""
        if self.is_cuda:
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            if self.is_cuda:
                torch.cuda.set_sync_debug_mode("default")

    def side_stream(self) -> contextlib.AbstractContextManager[object]:
        """A new stream, which starts after the work that is queued now."""
        if not self.is_cuda:
            return contextlib.nullcontext()
        self.wait()
        return torch.cuda.stream(torch.cuda.Stream(self.device))

    def captured(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """A function that replays the CUDA graph of `step`. The capture itself computes nothing."""
        if not self.is_cuda:
            return step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = step()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay

    def is_busy(self) -> bool:
        return self.is_cuda and not torch.cuda.current_stream(self.device).query()

    def wait(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    def seconds(self, work: Callable[[], object]) -> float:
        """From an idle device until it is idle again."""
        self.wait()
        start = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - start

    def busy(self, seconds: float) -> Callable[[], None]:
        """A function that queues about that much computing."""
        side = 64 if self.small else 4096
        left = torch.ones(side, side, device=self.device, dtype=torch.bfloat16)
        out = torch.empty_like(left)

        def multiply(times: int) -> None:
            for _ in range(times):
                torch.mm(left, left, out=out)

        each = min(self.seconds(lambda: multiply(20)) for _ in range(3)) / 20
        times = 1 + int((min(seconds, 0.002) if self.small else seconds) / each)
        return lambda: multiply(times)

    def path(self, route: Mapping[str, str] | None) -> str:
        """Names the path that was taken. Plain copies hide a fault, so here they are one."""
        if _cuda.ordinal_of(torch.empty(0, device=self.device)) is None:
            return "no GPU"
        if route is None or route["path"] == "plain":
            raise WrongError(f"the device path was not taken: {route}")
        return f"{route['path']} ({route['reason']})"

    def path_of(self, checkpoints: Checkpointer, call: str) -> str:
        """The same for the last "save" or "load"."""
        return self.path((checkpoints.stats()["device"] or {}).get(call))


def machine(bench: Bench) -> Found:
    facts = {"shardmill": __version__, "Python": platform.python_version()}
    facts |= {"torch": str(torch.__version__), "numpy": np.__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        facts["transformers"] = importlib.metadata.version("transformers")
    facts |= {"system": platform.platform(), "cores": str(len(os.sched_getaffinity(0)))}
    facts |= {name: os.environ[name] for name in SETTINGS if name in os.environ}
    lines = [", ".join(f"{name} {fact}" for name, fact in facts.items())]
    if not bench.is_cuda:
        return {"found": f"the CPU\n{lines[0]}"}
    if torch.version.hip or not torch.cuda.is_available():
        return {"error": "PyTorch finds no NVIDIA GPU", "found": lines[0]}
    print(lines[0])
    card = torch.cuda.get_device_properties(bench.device)
    lines[:0] = [
        f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 2**30:.0f} GiB, "
        f"compute capability {card.major}.{card.minor}, CUDA {torch.version.cuda}"
    ]
    with contextlib.suppress(OSError):
        lines.append(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0])
    expect(torch.ones(2, device=bench.device).sum().item() == 2, "a sum on the device was wrong")
    return {"found": "\n".join(lines)}


def make_datasets(bench: Bench) -> Found:
    random, tokens = np.random.default_rng(0), 40_000 if bench.small else 4_000_000
    for name, (size, codec) in DATASETS.items():
        words = [f"w{number}" for number in range(size)]
        vocabulary = {word: number for number, word in enumerate(words)}
        model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
        splitter = {"type": "WhitespaceSplit"}
        tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": splitter}
        (source := bench.work / name).mkdir()
        (source / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
        with (source / "text.jsonl").open("w") as file:
            for length in random.integers(1, 800, tokens // 400):
                ids = (size - 1 - random.integers(0, 200, length)).tolist()
                print(json.dumps({"text": " ".join(words[n] for n in ids)}), file=file)
        command: list[Any] = [sys.executable, "-m", "shardmill", "ingest", source / "text.jsonl"]
        command += ["--tokenizer", source / "tokenizer.json", "--eos", "0", "--codec", codec]
        done = subprocess.run([*command, "--out", bench.data(name)], capture_output=True, text=True)
        expect(done.returncode == 0, done.stderr)
    return {"found": f"{len(DATASETS)} datasets of about {tokens} tokens"}
