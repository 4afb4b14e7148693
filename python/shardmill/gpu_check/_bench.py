"""What all parts of the check share: the device, a scratch folder and made-up datasets."""

import contextlib
import gc
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import _cuda

VOCABULARY = 1000
# By name: the size of the vocabulary, which decides how wide ids are, and the codec.
DATASETS = {"zstd": (VOCABULARY, "zstd"), "raw": (VOCABULARY, "none"), "wide": (70_000, "none")}


class WrongError(Exception):
    """What the device did is not what it should have done."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise WrongError(otherwise)


@dataclass
class Bench:
    device: torch.device
    folder: Path
    small: bool

    def data(self, name: str) -> Path:
        return self.folder / "data" / name

    @property
    def work(self) -> Path:
        """A folder that is emptied after each part."""
        return self.folder / "work"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def clean(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        gc.collect()
        # After a kernel's crash every call fails, and the results so far must still be printed.
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()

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


def make_datasets(bench: Bench) -> dict[str, Any]:
    """Made-up documents are ingested."""
    random, tokens = np.random.default_rng(0), 40_000 if bench.small else 4_000_000
    for name, (size, codec) in DATASETS.items():
        words = [f"w{number}" for number in range(size)]
        vocabulary = {word: number for number, word in enumerate(words)}
        model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
        splitter = {"type": "WhitespaceSplit"}
        tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": splitter}
        (source := bench.folder / f"{name}-source").mkdir()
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
