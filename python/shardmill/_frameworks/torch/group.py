"""The ranks of a `torch.distributed` job, as the native store talks to them."""

import itertools
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ... import _native
from ..._errors import Error, InvalidError

# Most messages fit in the first round, which also carries the lengths. It is as long as the last
# few were, within these limits.
_SLOT, _LONGEST_SLOT = 128, 4096
_LENGTH = 8
# In a group that the user gave, this tells our messages from theirs.
_TAG = 0x5A4D
# A rank may wait for another's whole read of a checkpoint from a slow store.
_TIMEOUT = timedelta(hours=6)
_THREADS = Path("/proc/self/task")

_GLOO: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_CONNECTING = threading.Lock()
_COUNTS: Counter[str] = Counter()


def world() -> Any:
    """The default process group, if there is one."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


class TorchGroup:
    """The `Group` of a process group. One with a `tag` of its own may be used beside the others,
    on another thread."""

    def __init__(self, group: Any, tag: int = _TAG) -> None:
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidError("this rank is not a member of `group`")
        self._group = group
        self._tag = tag
        self._lengths = deque([_SLOT], maxlen=4)
        # The timeout of the next `all_gather`, if it is not the usual one.
        self._next_timeout: timedelta | None = None

    @property
    def timeout(self) -> timedelta | None:
        """How long the process group's own collectives wait, if its backends tell."""
        with suppress(AttributeError, RuntimeError, ValueError):
            backends = map(self._group._get_backend, self._group._device_types)
            longest: timedelta = max(backend.options._timeout for backend in backends)
            return longest
        return None

    def limit_next_wait(self) -> None:
        """Has the next `all_gather` wait for a rank only as long as those collectives would."""
        self._next_timeout = self.timeout

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Surrounds a call that all ranks make between two steps, and that may wait for storage.

        A rank is waited for as long as the job's own collectives would wait. Under NCCL the ranks
        also leave together, or the first would start its ten minutes in the next step.
        """
        self.limit_next_wait()
        try:
            yield
        except Exception:
            # It may have failed on this rank alone.
            with suppress(RuntimeError):
                self._leave_together()
            raise
        self._leave_together()

    def _leave_together(self) -> None:
        if dist.get_backend(self._group) != "gloo":
            self.all_gather(b"")
        self._next_timeout = None

    def all_gather(self, data: bytes) -> list[bytes]:
        framed = len(data).to_bytes(_LENGTH, "little") + data
        slot = max(self._lengths)
        heads = self._gather(framed[:slot].ljust(slot, b"\0"), [slot] * self.size)
        self._next_timeout = None
        ends = [_LENGTH + int.from_bytes(head[:_LENGTH], "little") for head in heads]
        roomy = max(ends) + _SLOT
        self._lengths.append(roomy if roomy <= _LONGEST_SLOT else _SLOT)
        if max(ends) > slot:
            tails = self._gather(framed[slot:], [max(end - slot, 0) for end in ends])
            heads = [head + tail for head, tail in zip(heads, tails, strict=True)]
        return [head[_LENGTH:end] for head, end in zip(heads, ends, strict=True)]

    def send_receive(self, data: bytearray, to: int, source: int) -> memoryview:
        # Each of the two swaps is a send and a receive.
        _COUNTS["uneven"] += 4
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._swap(torch.tensor([len(data)], device="cpu"), to, length, source)
        received = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._swap(torch.frombuffer(data, dtype=torch.uint8), to, received, source)
        return received.numpy().data

    def _swap(self, ours: torch.Tensor, to: int, theirs: torch.Tensor, source: int) -> None:
        group = self._on_cpu()
        works = [group.recv([theirs], source, self._tag)] if len(theirs) else []
        works += [group.send([ours], to, self._tag)] if len(ours) else []
        for work in works:
            work.wait(*filter(None, [self._next_timeout]))

    def _gather(self, data: bytes, sizes: list[int]) -> list[bytes]:
        """Each hop doubles what a rank knows. gloo's own all-gather would take a hop for every
        rank, and pad all messages to the longest."""
        rank, size, known = self.rank, self.size, 1
        # This rank's message comes first, and then those of the ranks after it.
        edges = [0, *itertools.accumulate(sizes[rank:] + sizes[:rank])]
        joined = bytearray(data.ljust(edges[-1]))
        memory = torch.frombuffer(joined, dtype=torch.uint8)
        while known < size:
            more = min(known, size - known)
            ours, theirs = memory[: edges[more]], memory[edges[known] : edges[known + more]]
            self._swap(ours, (rank - known) % size, theirs, (rank + known) % size)
            known += more
        whole = bytes(joined)
        messages = [whole[start:end] for start, end in itertools.pairwise(edges)]
        return messages[size - rank :] + messages[: size - rank]

    def _on_cpu(self) -> Any:
        """A group of our own, whose calls cannot be confused with the trainer's.

        `new_group` would not do. torch names groups by a counter, which would then move on these
        ranks alone, and the job's next `new_group` would hang.
        """
        is_apart = self._group is not world() or self._tag != _TAG
        if is_apart and "cpu:" in dist.get_backend_config(self._group):
            return self._group
        with _CONNECTING:
            if self._group not in _GLOO:
                store = self._group.get_group_store()
                _GLOO[self._group] = new_gloo(store, self.rank, self.size)
                self._wait_for_next_rank(store)
        return _GLOO[self._group]

    def _wait_for_next_rank(self, store: Any) -> None:
        """gloo's timeout for connecting is the group's long one. If any rank is missing, this ends
        the one before it in time, and the launcher then ends the others."""
        following, timeout = (self.rank + 1) % self.size, self.timeout or _TIMEOUT
        store.set(f"shardmill/present/{self.rank}", "")
        try:
            store.wait([f"shardmill/present/{following}"], timeout)
        except RuntimeError as error:
            raise Error(
                f"rank {following} has not joined within {timeout.total_seconds():.0f} s, the "
                "timeout of the process group; all ranks must make this call"
            ) from error


def new_gloo(store: Any, rank: int, size: int) -> Any:
    """A gloo group on the interface that NCCL would choose, in which two ranks connect only when
    they first talk. By itself gloo listens where the host name leads, and connects all pairs."""
    gloo: Any = dist.ProcessGroupGloo
    _, address = _native.job_interface()
    before = set(_THREADS.glob("*"))
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=True)]
    options._timeout = _TIMEOUT
    prefixed = dist.PrefixStore("shardmill/", store)  # type: ignore[attr-defined]
    group = gloo(prefixed, rank, size, options)
    for thread in set(_THREADS.glob("*")) - before:
        _stop_preempting(thread)
    return group


def uneven_calls() -> int:
    """How many of the calls that torch has counted were not made by every rank of their group."""
    return _COUNTS["uneven"]


def own_groups() -> list[Any]:
    """The groups that Shardmill has made, of which torch knows nothing."""
    return list(_GLOO.values())


def _stop_preempting(thread: Path) -> None:
    """gloo's network thread spins on a lock that a sender holds. If it has taken that sender's core
    on waking, the message waits for the scheduler's next tick, some ten times its own cost."""
    with suppress(OSError):
        if (thread / "comm").read_bytes().startswith(b"gloo_tcp_loop"):
            os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
