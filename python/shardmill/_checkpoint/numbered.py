"""Optimizers that have a `state_dict` of their own, and so know their parameters by position."""

from typing import TYPE_CHECKING, Any

import torch

from .._errors import InvalidError
from . import tensors
from .first_step import first_state
from .walk import Walk

if TYPE_CHECKING:
    from .loading import Receiver


def _names(walk: Walk, optimizer: Any) -> list[str | None]:
    """The key of each parameter, or None for one whose module is not in the state."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    named = (walk.names.get(id(parameter), ()) for parameter in parameters)
    return [min((name for name, _ in names), default=None) for names in named]


def save_order(walk: Walk, key: str, optimizer: Any) -> None:
    names = _names(walk, optimizer)
    if first := min(filter(None, names), default=None):
        walk.annotate(f"{key}/order/{first}", names)


def check_order(walk: "Receiver", key: str, optimizer: Any) -> None:
    """Refuses to load state that is stored by position into parameters that have moved."""
    if not (walk.has(key) and walk.selects(f"{key}/state")):
        return
    places = {name: place for place, name in enumerate(_names(walk, optimizer)) if name}
    for stored in walk.annotations_under(f"{key}/order"):
        for place, name in enumerate(stored):
            if places.get(name, place) != place:
                raise InvalidError(
                    f"{type(optimizer).__name__} keeps its state by position, and {name} was "
                    f"parameter {place} of {key} but is now parameter {places[name]}; give it its "
                    "parameters and groups in the order that they had"
                )


def state_dict_to_fill(walk: "Receiver", key: str, optimizer: Any) -> Any:
    """Its `state_dict`, with the sharded or wrapped tensors that it makes only when it steps."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return optimizer.state_dict()
    members = [(group, weight) for group in optimizer.param_groups for weight in group["params"]]
    made = {}
    for index, (group, weight) in enumerate(members):
        folder = f"{key}/state/#{index}"
        is_special = tensors.is_distributed(weight) or walk.annotations_under(folder)
        if is_special and walk.has(folder) and not optimizer.state.get(weight):
            made[weight] = first_state(folder, optimizer, group, weight)
    try:
        for weight, state in made.items():
            optimizer.state[weight] = state
        return optimizer.state_dict()
    finally:
        for weight in made:
            optimizer.state.pop(weight, None)
