"""The handles on a save and on a snapshot."""

from typing import Any, Literal

from .. import _native
from .overlap import WriteCheck


class Saving:
    """A save that is under way, or over. Its methods involve no other rank.

    States:
        pending: It is only in memory.
        local: This rank's part is synced to `local_dir`. It is not durable yet.
        durable: It is committed in the store.
        superseded: A newer save took its place.
        failed: `wait` raises the reason.
    """

    def __init__(self, native: _native.Saving, blocked: float, versions: WriteCheck | None) -> None:
        self._native, self._versions = native, versions
        self.step: int = native.step
        #: The seconds that `save` took to return.
        self.blocked: float = blocked
        #: How many of them it waited for a free buffer.
        self.waited: float = native.waited

    @property
    def state(self) -> Literal["pending", "local", "durable", "superseded", "failed"]:
        """How far it has come. "local" means that this rank's part is in `local_dir`."""
        return self._native.stage()

    def wait_local(self) -> None:
        """Waits until this rank's part is in `local_dir`, or, if it goes elsewhere, is durable."""
        self._finish_check()
        self._native.wait_local()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._native.done()

    def wait(self) -> dict[str, Any]:
        """Waits until the checkpoint is durable.

        Gives its `id` and `step`, the `seconds` since the call of `save`, and this rank's `bytes`
        of tensors and `bytes_written`. A superseded save has the outcome of the one that took its
        place, and gives that one's step.
        """
        self._finish_check()
        return self._native.wait()

    def _finish_check(self) -> None:
        if self._versions:
            self._versions.finish()


class Snapshot:
    """A snapshot that is under way, or over. Its methods involve no other rank.

    States:
        skipped: The last snapshot or save was still on its way to some rank's disk or peer, or that
            rank was still allocating its memory.
        pending: It is being copied.
        local: This rank's part is in `local_dir`.
        replicated: Its peers have that part too. Without peers, this follows at once.
        lost: The disk is full or has failed, or a weight was not finite. A series of such snapshots
            gives one warning, and no error.
    """

    def __init__(
        self, native: _native.Snapshot, blocked: float, versions: WriteCheck | None
    ) -> None:
        self._native, self._versions = native, versions
        self.step: int = native.step
        #: The seconds that `snapshot` took to return.
        self.blocked: float = blocked

    @property
    def state(self) -> Literal["skipped", "pending", "local", "replicated", "lost"]:
        """How far this rank's part has come. All ranks skip a snapshot, or none does."""
        return self._native.stage()

    def wait_replicated(self) -> bool:
        """Waits until this rank's part is in `local_dir` and on its peers.

        It gives False if the snapshot was skipped, or did not get to one of those places.
        """
        if self._versions:
            self._versions.finish()
        return self._native.wait_replicated()
