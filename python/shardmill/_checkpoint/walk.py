"""The one walk through a state that saving and loading share, so that their keys agree."""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from .._errors import InvalidError
from . import deepspeed, keys, values
from .blocks import Piece
from .declared import PerRank, Placement, Shard

if TYPE_CHECKING:
    from .buffers import Unstored

# Called once a load has filled the tensors. It gives what should now stand in a value's place.
Finish = Callable[[], Any]

# An object that has one of these pairs of methods is saved by the first and loaded by the second.
_ACCESSORS = [
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),
    ("getstate", "setstate"),
]


# The group that vouches for a Shard: the user has said what it is, on whatever rank.
DECLARED = 0


class Hint(NamedTuple):
    """What a tensor's owner knows about it."""

    # Whether the copies on other ranks are compared or allowed to differ, or else a number for the
    # group of ranks that keeps them equal.
    replicas: Literal["compare", "first"] | int = "compare"
    placement: Placement | None = None
    # Whether only an attached optimizer writes it.
    later: bool = False
    # Whether the containers around it are the user's own, which a load updates in place.
    in_place: bool = False


class Walk(ABC):
    is_loading = False

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        # By `id`, each tensor that an optimizer may hold, with every key that it has.
        self.names: dict[int, list[tuple[str, Hint]]] = {}
        self.named: list[object] = []
        # The tensors that a save may copy after it has returned, with their keys.
        self.copied_later: list[tuple[str, Any]] = []
        self._optimizers: list[tuple[str, Any]] = []
        # The optimizers whose state depends on the order of their parameters.
        self.ordered: dict[str, Any] = {}
        self.guard = deepspeed.guard()

    @abstractmethod
    def piece(self, piece: Piece, hint: Hint) -> None: ...

    @abstractmethod
    def plain(self, key: str, value: Any, text: str, hint: Hint) -> Finish: ...

    @abstractmethod
    def per_rank(self, key: str, value: PerRank, hint: Hint) -> Finish: ...

    @abstractmethod
    def optimizer(self, key: str, optimizer: Any) -> Finish: ...

    @abstractmethod
    def stateful(
        self, key: str, owner: object, visit: Callable[[], Finish], load: Callable[[Any], object]
    ) -> Finish:
        """`visit` walks the owner's state, and `load` hands the owner a loaded one."""

    @abstractmethod
    def numbered(self, key: str, optimizer: Any) -> Finish:
        """Walks an optimizer that is stored as its own `state_dict` gives it."""

    @abstractmethod
    def order(self, key: str, optimizer: Any) -> None:
        """Records or checks the order of an optimizer's parameters."""

    @abstractmethod
    def wrapper(self, key: str, tensor: Any) -> None:
        """Records or restores what a tensor subclass holds beside its inner tensors."""

    @abstractmethod
    def unstored(self, key: str, buffer: "Unstored") -> None:
        """Records or checks a buffer that its module's `state_dict` leaves out."""

    def annotate(self, key: str, value: object) -> None:  # noqa: B027
        """Stores a plain value that describes `key`, and is no part of the state."""

    def branch(self, key: str) -> None:  # noqa: B027
        """Notes that the entries under `key` have keys of their own."""

    def has(self, key: str) -> bool:
        """Whether the checkpoint has, or will have, anything at `key`."""
        return True

    def stored_as(self, key: str, other: str) -> str:
        """`key`, unless the checkpoint lacks it and has the `other` spelling."""
        return key

    def pass_over(self, key: str, patterns: Iterable[str]) -> None:  # noqa: B027
        """Notes that stored names below `key` are not needed if a regular expression finds them."""

    def is_later(self, tensor: object) -> bool:
        return False

    def run(self, state: Any) -> Finish:
        if not isinstance(state, Mapping):
            raise InvalidError(
                f'the state must be a dict, such as {{"model": model}}, not {type(state).__name__}'
            )
        finish = self.mapping("", state, Hint(in_place=True))
        # Optimizers come last, when their parameters have names.
        optimizers = [self.optimizer(key, optimizer) for key, optimizer in self._optimizers]
        for key, optimizer in self.ordered.items():
            self.order(key, optimizer)
        return lambda: [finish() for finish in (*optimizers, finish)]

    def name(self, tensor: object, key: str, hint: Hint) -> None:
        self.names.setdefault(id(tensor), []).append((key, hint))
        self.named.append(tensor)
        if hint.later:
            self.copied_later.append((key, tensor))

    def visit(self, key: str, value: Any, hint: Hint) -> Finish:
        torch = sys.modules.get("torch")
        if key.count("/") >= keys.MAX_DEPTH:
            raise keys.too_deep(key)
        if self.guard:
            self.guard(key, value)
        if isinstance(value, np.ndarray) or (torch and isinstance(value, torch.Tensor)):
            return self._tensor(key, value, hint)
        if isinstance(value, Shard):
            self._tensor(key, value.tensor, Hint(DECLARED, value._placement))
            return lambda: value
        if isinstance(value, PerRank):
            return self.per_rank(key, value, hint)
        if torch and isinstance(value, torch.nn.Module):
            from .modules import visit_module

            return visit_module(self, key, value)
        if torch and (isinstance(value, torch.optim.Optimizer) or hasattr(value, "optimizer")):
            from .optimizers import check_supported, standard

            check_supported(key, value)
            if optimizer := standard(value):
                self._optimizers.append((key, optimizer))
                return lambda: value
            if hasattr(value, "param_groups") and hasattr(value, "load_state_dict"):
                self.ordered[key] = value
                return self.numbered(key, value)
        if (text := values.encode(key, value)) is not None:
            return self.plain(key, value, text, hint)
        for get, put in _ACCESSORS:
            if hasattr(value, get) and hasattr(value, put):
                return self.accessed(key, value, getattr(value, get)(), getattr(value, put))
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            return self.accessed(key, value, bits.state, lambda new: setattr(bits, "state", new))
        if isinstance(value, Mapping):
            return self.mapping(key, value, hint)
        if isinstance(value, list | tuple | deque):
            return self._sequence(key, value, hint)
        raise InvalidError(
            f"{key} is a {type(value).__name__}, which only pickle could store; convert it to "
            "plain values, as `vars` and `dataclasses.asdict` do, or give it `state_dict` and "
            "`load_state_dict`"
        )

    def mapping(self, key: str, entries: Any, hint: Hint) -> Finish:
        self.branch(key)
        finishes = {
            name: self.visit(keys.of_name(key, name), value, hint)
            for name, value in entries.items()
        }

        def finish() -> Any:
            loaded = {name: finish() for name, finish in finishes.items()}
            if not (hint.in_place and isinstance(entries, MutableMapping)):
                return loaded
            entries.update(loaded)
            return entries

        return finish

    def _sequence(self, key: str, items: Sequence[Any], hint: Hint) -> Finish:
        torch = sys.modules.get("torch")
        kinds = (Shard, torch.nn.Module, torch.optim.Optimizer) if torch else (Shard,)
        # The parts of one thing, such as a rank's pipeline stages, share its key.
        parts = any(all(isinstance(item, kind) for item in items) for kind in kinds)
        self.branch(key)
        finishes = [
            self.visit(key if parts else keys.of_item(key, items, index), item, hint)
            for index, item in enumerate(items)
        ]
        return lambda: like(items, [finish() for finish in finishes], hint.in_place)

    def accessed(
        self, key: str, owner: object, state: object, load: Callable[[Any], object]
    ) -> Finish:
        return self.stateful(key, owner, lambda: self.visit(key, state, Hint()), load)

    def _tensor(self, key: str, tensor: Any, hint: Hint) -> Finish:
        if not hint.later and self.is_later(tensor):
            hint = hint._replace(later=True)
        if isinstance(tensor, np.ndarray):
            self.piece(Piece(key, tensor, hint.placement), hint)
            return lambda: tensor
        # This runs for each tensor while training waits, and a relative import is slower.
        import shardmill._checkpoint.tensors as tensors

        is_plain = type(tensor) in tensors.PLAIN
        if not is_plain and tensors.is_wrapper(tensor):
            self.wrapper(key, tensor)
        if not is_plain and tensors.is_distributed(tensor):
            hint = hint._replace(replicas=tensors.voucher(tensor))
        elif tensor.is_quantized:
            parts, make = tensors.dequantize(tensor)
            finish = self.mapping(key, parts, Hint())
            return lambda: make(finish())
        self.name(tensor, key, hint)
        for piece in tensors.pieces(key, tensor, hint.placement):
            self.piece(piece, hint)
        return lambda: tensor


def like(template: Any, items: Sequence[Any], in_place: bool) -> Any:
    """The items in the template's kind of sequence, or in the template itself."""
    if isinstance(template, tuple):
        named = len(getattr(template, "_fields", ())) == len(items) > 0
        return type(template)(*items) if named else tuple(items)
    sequence = template if in_place else template.copy()
    sequence.clear()
    sequence.extend(items)
    return sequence
