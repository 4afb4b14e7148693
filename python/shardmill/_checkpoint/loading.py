"""Saying where a checkpoint's contents should go, and putting its plain values in place."""

import bisect
import functools
import importlib.util
import logging
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, MutableMapping
from typing import TYPE_CHECKING, Any

from .. import _native, _pretrained
from .._errors import InvalidError
from . import keys, schedules, values
from .blocks import Block, Piece, gpu_of, new_array
from .declared import PerRank
from .walk import Finish, Hint, Walk, like

if TYPE_CHECKING:
    from .buffers import Unstored


class Loading:
    """One load of a state. `want` is asked once for each checkpoint that is tried."""

    def __init__(self, state: Any, rank: int = 0, world_size: int = 1) -> None:
        self._state, self._rank, self._world_size = state, rank, world_size
        self._tried: tuple[Receiver, Finish] | None = None
        # How tensors reached a GPU. The native store sets it if they were its to fill.
        self.route: dict[str, str] | None = None

    def want(self, stored: _native.Stored) -> tuple[list[Block], list[str], list[str]]:
        """The memory to fill, the values to find, and the prefixes left unloaded on purpose."""
        self._tried = None
        receiver = Receiver(stored, self._rank, self._world_size)
        self._tried = receiver, receiver.run(self._state)
        return receiver.blocks, receiver.wanted, receiver.ignored

    def finish(self) -> None:
        """Completes the load, once all ranks have verified what they read."""
        if self._tried:
            (receiver, finish), self._tried = self._tried, None
            if self.route is None and (gpu := gpu_of(receiver.blocks)) is not None:
                self.route = _native.checkpoint_route(gpu)
            for write_back in receiver.write_backs:
                write_back()
            finish()


