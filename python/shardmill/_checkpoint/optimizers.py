"""An optimizer's state and hyperparameters, by the names of its parameters.

`KEY/state/NAME/FIELD` holds the state, and `KEY/groups/NAME` the settings of the parameter's group,
so neither the order of the parameters nor their ranks are stored.
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._errors import InvalidError
from . import keys, tensors, values
from .walk import Finish, Hint, Walk

if TYPE_CHECKING:
    from .loading import Receiver

# These say which parameters a group has and which kernel steps them, and are not stored.
_UNSTORED = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
# PyTorch keeps these on the host unless the step is fused or capturable.
_COUNTERS = frozenset({"step", "mu_product"})


class _View(NamedTuple):
    """A logical parameter that a real one holds all or part of."""

    name: str
    key: str
    hint: Hint


def _stepping(optimizer: Any) -> Any:
    """The optimizer that has this rank's state."""
    zero = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    return optimizer.optim if zero else optimizer


def standard(value: Any) -> Any:
    """The optimizer whose `state` and `param_groups` are all that `value` keeps, or None."""
    if isinstance(value, torch.optim.Optimizer):
        inner = _stepping(value)
        if type(inner).state_dict is torch.optim.Optimizer.state_dict:
            hooked = inner._optimizer_state_dict_pre_hooks or inner._optimizer_state_dict_post_hooks
            return None if hooked else value
    # A wrapper, such as Accelerate's.
    wrapped = getattr(value, "optimizer", None)
    if isinstance(wrapped, torch.optim.Optimizer) and hasattr(value, "state_dict"):
        return standard(wrapped) if set(value.state_dict()) == {"state", "param_groups"} else None
    return None


