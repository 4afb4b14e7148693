"""One rank's model and optimizer. Each method serves that of `Backend` in `trainer/`."""

from types import SimpleNamespace
from typing import Any

import torch
from numpy.typing import NDArray

from .._batch import NO_LOSS, micro_batches, model_inputs
from .._checkpoint import Loading, lend
from . import model
from .parallel import Spread, choose_device, plan_splits


class Backend:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = SimpleNamespace(**options)
        self._device = choose_device()
        self._config = model.find_config(self._options)

    def describe(self) -> dict[str, Any]:
        return model.describe(self._options, self._config)

    def build(self, vocabulary: dict[str, Any]) -> dict[str, Any]:
        self._model = model.build(self._options, self._config, vocabulary)
        self._splits = plan_splits(self._options, self._model)
        on_gpu = self._device.type == "cuda"
        return {
            "parameters": self._model.num_parameters(),
            "device": torch.cuda.get_device_name(self._device) if on_gpu else "the CPU",
            "config": self._model.config.to_json_string(),
        }

    def distribute(self) -> None:
        options = self._options
        self._spread = Spread(options, self._model, self._splits, self._device)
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
        self._state = {"model": self._spread.forward, "optimizer": self._optimizer}

    def receive(self, rank: int, world_size: int) -> Any:
        return Loading(self._state, rank, world_size)

    def lend(self, rank: int, world_size: int) -> Any:
        return lend(self._state, rank, world_size)

    def step(self, arrays: dict[str, NDArray[Any]], step: dict[str, Any]) -> dict[str, float]:
        torch.manual_seed(step["seed"])
        batch = {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}
        parts = micro_batches(batch, step["micro_batch_size"])
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for part in parts:
            with self._spread.accumulating(last=part is parts[-1]):
                loss = self._summed_loss(part)
                (loss * step["loss_scale"]).backward()
            total += loss.detach()
        norm = self._spread.finish_gradients(self._options.clip)
        for group in self._optimizer.param_groups:
            group["lr"] = step["lr"]
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {"loss": total.item(), "grad_norm": norm.item()}

    def _summed_loss(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        logits = self._spread.forward(**model_inputs(batch, self._model)).logits
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), batch["targets"].flatten(), ignore_index=NO_LOSS, reduction="sum"
        )
