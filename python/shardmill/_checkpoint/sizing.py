"""Guessing the size of a state's snapshot, without running any of the user's code."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from . import registry


class SizeEstimate:
    """About how many bytes all ranks save together of a state.

    It errs on the low side: what no handler knows, or only other ranks hold, counts for nothing.
    """

    def __init__(self, state: Any) -> None:
        self.bytes = 0
        # Whether the state looks like a trainer's, so that saves are likely to follow a load.
        self.is_training = False
        # An NVIDIA GPU that some of it is on.
        self.gpu: int | None = None
        self._queue = deque([state])
        # The values are kept so that no `id` is used twice.
        seen: dict[int, object] = {}
        while self._queue:
            value = self._queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._count(value)

    def include(self, values: Iterable[Any]) -> None:
        """Counts these too, each unless it has been counted."""
        self._queue.extend(values)

    def _count(self, value: Any) -> None:
        if handler := registry.handler_by_type_alone(value):
            handler.estimate(self, value)
        elif isinstance(value, dict):
            self.include(value.values())
        elif isinstance(value, list | tuple):
            self.include(value)
