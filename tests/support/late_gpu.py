"""A stand-in for a GPU that runs some steps behind the host, with CPU tensors for its own."""

from collections import deque
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from shardmill._run import readback

from .device_waits import DeviceWaits

RUBBISH = -12345


class LateGpu(DeviceWaits):
    """Its stream runs a step's copies and events once `lag` more steps have begun, or when the host
    waits for an event, which `seen` then lists. Until then the target of a copy holds rubbish."""

    def __init__(self, lag, *groups):
        super().__init__(*groups)
        self.is_capturing = False
        self._lag, self._step, self._stream = lag, 0, deque()

    def begin_step(self):
        self._step += 1
        self.run(lambda: self._stream[0][0] <= self._step - self._lag)

    def queue(self, work):
        self._stream.append((self._step, work))

    def run(self, goes_on):
        while self._stream and goes_on():
            self._stream.popleft()[1]()

    def __enter__(self):
        self._patches = ExitStack()
        for owner, name, value in [
            (readback, "is_on_gpu", self.holds),
            (torch.cuda, "Event", lambda enable_timing: _Event(self, enable_timing)),
            (torch.cuda, "current_stream", lambda device: None),
            (torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing),
        ]:
            self._patches.enter_context(mock.patch.object(owner, name, value))
        super().__enter__()
        self._patches.enter_context(_Copies(self))
        return self

    def __exit__(self, *error):
        self._patches.close()
        super().__exit__(*error)


class _Event:
    """It refuses what CUDA does."""

    def __init__(self, gpu, is_timed):
        self._gpu, self._is_timed, self._is_done = gpu, is_timed, False

    def record(self, _stream):
        assert not self._gpu.is_capturing, "an event was recorded into a CUDA graph"
        self._gpu.queue(lambda: setattr(self, "_is_done", True))

    def query(self):
        assert not self._gpu.is_capturing, "an event was queried during a capture"
        return self._is_done

    def synchronize(self):
        self._gpu.note("synchronize")
        self._gpu.run(lambda: not self._is_done)

    def elapsed_time(self, end):
        assert all(it._is_timed and it._is_done for it in (self, end))
        return 1.0


class _Copies(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        is_download = func is torch.Tensor.to and args[1:] == ("cpu",)
        if not (is_download and kwargs == {"non_blocking": True} and self.gpu.holds(args[0])):
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            values = args[0].numpy().copy()
        target = np.full_like(values, RUBBISH)
        self.gpu.queue(lambda: np.copyto(target, values))
        return torch.from_numpy(target)
