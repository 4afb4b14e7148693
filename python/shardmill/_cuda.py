"""Where PyTorch's CUDA tensors and streams meet the native device paths. See `docs/gpu.md`."""

import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import _native
from ._batch import Batch
from ._errors import Error, InvalidError
from ._host import remember

Route = dict[str, str]

_DTYPES = {"int64": torch.int64, "int32": torch.int32, "bool": torch.bool}
# The counts that Python code branches on, and those of which the host only keeps a copy.
ON_HOST = ("step", "max_seqlen")
_ON_BOTH = ("loss_tokens", "cu_seqlens")
# A failed set-up is tried again after this long, and so by a later save and not for each tensor.
_RETRY_SECONDS = 10.0
# By device: when to try the set-up again, or None once it has succeeded.
_retry_at: dict[int, float | None] = {}
NOT_NVIDIA = {"path": "plain", "reason": "the device is not an NVIDIA GPU"}


def ordinal_of(tensor: torch.Tensor) -> int | None:
    """The NVIDIA GPU that a tensor is on. PyTorch calls AMD's devices cuda too."""
    return tensor.get_device() if tensor.is_cuda and not torch.version.hip else None


def current_stream(ordinal: int) -> int:
    """This thread's `CUstream` on a device. `torch.cuda.current_stream` takes far longer."""
    return torch._C._cuda_getCurrentRawStream(ordinal)


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's work goes into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a host tensor to `device`. A plain `.to` would wait for all work on the stream."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _is_plain_chosen() -> bool:
    return os.environ.get("SHARDMILL_GPU_PATH") == "plain"


def _warn(what: str, ordinal: int, reason: object) -> None:
    if not _is_plain_chosen():
        message = "%s use PyTorch's plain copies on cuda:%d: %s"
        logging.getLogger("shardmill").warning(message, what, ordinal, reason)


def has_native_path(ordinal: int) -> bool:
    """Whether saves and loads can take this device's memory as it is."""
    retry_at = _retry_at.get(ordinal, -math.inf)
    if retry_at is None or time.monotonic() < retry_at:
        return retry_at is None
    route = _native.prepare_checkpoints(ordinal)
    if route["path"] == "plain" and not _is_plain_chosen():
        # Memory is the likely lack, and PyTorch's allocator keeps all that it has ever used.
        torch.cuda.empty_cache()
        route = _native.prepare_checkpoints(ordinal)
    works = route["path"] != "plain"
    if not works and ordinal not in _retry_at:
        _warn("checkpoints", ordinal, route["reason"])
    _retry_at[ordinal] = None if works else time.monotonic() + _RETRY_SECONDS
    return works


class Feed:
    """Takes a loader's batches to the device of `like`. Only the first waits for that device."""

    def __init__(self, like: torch.Tensor) -> None:
        self._device, self._checked = like.device, False
        self._plain: Route = NOT_NVIDIA
        #: It is None if batches take PyTorch's copies.
        self.native: _native.Feed | None = None
        if (ordinal := ordinal_of(like)) is not None:
            self._ordinal = ordinal
            try:
                self.native = _native.Feed(ordinal)
            except Error as error:
                self._give_up(error)

    def route(self) -> Route:
        return self.native.route() if self.native else dict(self._plain)

    def next(self, loader: _native.Loader) -> Batch | None:
        if is_capturing(self._device):
            raise InvalidError(
                "a CUDA graph is being captured; take the batch outside the capture, and copy it "
                "into the graph's inputs"
            )
        batch = loader.next_on(self.native) if self.native else loader.next()
        return None if batch is None else self.tensors(batch, loader.batch_at)

    def tensors(self, batch: "_native.Staged | Batch", batch_at: Callable[[int], Batch]) -> Batch:
        """What the native loader gave, on the device. `batch_at` replaces one that proves wrong."""
        if not isinstance(batch, _native.Staged):
            return self.copy(batch)
        return self._filled(batch) if self._checked else self._first(batch, batch_at)

    def copy(self, arrays: dict[str, Any]) -> Batch:
        """Takes numpy arrays to the device by PyTorch's copies."""
        batch = {
            name: upload(torch.from_numpy(array), self._device)
            for name, array in arrays.items()
            if name not in ON_HOST
        }
        return _with_counts(batch, arrays)

    def _filled(self, staged: _native.Staged) -> Batch:
        # PyTorch's allocator does not track memory that it did not allocate, so `record_stream`
        # would do nothing for ours. These are ordinary tensors, filled on their own stream.
        batch = {
            name: torch.empty(shape, dtype=_DTYPES[dtype], device=self._device)
            for name, dtype, shape in staged.arrays()
        }
        addresses = [tensor.data_ptr() for tensor in batch.values()]
        staged.copy_to(current_stream(self._ordinal), addresses)
        return _with_counts(batch, staged.counts())

    def _first(self, staged: _native.Staged, batch_at: Callable[[int], Batch]) -> Batch:
        """The native side has compared it with the CPU's. This checks the way into tensors."""
        try:
            arrays = {
                name: np.frombuffer(data, dtype).reshape(shape)
                for (name, dtype, shape), data in zip(staged.arrays(), staged.read(), strict=True)
            }
            batch = self._filled(staged)
            if all(np.array_equal(batch[name].cpu().numpy(), arrays[name]) for name in arrays):
                self._checked = True
                return batch
            self._give_up("the first batch's tensors differed from the CPU's")
        except (Error, AttributeError) as error:
            self._give_up(error)
        return self.copy(batch_at(int(staged.counts()["step"])))

    def _give_up(self, reason: object) -> None:
        self.native, self._plain = None, {"path": "plain", "reason": str(reason)}
        _warn("batches", self._ordinal, reason)


def _with_counts(batch: Batch, arrays: dict[str, Any]) -> Batch:
    for name, array in arrays.items():
        if name in ON_HOST:
            batch[name] = torch.from_numpy(array)
        elif name in _ON_BOTH:
            remember(batch[name], array)
    return batch