def parameters(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _groups(
    walk: Walk, key: str, optimizer: Any
) -> Iterator[tuple[dict[str, Any], list[tuple[Any, list[_View]]]]]:
    index = 0
    by_number = walk.world_size == 1 and (
        walk.has(f"{key}/groups/#0") or not walk.has(f"{key}/groups")
    )
    for group in optimizer.param_groups:
        members = []
        for place, parameter in enumerate(group["params"]):
            named = walk.names.get(id(parameter), [])
            views = [_View(own.removeprefix("model/"), own, hint) for own, hint in named]
            if not views and "param_names" in group:
                views = [_View(keys.of_name("", group["param_names"][place]), "", Hint())]
            elif not views and by_number:
                views = [_View(f"#{index}", "", Hint())]
            elif not views:
                raise InvalidError(
                    f"parameter {index} of {key} has no name; put its module in the state too, or "
                    "build the optimizer from `named_parameters()`"
                )
            members.append((parameter, views))
            index += 1
        yield group, members


def _is_flat(views: list[_View]) -> bool:
    """Whether the views are different parameters in one flat buffer, and not tied weights."""
    placement = views[0].hint.placement
    return placement is not None and placement.start is not None


def _hint(view: _View, parameter: Any, field: str, value: Any, later: bool) -> Hint:
    """State that has its parameter's shape has its place too."""
    placement = view.hint.placement
    if not isinstance(value, torch.Tensor) or tensors.is_distributed(value) or not value.dim():
        return Hint(view.hint.replicas, None, later)
    if hasattr(parameter, "placements"):
        piece = next(tensors.pieces(view.key, parameter, None), None)
        if piece and piece.tensor.shape == value.shape:
            return Hint(tensors.voucher(parameter), piece.placement, later)
        return Hint("compare", None, later)
    if placement and value.shape != parameter.shape:
        raise InvalidError(
            f"the optimizer's {field} of {view.name} has another shape than that Shard, so its "
            "place is unknown; save the optimizer's tensors as Shards of their own"
        )
    return Hint(view.hint.replicas, placement, later)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value

    return {name: plain(value) for name, value in sorted(group.items()) if name not in _UNSTORED}


def save_optimizer(walk: Walk, key: str, optimizer: Any, later: bool) -> None:
    state = _stepping(optimizer).state
    for group, members in _groups(walk, key, optimizer):
        settings = _settings(group)
        text = values.encode(key, settings)
        if text is None:
            odd = next(name for name, value in settings.items() if not values.encode(key, value))
            raise InvalidError(f"the setting {odd!r} of {key} is not a plain value; make it one")
        for parameter, views in members:
            for view in views if _is_flat(views) else views[:1]:
                walk.plain(f"{key}/groups/{view.name}", settings, text, Hint())
                for field, value in state.get(parameter, {}).items():
                    own_key = keys.of_name(f"{key}/state/{view.name}", field)
                    walk.visit(own_key, value, _hint(view, parameter, field, value, later))


def _listed_settings(walk: "Receiver", key: str) -> dict[str, str]:
    """Each parameter's settings, if they came through DCP, which stores a list of groups."""
    by_name: dict[str, str] = {}
    for index in walk.levels(f"{key}/param_groups"):
        folder, group = f"{key}/param_groups/{index}", {}
        for level in walk.levels(folder):
            if text := walk.text(f"{folder}/{level}"):
                group[keys.parse(level)[1]] = values.decode(folder, text)
        if settings := values.encode(key, _settings(group)):
            by_name |= {keys.of_name("", str(name)): settings for name in group.get("params", ())}
    return by_name


def load_optimizer(walk: "Receiver", key: str, optimizer: Any) -> Finish:
    stepping = _stepping(optimizer)
    stepped_here = set(map(id, parameters(stepping)))
    listed, positions = _listed_settings(walk, key), map(str, itertools.count())
    finishes = []
    for number, (group, members) in enumerate(_groups(walk, key, optimizer)):
        texts: dict[str, str] = {}
        for parameter, views in members:
            # An optimizer's own `state_dict` knows its parameters by position.
            if (position := next(positions)) in listed:
                views = [views[0]._replace(name=position)]
            if not _is_flat(views):
                # Tied weights were stored under the first name that some rank had for them.
                found = [view for view in views if walk.has(f"{key}/state/{view.name}")]
                found += [view for view in views if walk.has(f"{key}/groups/{view.name}")]
                found += [view for view in views if view.name in listed]
                chosen = (found or views)[0]
                for other in (view.name for view in views if view is not chosen):
                    walk.ignored += [f"{key}/state/{other}/", f"{key}/groups/{other}"]
                views = [chosen]
            known = False
            for view in views:
                if text := listed.get(view.name) or walk.text(f"{key}/groups/{view.name}"):
                    texts.setdefault(text, view.name)
                    known = True
            if id(parameter) in stepped_here:
                finishes.append(
                    _load_state(walk, key, stepping.state, group, parameter, views, known)
                )
        if len(texts) > 1:
            first, second, *_ = texts.values()
            raise InvalidError(
                f"{first} and {second} are in one group of {key}, but were saved with different "
                f'settings; group them as before, or pass exclude="{key}/groups"'
            )
        for text in texts:
            finishes.append(_load_settings(walk, f"{key}, group {number}", group, text))
    return lambda: [finish() for finish in finishes]


def _load_state(
    walk: "Receiver",
    key: str,
    state: dict[Any, Any],
    group: dict[str, Any],
    parameter: Any,
    views: list[_View],
    known: bool,
) -> Finish:
    folders = [f"{key}/state/{view.name}" for view in views]
    if not any(map(walk.has, folders)):
        unstepped = known and all(walk.selects(folder) for folder in folders)
        return lambda: unstepped and state.pop(parameter, None)
    fields = dict(state.get(parameter, {}))
    finishes = {}
    for view, folder in zip(views, folders, strict=True):
        for level in walk.levels(folder):
            field = keys.parse(level)[1]
            if fields.get(field) is None:
                fields[field] = _allocate(walk, f"{folder}/{level}", field, group, parameter, view)
        for field, value in fields.items():
            hint = _hint(view, parameter, field, value, later=False)
            finishes[field] = walk.visit(keys.of_name(folder, field), value, hint)
    return lambda: state[parameter].update({field: end() for field, end in finishes.items()})


def _allocate(
    walk: "Receiver", key: str, field: str, group: dict[str, Any], parameter: Any, view: _View
) -> torch.Tensor | None:
    """The tensor that an optimizer's first step would have made, if `key` is stored as one."""
    if key not in walk.tensors:
        return None
    name, shape = walk.tensors[key]
    dtype = tensors.dtype_of(key, name)
    if field in _COUNTERS or (not shape and parameter.dim()):
        on_host = field in _COUNTERS and not (group.get("fused") or group.get("capturable"))
        return torch.empty(shape, dtype=dtype, device="cpu" if on_host else parameter.device)
    if view.key in walk.tensors and walk.tensors[view.key][0] == name:
        dtype = parameter.dtype
    if view.hint.placement:
        # A flat buffer's padding is not loaded.
        return torch.zeros_like(parameter, dtype=dtype)
    # If the parameter is not loaded, nothing else shows that it has been resized.
    resized = (
        view.key not in walk.tensors
        and len(shape) == parameter.dim()
        and any(side not in (1, own) for side, own in zip(shape, parameter.shape, strict=True))
    )
    if tuple(shape) == parameter.shape or resized:
        return torch.empty_like(parameter, dtype=dtype)
    made: torch.Tensor = parameter.new_empty(shape, dtype=dtype)
    return made


def _load_settings(walk: "Receiver", what: str, group: dict[str, Any], text: str) -> Finish:
    stored = values.decode(what, text)

    def assign(old: Any, new: Any) -> Any:
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(assign, old, new))
        return old.fill_(new) if isinstance(old, torch.Tensor) else new

    def finish() -> None:
        current = _settings(group)
        walk.warn_of_changes(what, current, stored)
        changed = {name: new for name, new in stored.items() if current.get(name, ...) != new}
        group.update({name: assign(group.get(name), new) for name, new in changed.items()})

    return finish
