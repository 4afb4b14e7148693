"""Bringing a step's figures to the host without waiting for the device.

Each figure is copied behind the work that makes it, and read some steps later, once it is there.
"""

import sys
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import InvalidError

if TYPE_CHECKING:
    import torch


class Later(NamedTuple):
    """A figure that is on its way. `read` waits unless it `is_ready`."""

    is_ready: Callable[[], bool]
    read: Callable[[], Any]


class Pending:
    """The figures of the steps that the device may still be computing, oldest first."""

    def __init__(self) -> None:
        self.steps: deque[list[Any]] = deque()

    def arrived(self, wait: bool) -> list[list[Any]]:
        """Takes out the steps that can be read at once, or with `wait` all of them."""
        found = []
        while self.steps and (wait or all(map(_is_ready, self.steps[0]))):
            found.append([it.read() if type(it) is Later else it for it in self.steps.popleft()])
        return found


def number(value: Any) -> float | Later | None:
    """A number, or a tensor or array of one."""
    return value if value is None or type(value) is float else _start(value, _as_number)


def rows(losses: Any) -> list[float] | Later:
    """A number for each row of a batch."""
    if getattr(losses, "ndim", 1) != 1:
        raise InvalidError(f"row_losses has one number a row, not the shape {tuple(losses.shape)}")
    if isinstance(losses, list | tuple) and any(map(is_on_gpu, losses)):
        losses = sys.modules["torch"].stack(losses).flatten()
    found: list[float] | Later = [] if losses is None else _start(losses, _as_list)
    return found


def read_now(value: Any) -> float | None:
    """As `number`, but it waits."""
    figure = number(value)
    return figure.read() if isinstance(figure, Later) else figure


def is_on_gpu(value: Any) -> bool:
    return bool(getattr(value, "is_cuda", False))


def mark(device: "torch.device", *, timed: bool = False) -> Any:
    """An event behind the work that this thread has queued on a GPU."""
    import torch

    event = torch.cuda.Event(enable_timing=timed)
    event.record(torch.cuda.current_stream(device))
    return event


def _start(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The copy is made now, as the loop may overwrite the value or give its memory away."""
    if hasattr(value, "full_tensor"):
        value = value.full_tensor()
    if is_on_gpu(value):
        # PyTorch gives this copy pinned memory from its cache.
        copy = value.detach().to("cpu", non_blocking=True)
        copied = mark(value.device)

        def read() -> Any:
            if not copied.query():
                copied.synchronize()
            return convert(copy)

        return Later(copied.query, read)
    if hasattr(value, "copy_to_host_async") and not value.is_ready():
        # An operation on a global array of JAX would need all processes to take part.
        copy = (value.addressable_data(0) if value.is_fully_replicated else value).copy()
        copy.copy_to_host_async()
        return Later(copy.is_ready, lambda: convert(copy))
    return convert(value)


def _is_ready(figure: Any) -> bool:
    return type(figure) is not Later or figure.is_ready()


def _as_number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _as_list(values: Any) -> list[float]:
    return list(values.tolist() if hasattr(values, "tolist") else values)