class Receiver(Walk):
    is_loading = True

    def __init__(self, stored: _native.Stored, rank: int, world_size: int) -> None:
        super().__init__(rank, world_size)
        self.selects, self.file = stored.selects, stored.file
        self.tensors, self.texts = stored.tensors(), stored.values()
        self.blocks: list[Block] = []
        self.wanted: list[str] = []
        self.ignored: list[str] = []
        self.write_backs: list[Callable[[], object]] = []
        # By key, the weights that are stored in another form, with what gives their stored pieces.
        self.converted: dict[str, Callable[[Piece], Iterable[Piece]]] = {}
        self._keys = sorted([*self.tensors, *self.texts])
        self._annotations = stored.annotations()
        self._annotated = sorted(self._annotations)
        self._takes_all = False
        self._saved_on = stored.world_size
        self._found = 0
        self._made: list[str] = []

    def run(self, state: Any) -> Finish:
        if isinstance(state, MutableMapping) and not state:
            self._takes_all = True
            finish = self._adopt("")
            return lambda: state.update(finish())
        finish = super().run(state)
        moments = next((key for key in self._made if "/state/#" in key), None)
        if moments and any(hasattr(tensor, "placements") for tensor in self.named):
            raise InvalidError(
                f"{moments} has no tensor to go into, and its parameter may be sharded; put the "
                "optimizer itself in the state, not a wrapper, or let it take one step first"
            )
        return finish

    def warn(self, message: str) -> None:
        if self.rank == 0:
            logging.getLogger("shardmill").warning("%s", message)

    def warn_of_changes(self, what: str, old: dict[str, Any], new: dict[str, Any]) -> None:
        changes = [
            f"{name} {old.get(name, 'unset')} -> {value}"
            for name, value in new.items()
            if name not in old
            or values.encode(what, old[name], inline=True)
            != values.encode(what, value, inline=True)
        ]
        if changes:
            self.warn(f"the load overwrote settings of {what}: {', '.join(changes)}")

    def _under(self, key: str) -> range:
        return _places_under(self._keys, key)

    def annotation(self, key: str) -> Any:
        """What the save has recorded about `key`, or None."""
        text = self._annotations.get(key)
        return None if text is None else values.decode(key, text)

    def annotations_under(self, key: str) -> list[Any]:
        return [self.annotation(self._annotated[n]) for n in _places_under(self._annotated, key)]

    def has(self, key: str) -> bool:
        is_leaf = key in self.tensors or key in self.texts or key in self.converted
        return is_leaf or bool(self._under(key))

    def stored_as(self, key: str, other: str) -> str:
        return other if self.selects(key) and not self.has(key) and self.has(other) else key

    def pass_over(self, key: str, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            found = (level for level in self.levels(key) if re.search(pattern, level))
            self.ignored += [keys.below(key, level) for level in found]

    def levels(self, key: str) -> list[str]:
        """The stored levels right below `key`."""
        skip = len(keys.below(key, ""))
        return list(dict.fromkeys(self._keys[n][skip:].split("/")[0] for n in self._under(key)))

    def text(self, key: str) -> str | None:
        """Asks for a plain value, whose absence the native store reports."""
        self.wanted.append(key)
        self._found += key in self.texts
        return self.texts.get(key)

    def branch(self, key: str) -> None:
        # A rank that had none of these entries stored an empty container.
        if self.texts.get(key) in ("{}", "[]", '{"$ordered":[]}'):
            self.wanted.append(key)

    def piece(self, piece: Piece, hint: Hint) -> None:
        convert = self.converted.get(piece.key)
        for stored in convert(piece) if convert else (piece,):
            self._fill(stored)

    def _fill(self, piece: Piece) -> None:
        if self.selects(piece.key):
            block, write_back = piece.block(loading=True)
            self.blocks.append(block)
            if piece.key in self.tensors:
                self._found += 1
                self.write_backs += [write_back] if write_back else []

    def plain(self, key: str, value: Any, text: str, hint: Hint) -> Finish:
        if not self.has(key):
            self.wanted.append(key)
            return lambda: value
        finish = self._adopt(key)

        def replace() -> Any:
            new = finish()
            both = hint.in_place and isinstance(value, dict) and isinstance(new, dict)
            if both and (lost := [name for name in value if name not in new]):
                self.warn(f"the load removed {lost[:20]} from {key}, as the checkpoint lacks them")
            return _replace(value, new, hint.in_place)

        return replace

    def per_rank(self, key: str, value: PerRank, hint: Hint) -> Finish:
        stored = any(level.startswith("@") for level in self.levels(key))
        if stored:
            self.ignored.append(f"{key}/")
        if stored and self._saved_on != self.world_size:
            return lambda: self._keep(key, value)
        finish = self.visit(keys.below(key, f"@{self.rank}"), value.value, hint)

        def assign() -> PerRank:
            value.value = finish()
            return value

        return assign

    def _keep(self, key: str, value: PerRank) -> PerRank:
        self.warn(
            f"{key} was saved for each of {self._saved_on} ranks and there are now "
            f"{self.world_size}, so each keeps its own"
        )
        return value

    def optimizer(self, key: str, optimizer: Any) -> Finish:
        from .optimizers import load_optimizer

        return load_optimizer(self, key, optimizer)

    def numbered(self, key: str, optimizer: Any) -> Finish:
        from .numbered import load_numbered

        return load_numbered(self, key, optimizer)

    def order(self, key: str, optimizer: Any) -> None:
        from .numbered import check_order

        check_order(self, key, optimizer)

    def wrapper(self, key: str, tensor: Any) -> None:
        from .subclasses import restore_numbers

        if self.has(key) and (stored := self.annotation(key)):
            self.write_backs.append(functools.partial(restore_numbers, tensor, stored))

    def unstored(self, key: str, buffer: "Unstored") -> None:
        from .buffers import check

        if self.selects(key) and (rebuild := check(key, buffer, self.annotation(key))):
            self.write_backs.append(rebuild)

    def stateful(
        self, key: str, owner: object, visit: Callable[[], Finish], load: Callable[[Any], object]
    ) -> Finish:
        _pretrained.prepare_load(self, key, owner)
        before = self._found
        finish = visit()
        found = self._found > before

        def hand_over() -> object:
            if found:
                load(finish())
            return owner

        return hand_over

    def accessed(
        self, key: str, owner: object, state: object, load: Callable[[Any], object]
    ) -> Finish:
        scheduler = schedules.scheduler_of(owner, state)
        if scheduler is None or not self.has(key):
            return super().accessed(key, owner, state, load)

        def load_schedule(stored: Any) -> None:
            settings = schedules.settings(scheduler)
            load(schedules.regroup(key, scheduler, stored))
            self.warn_of_changes(key, settings, schedules.settings(scheduler))

        # A scheduler's rates may be tensors, of which it had another number when it was saved.
        return self.stateful(key, owner, lambda: self._adopt(key), load_schedule)

    def _adopt(self, key: str) -> Finish:
        """Builds whatever is stored at `key`, for a state that has no tensors there."""
        if key.count("/") >= keys.MAX_DEPTH:
            raise keys.too_deep(key)
        if not self._takes_all and (kind := (self.annotation(key) or {}).get("class")):
            raise InvalidError(
                f"{key} was saved as a {kind}, and the state has none to load it into; put the "
                "optimizer itself in the state, or let whatever makes that tensor run first"
            )
        if key in self.tensors:
            self._made.append(key)
            return self.visit(key, _new_tensor(key, *self.tensors[key]), Hint())
        levels = {keys.parse(level): keys.below(key, level) for level in self.levels(key)}
        if not levels and (text := self.text(key)) is not None:
            value = values.decode(key, text)
            return lambda: value
        self.branch(key)
        marks = {mark for mark, _ in levels}
        if marks == {"@"} and self._saved_on == self.world_size and ("@", self.rank) in levels:
            return self.per_rank(key, PerRank(None), Hint())
        finishes = {name: self._adopt(levels[mark, name]) for mark, name in sorted(levels)}
        if marks in ({"["}, {"("}):
            sequence = list if marks == {"["} else tuple
            return lambda: sequence(finish() for finish in finishes.values())
        return lambda: {name: finish() for name, finish in finishes.items()}


def _places_under(ordered: list[str], key: str) -> range:
    """The places in a sorted list of the keys below this one. "0" comes right after "/"."""
    if not key:
        return range(len(ordered))
    return range(*(bisect.bisect_left(ordered, key + end) for end in "/0"))


def _new_tensor(key: str, dtype: str, shape: list[int]) -> Any:
    if not importlib.util.find_spec("torch"):
        return new_array(key, dtype, shape)
    import torch

    from .tensors import dtype_of

    if dtype.startswith(("qint", "quint")):
        raise InvalidError(f"{key} is stored as {dtype}, which has no meaning without its scales")
    return torch.empty(shape, dtype=dtype_of(key, dtype), device="cpu")


def _replace(old: Any, new: Any, in_place: bool) -> Any:
    """Keeps the user's own containers, a `defaultdict`'s default and a named tuple's type."""
    if isinstance(old, dict) and isinstance(new, dict):
        entries = [(name, _replace(old.get(name), value, in_place)) for name, value in new.items()]
        kept = old if in_place else old.copy() if isinstance(old, defaultdict) else new
        kept.clear()
        for name, value in entries:
            kept[name] = value
        return kept
    kinds = (list, deque, tuple) if in_place else (tuple,)
    if any(isinstance(old, kind) and type(new) is kind for kind in kinds):
        return like(old, new, in_place)
    return new
