"""Lending a state's memory to a save."""

from collections.abc import Callable, Sequence
from typing import Any

from .._errors import InvalidError
from . import keys
from .blocks import Block, Piece
from .declared import PerRank
from .walk import Finish, Hint, Walk


class Lent(Walk):
    """The native store reads `tensors`, `values` and `datasets`."""

    def __init__(self, rank: int, world_size: int, overlapped: Sequence[Any]) -> None:
        super().__init__(rank, world_size)
        self.tensors: list[tuple[Block, str | int, bool]] = []
        self.values: dict[str, str] = {}
        self.datasets: list[dict[str, str]] = []
        self._overlapped = overlapped
        self._later = {
            id(parameter)
            for optimizer in overlapped
            for group in optimizer.param_groups
            for parameter in group["params"]
        }

    def is_later(self, tensor: object) -> bool:
        return id(tensor) in self._later

    def piece(self, piece: Piece, hint: Hint) -> None:
        self.tensors.append((piece.block(loading=False)[0], hint.replicas, hint.later))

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

    def stateful(
        self, key: str, owner: object, visit: Callable[[], Finish], load: Callable[[Any], object]
    ) -> Finish:
        if type(owner).__module__.startswith("shardmill.") and hasattr(owner, "_datasets"):
            self.datasets += [data for data in owner._datasets() if data not in self.datasets]
        return visit()


def _nothing() -> None:
    return None


def lend(state: Any, rank: int = 0, world_size: int = 1, overlapped: Sequence[Any] = ()) -> Lent:
    """What the `overlapped` optimizers write may be copied after `save` returns."""
    lent = Lent(rank, world_size, overlapped)
    lent.run(state)
    return lent
