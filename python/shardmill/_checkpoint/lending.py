"""Lending a state's memory to a save."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _pretrained
from .._errors import InvalidError
from . import keys, values
from .blocks import Block, Piece
from .declared import PerRank
from .overlap import Overlap, VersionCheck
from .walk import Finish, Hint, Walk

if TYPE_CHECKING:
    from .buffers import Unstored


class Lent(Walk):
    """The native store reads the public attributes that this class adds."""

    def __init__(self, rank: int, world_size: int, overlap: Overlap | None = None) -> None:
        super().__init__(rank, world_size)
        self.tensors: list[tuple[Block, str | int, bool]] = []
        self.values: dict[str, str] = {}
        self.datasets: list[dict[str, str]] = []
        # The folders of optimizer state that this rank has loaded, and has changed since or not.
        self.changed: list[str] = []
        self.unchanged: list[str] = []
        self.versions: VersionCheck | None = None
        self._overlap = overlap
        self._overlapped = overlap.optimizers() if overlap else []
        self._owners: list[tuple[str, object]] = []
        self._later = {
            id(parameter)
            for optimizer in self._overlapped
            for group in optimizer.param_groups
            for parameter in group["params"]
        }

    def run(self, state: Any) -> Finish:
        if self._overlap:
            self._overlap.finish()
        finish = super().run(state)
        if self._overlap and self.copied_later:
            self.versions = self._overlap.watch(self.copied_later)
        return finish

    def files(self) -> dict[str, bytes]:
        """What an export needs besides the tensors. Only the first rank's files are stored."""
        return _pretrained.attachments(self._owners) if self.rank == 0 else {}

    def is_later(self, tensor: object) -> bool:
        return id(tensor) in self._later

    def piece(self, piece: Piece, hint: Hint) -> None:
        # Nothing would show a write to a numpy array, so that is always copied at once.
        later = hint.later and hasattr(piece.tensor, "_version")
        self.tensors.append((piece.block(loading=False)[0], hint.replicas, later))
        # A DTensor or a wrapper counts its writes apart from the tensors in it.
        if later and piece.tensor is not self.named[-1]:
            self.copied_later.append((piece.key, piece.tensor))

    def plain(self, key: str, value: Any, text: str, hint: Hint) -> Finish:
        if self.values.setdefault(key, text) != text:
            raise InvalidError(f"the state holds {key} twice; give its parts keys of their own")
        return _nothing

    def per_rank(self, key: str, value: PerRank, hint: Hint) -> Finish:
        return self.visit(keys.below(key, f"@{self.rank}"), value.value, Hint())

    def optimizer(self, key: str, optimizer: Any) -> Finish:
        from .optimizers import save_optimizer

        save_optimizer(self, key, optimizer, later=optimizer in self._overlapped)
        return _nothing

    def annotate(self, key: str, value: object) -> None:
        if text := values.encode(key, value):
            self.values.setdefault(keys.ANNOTATIONS + key, text)

    def numbered(self, key: str, optimizer: Any) -> Finish:
        from .numbered import save_numbered

        return save_numbered(self, key, optimizer)

    def order(self, key: str, optimizer: Any) -> None:
        from .numbered import save_order

        save_order(self, key, optimizer)

    def wrapper(self, key: str, tensor: Any) -> None:
        from .subclasses import describe

        self.annotate(key, describe(tensor))

    def unstored(self, key: str, buffer: "Unstored") -> None:
        from .buffers import summary_to_save

        self.annotate(key, summary_to_save(buffer))

    def stateful(
        self, key: str, owner: object, visit: Callable[[], Finish], load: Callable[[Any], object]
    ) -> Finish:
        self._owners.append((key, owner))
        if type(owner).__module__.startswith("shardmill.") and hasattr(owner, "_datasets"):
            self.datasets += [data for data in owner._datasets() if data not in self.datasets]
        return visit()


def _nothing() -> None:
    return None


def lend(state: Any, rank: int = 0, world_size: int = 1, overlap: Overlap | None = None) -> Lent:
    """What the optimizers of `overlap` write may be copied after `save` returns."""
    lent = Lent(rank, world_size, overlap)
    lent.run(state)
    return lent
