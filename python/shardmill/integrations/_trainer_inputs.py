"""A loader's batches as the transformers `Trainer` takes them."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from .._batch import NO_LOSS, Batch, micro_batches
from .._inputs import model_inputs
from .._loader import Loader
from . import _steps
from ._settings import refusal
from ._training_arguments import is_sft


def leaves_labels_unshifted(trainer: Any) -> bool:
    """Whether the loss compares each label with the logits at its own place, as BART's does."""
    model = trainer.model
    forward = inspect.unwrap(type(getattr(model, "get_base_model", lambda: model)()).forward)
    if (
        "loss_function" in forward.__code__.co_names
        or getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        or type(trainer).compute_loss is not transformers.Trainer.compute_loss
        or trainer.label_smoother is not None
        or trainer.compute_loss_func is not None
    ):
        return False
    # A loss that shifts the labels never reads the first.
    rows, was_training = (
        torch.tensor([[[1, 2]], [[2, 2]]], device=trainer.args.device),
        model.training,
    )
    with torch.no_grad():
        outputs = [model.eval()(input_ids=rows[0], labels=row) for row in rows]
    model.train(was_training)
    first, second = (it["loss"] if isinstance(it, dict) else it[0] for it in outputs)
    return not torch.allclose(first, second, rtol=1e-6, atol=0)


def _labels_are_targets(trainer: Any, batch: Batch) -> bool:
    return "decoder_input_ids" in batch or trainer._leaves_labels_unshifted


def _takes_targets(trainer: Any) -> bool:
    """Whether the loss can use targets that are shifted already, as `shift_labels`."""
    adapter = getattr(trainer.model, "active_peft_config", None)
    return (
        bool(trainer.model_accepts_loss_kwargs)
        and trainer.label_smoother is None
        and trainer.compute_loss_func is None
        and not getattr(adapter, "is_prompt_learning", False)
    )


def trim(trainer: Any, batch: Batch) -> Batch:
    """Drops each row's last target, if the loss can only shift `labels`, which cannot hold it."""
    if _takes_targets(trainer) or _labels_are_targets(trainer, batch):
        return batch
    targets = batch["targets"].clone()
    targets[:, -1] = NO_LOSS
    return batch | {"targets": targets, "loss_tokens": (targets != NO_LOSS).sum()}


def labels(trainer: Any, batch: Batch) -> dict[str, Any]:
    """The targets, under the names that a model and the trainer look for."""
    targets = batch["targets"]
    if _labels_are_targets(trainer, batch):
        return {"labels": targets}
    unshifted = torch.nn.functional.pad(targets[:, :-1], (1, 0), value=NO_LOSS)
    return {"labels": unshifted} | ({"shift_labels": targets} if _takes_targets(trainer) else {})


def inputs(trainer: Any, batch: Batch) -> dict[str, Any]:
    """All of the model's keyword arguments, on its device."""
    batch = _steps.to_device(batch, trainer.args.device)
    found = model_inputs(batch, trainer.model_wrapped)
    if is_sft(trainer.args):
        # TRL counts a batch's tokens by its mask, or else by its positions.
        if "attention_mask" in found:
            why = 'this model needs a full mask for these rows; give the Loader packing="none"'
            raise refusal("SFTTrainer's count of tokens", why)
        rows, length = batch["input_ids"].shape
        positions = torch.arange(length, device=trainer.args.device).expand(rows, length)
        found.setdefault("position_ids", positions)
    return found | labels(trainer, batch)


class Batches:
    """Inputs that are made as they are needed, since each may have a large mask."""

    def __init__(self, count: int, make: Callable[[], Iterator[dict[str, Any]]]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._make()


class Evaluation:
    """One whole pass over a finite loader, each time that it is iterated."""

    # accelerate asks these of the loader that is being iterated.
    end_of_dataloader, remainder = False, 0

    def __init__(self, trainer: Any, loader: Loader) -> None:
        _steps.check_finite(loader)
        self._trainer, self._loader = trainer, loader
        size = max(_steps.batch_sizes(loader))
        self._rows = trainer.args.per_device_eval_batch_size
        self._parts: int = -(-size // (loader._options["world_size"] * self._rows))
        # The trainer counts the samples by this.
        self.dataset = range(len(loader) * size)

    def __len__(self) -> int:
        return len(self._loader) * self._parts

    def __iter__(self) -> Iterator[dict[str, Any]]:
        trainer, loader = self._trainer, self._loader
        loader.seek(1)
        trainer.accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in loader:
                parts = micro_batches(trim(trainer, batch), self._rows)
                if loader.step == len(loader):
                    parts = self._without_padding(parts)
                for part in parts:
                    self.end_of_dataloader = loader.step == len(loader) and part is parts[-1]
                    yield inputs(trainer, part)
        finally:
            trainer.accelerator.gradient_state._remove_dataloader(self)

    def _without_padding(self, parts: list[Batch]) -> list[Batch]:
        """Drops the last micro-batches if no rank has a target in them. TRL would score them 0."""
        own = torch.stack([part["loss_tokens"] for part in parts]).to(self._trainer.args.device)
        counts = self._trainer.accelerator.reduce(own, "sum").tolist()
        return parts[: 1 + max((n for n, count in enumerate(counts) if count), default=0)]
