"""The ranks of a `torch.distributed` job, as the native store talks to them."""

import weakref
from collections import deque
from datetime import timedelta
from typing import Any

from .._errors import InvalidError
from .._layout import distributed

# Most messages fit in the first round, which also carries the lengths. It is as long as the last
# few were, within these limits.
_SLOT, _LONGEST_SLOT = 128, 4096
_LENGTH = 8
# A rank may wait for another's whole read of a checkpoint from a slow store.
_TIMEOUT = timedelta(hours=6)

_GLOO: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def world() -> Any:
    """The default process group, if there is one. This never imports torch."""
    dist = distributed()
    return dist.group.WORLD if dist else None


class Ranks:
    def __init__(self, group: Any) -> None:
        import torch.distributed as dist

        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidError("this rank is not a member of `group`")
        self._group = group
        self._lengths = deque([_SLOT], maxlen=4)

    def all_gather(self, data: bytes) -> list[bytes]:
        framed = len(data).to_bytes(_LENGTH, "little") + data
        slot = max(self._lengths)
        heads = self._gather(framed[:slot], slot)
        ends = [_LENGTH + int.from_bytes(head[:_LENGTH], "little") for head in heads]
        roomy = max(ends) + _SLOT
        self._lengths.append(roomy if roomy <= _LONGEST_SLOT else _SLOT)
        rest = max(ends) - slot
        tails = self._gather(framed[slot:], rest) if rest > 0 else [b""] * self.size
        return [(a + b)[_LENGTH:end] for a, b, end in zip(heads, tails, ends, strict=True)]

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        import torch
        import torch.distributed as dist

        ours = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        theirs = torch.empty((self.size, size), dtype=torch.uint8, device="cpu")
        dist.all_gather(list(theirs), ours, self._on_cpu())
        return [row.tobytes() for row in theirs.numpy()]

    def _on_cpu(self) -> Any:
        """A group of our own, whose calls cannot be confused with the trainer's."""
        import torch.distributed as dist

        if self._group is not world() and "cpu:" in dist.get_backend_config(self._group):
            return self._group
        if self._group not in _GLOO:
            _GLOO[self._group] = dist.new_group(
                dist.get_process_group_ranks(self._group),
                timeout=_TIMEOUT,
                backend="gloo",
                use_local_synchronization=self._group is not world(),
            )
        return _GLOO[self._group]


def cpu_group(group: Any = None) -> Ranks | None:
    """The ranks of `group`, by default all. None for a process on its own."""
    group = world() if group is None else group
    ranks = None if group is None else Ranks(group)
    return ranks if ranks and ranks.size > 1 else None
