"""The ranks that save and load together, as the native store talks to them."""

from typing import Protocol, cast

from .._errors import InvalidError
from . import registry


class Group(Protocol):
    """Some ranks of a job. The native store builds its votes and broadcasts on `all_gather`.

    The ranks of a load share their reads if it also has `send_receive(data, to, source)`, which
    sends a bytearray to rank `to`, and returns the bytes that rank `source` sends in its own call.
    It may also have `timeout`, the `timedelta` for which the job's own collectives wait,
    `limit_next_wait()`, which gives the next `all_gather` that timeout, and `between_steps()`, a
    context manager that surrounds each save.
    """

    rank: int
    size: int

    def all_gather(self, data: bytes) -> list[bytes]:
        """The messages of all ranks, in their order. Messages may differ in length."""


def meet(group: Group | None) -> None:
    """Precedes a call in which ranks may wait long for each other's storage. A rank that does not
    come to it at all is waited for only as long as in the job's own collectives."""
    if group is not None and hasattr(group, "limit_next_wait"):
        group.limit_next_wait()
        group.all_gather(b"")


def find_group(given: object = None) -> Group | None:
    """The ranks of a framework's process group, or by default of the job if one has been joined."""
    if isinstance(getattr(given, "rank", None), int) and hasattr(given, "all_gather"):
        return cast(Group, given)
    for hooks in registry.hooks():
        if (group := hooks.group(given)) is not None:
            return cast(Group, group)
    if given is not None:
        raise InvalidError(f"group must be a process group of this job, not {given!r:.80}")
    return None


def cpu_group(given: object = None) -> Group | None:
    """As `find_group`, but None for a process on its own."""
    group = find_group(given)
    return group if group is not None and group.size > 1 else None
