"""Timing the parts of a step in which a rank cannot be waiting for another.

Ranks meet in a step's collectives, so the whole step takes equally long on all. What differs is the
time until the forward pass, that pass itself unless the model is sharded, and the time from the
optimizer's step on. On a GPU the last two are taken by its events, which are read once it has
reached them. No event is recorded while a CUDA graph is captured, and a replay calls no hook.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from . import readback


class OwnWorkTimer:
    def __init__(self, modules: Sequence[torch.nn.Module], optimizers: Sequence[Any]) -> None:
        weights = [weight for module in modules for weight in module.parameters()]
        self._gpu = next((weight.device for weight in weights if readback.is_on_gpu(weight)), None)
        is_sharded = any(hasattr(weight, "placements") for weight in weights)
        self._hooks: list[Any] = []
        self._began: float | None = None
        self._prelude: float | None = None
        self._spans: list[tuple[Any, Any]] = []
        self._open: Any = None
        self._stepping: Any = None
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.append(module.register_forward_pre_hook(self._enter, prepend=True))
            inner = module.module if isinstance(module, DistributedDataParallel) else None
            if not (inner is None or is_sharded or isinstance(inner, torch.jit.ScriptModule)):
                self._hooks.append(inner.register_forward_pre_hook(self._forward))
                self._hooks.append(inner.register_forward_hook(self._forwarded))
        self._hooks += [each.register_step_pre_hook(self._step) for each in optimizers]

    def begin(self) -> None:
        self._began, self._prelude, self._spans = time.perf_counter(), None, []
        self._open = self._stepping = None

    def end(self) -> float | readback.Later | None:
        """The seconds of those parts since `begin`, if there were any."""
        self._began = None
        spans = self._spans + ([] if self._stepping is None else [(self._stepping, self._now())])
        if not spans:
            return self._prelude
        prelude = self._prelude or 0.0
        if self._gpu is None:
            return float(sum((end - start for start, end in spans), prelude))

        def read() -> float:
            for _, end in spans:
                if not end.query():
                    end.synchronize()
            return float(sum((start.elapsed_time(end) / 1e3 for start, end in spans), prelude))

        return readback.Later(lambda: all(end.query() for _, end in spans), read)

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _is_timing(self) -> bool:
        # A compiler that traces a hook finds nothing in it.
        if torch.compiler.is_compiling() or self._began is None:
            return False
        return self._gpu is None or not torch.cuda.is_current_stream_capturing()

    def _now(self) -> Any:
        return time.perf_counter() if self._gpu is None else readback.mark(self._gpu, timed=True)

    def _enter(self, *_: object) -> None:
        if self._is_timing() and self._prelude is None and self._began is not None:
            self._prelude = time.perf_counter() - self._began

    def _forward(self, *_: object) -> None:
        if self._is_timing():
            self._open = self._now()

    def _forwarded(self, *_: object) -> None:
        if self._is_timing() and self._open is not None:
            self._spans.append((self._open, self._now()))
            self._open = None

    def _step(self, *_: object) -> None:
        if self._is_timing() and self._stepping is None:
            self._stepping = self._now()
