"""The balancing loss of a mixture of experts, as transformers gives it for a whole global batch.

It is `experts * sum(share * probability)`, where `share` is how often each expert is picked and
`probability` is the mean of the router's for it. Only the probabilities have a gradient. So once
the shares of the whole step are known, each micro-batch of each rank adds its own part, and the
sum does not depend on how the rows were divided.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .._batch import NO_LOSS
from .._errors import InvalidError
from .model import failing_as


class Balance:
    """Takes the routers' logits out of each forward pass of `model`."""

    def __init__(self, model: Any, coefficient: float, picks: int) -> None:
        self._coefficient, self._picks = coefficient, picks
        self._logits: Sequence[torch.Tensor] = ()
        model.base_model.register_forward_hook(self._take)

    def sums(self, targets: torch.Tensor) -> torch.Tensor:
        """The picks and the probabilities of each expert, `[2, experts]`, in the last forward pass.

        Padding is left out, with any other tokens that lie past a row's last target with loss.
        """
        logits, self._logits = self._logits, ()
        counted = (targets != NO_LOSS).flip(1).cumsum(1).flip(1) > 0
        # That last target is an input too, one column later.
        counted[:, 1:] |= counted[:, :-1].clone()
        weights = counted.reshape(-1, 1).float()
        sums = []
        for layer in logits:
            probabilities = layer.flatten(0, -2).float().softmax(-1)
            picks = probabilities.topk(self._picks).indices
            picked = torch.zeros_like(probabilities).scatter_(1, picks, 1.0)
            sums.append((torch.stack([picked, probabilities]) * weights).sum(1))
        return torch.stack(sums).sum(0)

    def of_step(self, sums: Sequence[torch.Tensor]) -> torch.Tensor:
        """The mean over the ranks of their micro-batches' `sums`. All ranks must call this."""
        total = torch.stack(list(sums)).detach().double().sum(0)
        if dist.is_initialized():
            dist.all_reduce(total)
            total /= dist.get_world_size()
        return total.float()

    def loss(self, sums: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        """The part of the step's loss that is due to `sums`, for a mean over the ranks."""
        tokens = (step[0].sum() / self._picks).clamp(min=1e-9)
        experts = sums.shape[1]
        return self._coefficient * experts * (step[0] / tokens * sums[1] / tokens).sum()

    def _take(self, _module: Any, _inputs: Any, output: Any) -> None:
        # Without the logits, the model does not compute a loss of its own for each micro-batch.
        self._logits = output.router_logits
        output.router_logits = None


def find_balance(options: SimpleNamespace, model: Any) -> Balance | None:
    """The balancing loss, if the model's config asks for it and transformers has one for it."""
    config = model.config.get_text_config()
    coefficient = _setting(model, "router_aux_loss_coef", "aux_loss_coef")
    if not getattr(config, "output_router_logits", False):
        return None
    remedy = "set output_router_logits to false in its config.json to train without that loss"
    unknown = f"{options.model} has a balancing loss of a kind that cannot be shared among batches"
    if model.config.is_encoder_decoder:
        if coefficient:
            raise InvalidError(f"{unknown}; {remedy}")
        return None
    ids = (
        torch.arange(2 * min(options.seq_len, 8), device=model.device).view(2, -1)
        % config.vocab_size
    )
    with failing_as(f"{options.model} fails on a trial batch", remedy), torch.no_grad():
        theirs = getattr(model.eval()(input_ids=ids, use_cache=False), "aux_loss", None)
    if not isinstance(theirs, torch.Tensor):
        model.train()
        return None
    balance = Balance(model, coefficient, _setting(model, "num_experts_per_tok"))
    with failing_as(unknown, remedy), torch.no_grad():
        model(input_ids=ids, use_cache=False)
        sums = balance.sums(ids)
    # transformers takes its softmax in the logits' own precision.
    rounding = 5e-2 if torch.is_autocast_enabled(ids.device.type) else 1e-4
    if not torch.allclose(balance.loss(sums, sums), coefficient * theirs.float(), rtol=rounding):
        raise InvalidError(f"{unknown}; {remedy}")
    model.train()
    return balance


def _setting(model: Any, *names: str) -> Any:
    """Architectures keep their settings in the model or in its config."""
    places = (model, model.config.get_text_config())
    return next((getattr(it, name) for it in places for name in names if hasattr(it, name)), 0)
