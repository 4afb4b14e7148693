"""Driving a `Run` from inside a loop that belongs to a trainer."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .._batch import Batch
from .._run import Run


class Feed:
    """A run, and the step that is under way in it.

    `cut` makes a batch's micro-batches, as `_steps.split` does. `seed` is the trainer's own.
    """

    def __init__(self, run: Run, cut: Callable[[Batch], list[Batch]], seed: int) -> None:
        self.run, self._cut, self._seed = run, cut, seed
        #: Those of the step under way, until it is recorded.
        self.micro_batches: list[Batch] = []
        self._loss: Any = 0.0
        self._has_step = False

    def begin(self) -> bool:
        """Ends a recorded step, which may save or rewind, and begins the next if there is one."""
        if not self.micro_batches and self.run.state == "running":
            batch = next(self.run, None)
            self._has_step = batch is not None
            if batch is not None:
                self.micro_batches, self._loss = self._cut(batch), 0.0
                # Saved generators would belong to one number of ranks, and this belongs to none.
                seed = (self.run.seed + self._seed) % 2**32
                random.seed(seed)
                np.random.seed(seed)
                torch.manual_seed(seed)
        return bool(self.micro_batches)

    def add(self, loss: torch.Tensor | None) -> None:
        """Takes a micro-batch's loss, as it was scaled for the backward pass."""
        self._loss = (
            None if loss is None or self._loss is None else self._loss + loss.detach().float()
        )

    def record(self, grad_norm: Any, lr: Any) -> None:
        """Says that the optimizer has taken the step."""
        parts, self.micro_batches = self.micro_batches, []
        if not parts:
            return
        # The counts stay tensors, since reading one from a GPU would wait for the step.
        own = torch.stack([part["loss_tokens"] for part in parts]).sum().clamp(min=1)
        scale = parts[0]["mean_loss_tokens"] * len(parts) / own
        self.run.record(None if self._loss is None else self._loss * scale, grad_norm, lr=lr)

    def save(self) -> None:
        """Has the step under way saved when it ends. Outside a step, nothing is unsaved."""
        if self._is_in_step():
            self.run.save()

    @contextmanager
    def validation(self) -> Iterator[dict[str, Any]]:
        """As `Run.validation`, but a trainer may also validate before its first step."""
        if not self._is_in_step():
            yield {}
            return
        with self.run.validation() as figures:
            yield figures

    def _is_in_step(self) -> bool:
        return self._has_step and self.run.state == "running"
