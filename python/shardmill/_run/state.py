"""A user's state, as the native supervisor holds it."""

import math
import os
import sys
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from .._checkpoint import Loading, registry, state_to_save, weights
from .._checkpoint.checkpointer import _contents
from .._checkpoint.overlap import Overlap
from .._errors import InvalidError
from .._loader import Loader
from .readback import Pending
from .scaling import scalers, skips_overflows

Callback = Callable[[dict[str, float]], object]
File = bytes | os.PathLike[str] | Callable[[], bytes | os.PathLike[str]]


class Measured(NamedTuple):
    """As in `trainer/`. The loss is the sum over this rank's targets."""

    loss: float | None
    loss_tokens: int
    tokens: int
    grad_norm: float | None
    lr: float | None
    own_seconds: float | None
    rows: list[float]


class UserState:
    """Most of its methods serve those of `TrainingState` in `trainer/`."""

    def __init__(
        self, state: MutableMapping[Any, Any], place: tuple[int, int], callback: Callback | None
    ) -> None:
        entries = state.items() if isinstance(state, Mapping) else ()
        loaders = [value for _, value in entries if isinstance(value, Loader)]
        if len(loaders) != 1:
            raise InvalidError(
                'the state must be a dict with one shardmill.Loader, such as {"model": model, '
                f'"optimizer": optimizer, "loader": loader}}; this one has {len(loaders)}'
            )
        self._state, self._place, self._callback = state, place, callback
        self.loader: Loader = loaders[0]
        self.scalers = scalers(state)
        self.modules: list[Any] = []
        self.optimizers: list[Any] = []
        #: The keys that hold the weights.
        self.weights = list(weights.checks(state))
        self.overlap: Overlap | None = None
        self.files: dict[str, File] = {}
        #: The arguments of `measured` for each step that the device may still be computing.
        self.pending = Pending()
        self._update_checks: list[Callable[[], None]] | None = None
        if sys.modules.get("torch"):
            from .._frameworks.torch.optimizers.kinds import standard
            from .._frameworks.torch.weights import modules_of

            for _, value in entries:
                self.modules += modules_of(value)
                parts = value if isinstance(value, list | tuple) else [value]
                parts = [
                    part.basic_optimizer if weights.is_engine(part) else part for part in parts
                ]
                self.optimizers += filter(None, map(standard, parts))

    def begin_step(self) -> None:
        if self._update_checks is None:
            checks = (hooks.watch_updates(self._state) for hooks in registry.hooks())
            self._update_checks = list(filter(None, checks))

    def measured(
        self,
        mean: float | None,
        norm: float | None,
        lr: float | None,
        rows: list[float],
        own_seconds: float | None,
        targets: int,
        tokens: int,
    ) -> Measured:
        # The mean over no targets is NaN, and no sign of trouble.
        total = (mean * targets if targets else 0.0) if mean is not None else None
        total = sum(rows) if total is None and rows else total
        if self.scalers:
            is_finite = [figure is None or math.isfinite(figure) for figure in (total, norm)]
            # Weights that are not finite show that the scaler has not skipped the step after all.
            # They never become finite again, so those of a later step tell as much.
            if not all(is_finite) and skips_overflows(self.scalers) and self.is_finite():
                norm = None
                if not is_finite[0]:
                    total, rows = None, []
        return Measured(total, targets, tokens, norm, lr, own_seconds, rows)

    def arrived(self, wait: bool) -> list[dict[str, Any]]:
        return [self.measured(*figures)._asdict() for figures in self.pending.arrived(wait)]

    def state_to_save(self) -> Any:
        while self._update_checks:
            self._update_checks.pop()()
        return state_to_save(self._state, *self._place, self.overlap)

    def attached(self) -> dict[str, bytes]:
        """The contents of the user's files. Only rank 0's are stored."""
        files = self.files.items() if self._place[0] == 0 else ()
        return {name: _contents(name, file() if callable(file) else file) for name, file in files}

    def idle(self) -> AbstractContextManager[None]:
        """Surrounds a call that may wait for an overlapped save."""
        return self.overlap.idle() if self.overlap else nullcontext()

    def state_to_load(self) -> Loading:
        return Loading(self._state, *self._place)

    def is_finite(self) -> bool:
        return weights.are_finite(self._state)

    def may_hold_infinities(self) -> bool:
        return weights.may_hold_infinities(self._state)

    def on_step(self, figures: dict[str, Any]) -> None:
        """Trackers take flat dicts of numbers."""
        losses = figures.pop("validation", {})
        figures |= {f"validation/{name}": loss for name, loss in losses.items()}
        known = {name: n for name, n in figures.items() if n is not None and not math.isnan(n)}
        if self._callback:
            self._callback(known)
