"""One rank's model and optimizer. Each method serves that of `Backend` in `trainer/`."""

import time
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from numpy.typing import NDArray

from .. import _cuda, _native
from .._batch import NO_LOSS, Batch, micro_batches
from .._checkpoint import Loading, state_to_save
from .._frameworks.torch.overlap import TorchOverlap
from .._frameworks.torch.weights import has_infinite_constants, is_finite
from .._inputs import model_inputs
from .._run import models, readback, signals
from .._run.timing import OwnWorkTimer
from . import model
from .balance import find_balance
from .group import choose_device
from .masks import lean_masks
from .parallel import ParallelModel, own_boxes, plan_splits
from .weights import PretrainedWeights, RandomWeights, Weights


class _WrongBatchError(Exception):
    """The first batch that the loader has made on the GPU is not the CPU's."""


class Backend:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = SimpleNamespace(**options)
        self._device = choose_device()
        self._options.attention = model.find_attention(self._options, self._device)
        self._config = model.find_config(self._options)
        self._pending = readback.Pending()

    def describe(self) -> dict[str, Any]:
        return model.describe(self._options, self._config)

    def expect_checkpoint(self) -> None:
        # Drawing weights is far quicker than reading them.
        if model.is_decided_by(self._config):
            self._options.from_scratch = True

    def build(self, vocabulary: dict[str, Any]) -> dict[str, Any]:
        options, device = self._options, self._device
        self._weights: Weights = (
            PretrainedWeights(device, partial(own_boxes, options))
            if model.is_pretrained(options)
            else RandomWeights(device)
        )
        self._model = model.build(options, self._config, vocabulary, self._weights)
        # Here all ranks share one error. Any other model can run only once it is distributed.
        self._is_tried = device.type == "cpu" and self._weights.is_whole
        if self._is_tried:
            self._try_model()
        if options.activation_checkpointing:
            model.checkpoint_activations(options, self._model)
        plan_splits(options, self._model)
        return {
            "parameters": self._model.num_parameters(),
            "device": "the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device),
            "gpu": _cuda.ordinal_of(torch.empty(0, device=device)),
            "config": self._model.config.to_json_string(),
        }

    def distribute(self) -> None:
        options = self._options
        self._parallel = ParallelModel(options, self._model, self._weights, self._device)
        if not self._is_tried:
            with self._autocast():
                self._try_model()
            self._parallel.reshard()
        parameters = list(self._model.parameters())
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        groups: list[Any] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
        self._optimizer = torch.optim.AdamW(
            groups,
            betas=(options.beta1, options.beta2),
            weight_decay=options.weight_decay,
            # Under --tp a group holds tensors of two meshes, which no one operation takes.
            foreach=self._device.type == "cuda" and options.tp == 1,
        )
        # DDP's wrapper tells a save that the replicas are equal, so that it need not compare them.
        self._state = {"model": self._parallel.forward, "optimizer": self._optimizer}
        self._overlap = TorchOverlap()
        self._overlap.add(self._optimizer)
        # Only the optimizer writes weights, so a save need never wait for this thread to be idle.
        self._always = ExitStack()
        self._always.enter_context(self._overlap.idle())
        self._timer = OwnWorkTimer([self._parallel.forward], [self._optimizer])
        self._feed = _cuda.Feed(torch.empty(0, device=self._device))
        signals.catch()

    def flops_per_token(self) -> float | None:
        return models.flops_per_token([self._model], self._options.seq_len)

    def is_finite(self) -> bool:
        return is_finite([self._model])

    def may_hold_infinities(self) -> bool:
        return has_infinite_constants([self._model])

    def state_to_load(self, rank: int, world_size: int) -> Any:
        self._overlap.finish()
        return Loading(self._state, rank, world_size)

    def state_to_save(self, rank: int, world_size: int) -> Any:
        return state_to_save(self._state, rank, world_size, self._overlap)

    def feed(self) -> _native.Feed | None:
        return self._feed.native

    def take(self, fed: "_native.Staged | Batch") -> bool:
        """Keeps a batch for the next step. False asks for the same batch from the host."""

        def refuse(_step: int) -> NoReturn:
            raise _WrongBatchError

        try:
            self._batch = self._feed.tensors(fed, refuse)
        except _WrongBatchError:
            return False
        return True

    def launch(self, step: dict[str, Any]) -> float:
        """Queues a step on the device, and gives the seconds that it has waited for a save."""
        self._timer.begin()
        with self._lean_masks():
            rows, balance = self._backward(step)
        norm = self._parallel.finish_gradients(self._options.clip)
        for group in self._optimizer.param_groups:
            group["lr"] = step["lr"]
        began = time.perf_counter()
        self._overlap.finish()
        blocked = time.perf_counter() - began
        self._optimizer.step()
        self._optimizer.zero_grad()
        figures = [readback.rows(rows), readback.number(balance), readback.number(norm)]
        self._pending.steps.append([*figures, self._timer.end()])
        return blocked

    def finished(self, wait: bool) -> list[dict[str, Any]]:
        return [
            {"loss": sum(rows) + balance, "grad_norm": norm, "rows": rows, "own_seconds": own}
            for rows, balance, norm, own in self._pending.arrived(wait)
        ]

    def _backward(self, step: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Gives each row's loss, and the balancing loss once for each target."""
        parts, losses = micro_batches(self._batch, step["micro_batch_size"]), []
        balance, routed = self._balance, self._route(parts, step)
        torch.manual_seed(step["seed"])
        for part in parts:
            with self._parallel.accumulating(last=part is parts[-1]):
                rows = self._row_losses(part)
                loss = rows.sum() * step["loss_scale"]
                if balance:
                    sums = balance.sums(part["targets"])
                    routed = balance.of_step([sums]) if routed is None else routed
                    loss = loss + balance.loss(sums, routed)
                loss.backward()
            losses.append(rows.detach())
        if not balance or routed is None:
            return torch.cat(losses), 0.0
        return torch.cat(losses), balance.loss(routed, routed).double() * self._batch["loss_tokens"]

    @torch.no_grad()
    def evaluate(self, arrays: dict[str, NDArray[Any]], micro_batch_size: int) -> float:
        self._model.eval()
        with self._lean_masks():
            parts = micro_batches(self._feed.copy(arrays), micro_batch_size)
            losses = [self._row_losses(part) for part in parts]
        self._model.train()
        self._parallel.reshard()
        return torch.cat(losses).double().sum().item()

    @torch.no_grad()
    def _route(
        self, parts: list[dict[str, torch.Tensor]], step: dict[str, Any]
    ) -> torch.Tensor | None:
        """Routes a step of several micro-batches ahead, as each one's gradient depends on all."""
        if self._balance is None or len(parts) == 1:
            return None
        torch.manual_seed(step["seed"])
        sums = []
        for part in parts:
            self._logits(part, self._model)
            sums.append(self._balance.sums(part["targets"]))
        self._parallel.reshard()
        return self._balance.of_step(sums)

    def _logits(self, batch: dict[str, torch.Tensor], forward: Any) -> Any:
        with self._autocast():
            return forward(**model_inputs(batch, self._model)).logits

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._options.bf16)

    def _lean_masks(self) -> AbstractContextManager[None]:
        return lean_masks(has_documents=self._options.document_masks)

    def _try_model(self) -> None:
        self._balance = find_balance(self._options, self._model)
        model.check_attention(self._options, self._model, self._device)

    def _row_losses(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The sum over each row's targets."""
        logits, targets = self._logits(batch, self._parallel.forward), batch["targets"]
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), ignore_index=NO_LOSS, reduction="none"
        )
        return losses.view_as(targets).sum(1)
