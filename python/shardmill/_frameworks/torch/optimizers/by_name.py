"""An optimizer's state and hyperparameters, by the names of its parameters.

`KEY/state/NAME/FIELD` holds the state, and `KEY/groups/NAME` the settings of the parameter's group,
so neither the order of the parameters nor their ranks are stored. `KEY/shared` holds any state that
belongs to no parameter, and `KEY/inner/ATTRIBUTE` an optimizer that this one steps in its turn.
"""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ...._checkpoint import keys, values
from ...._checkpoint.load import LoadWalk
from ...._checkpoint.registry import Finish
from ...._checkpoint.save import SaveWalk
from ...._checkpoint.walk import Hint, Walk
from ...._errors import InvalidError
from .. import tensors
from ..subclasses import describe
from .by_position import pin_order
from .first_step import first_state, inner_optimizers
from .kinds import is_symmetric, parameters, standard, stepping_optimizer
from .staleness import LoadedState

# These say which parameters a group has and which kernel steps them, and are not stored.
_UNSTORED = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
# PyTorch keeps these on the host unless the step is fused or capturable.
_COUNTERS = frozenset({"step", "mu_product"})
# The annotation of a plain tensor that is not sharded, in the state of a parameter that is.
_WHOLE = {"whole": True}
# The annotation of the groups of an optimizer that has let go of its frozen parameters.
WITHOUT_FROZEN = {"frozen": False}


class _View(NamedTuple):
    """A logical parameter that a real one holds all or part of."""

    name: str
    key: str
    hint: Hint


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
                pin_order(walk, key, optimizer)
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
    if placement is None and type(parameter) in tensors.PLAIN:
        return Hint(view.hint.replicas, None, later)
    if not isinstance(value, torch.Tensor) or tensors.is_distributed(value) or not value.dim():
        return Hint(view.hint.replicas, None, later)
    if hasattr(parameter, "placements"):
        local = next(tensors.local_tensors(view.key, parameter, None), None)
        if local and local.tensor.shape == value.shape:
            return Hint(tensors.replica_group(parameter), local.placement, later)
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


def _loads_replica(walk: LoadWalk, key: str, parameter: Any, view: _View) -> bool:
    """Whether a load gives the same state to every rank that has this parameter."""
    folder = f"{key}/state/{view.name}"
    if tensors.is_distributed(parameter):
        return _WHOLE in walk.annotations_under(folder)
    return view.hint.placement is None and walk.has(folder)


def _is_unlike(value: Any, is_sharded: bool) -> bool:
    """Whether it is a tensor of another class than `_allocate` would make for it."""
    if type(value) in tensors.PLAIN:
        return is_sharded and value.dim() > 0
    return isinstance(value, torch.Tensor) and not tensors.is_distributed(value)


def _separate_optimizers(key: str, optimizer: Any) -> dict[str, Any]:
    """By key, the optimizers inside this one that have state of their own, as SAM's base does."""
    inner = inner_optimizers(optimizer).items()
    separate = ((name, it) for name, it in inner if it.state is not optimizer.state)
    return {keys.of_name(f"{key}/inner", name): it for name, it in separate if standard(it) is it}


def _record_members(
    walk: SaveWalk, key: str, index: int, group: dict[str, Any], members: list[list[_View]]
) -> None:
    """Records what PyTorch's list of groups has beside the settings, for an export to DCP."""
    names = [view.name for views in members for view in (views if _is_flat(views) else views[:1])]
    kernel = {name: group[name] for name in sorted(_UNSTORED & group.keys() - {"params"})}
    if not names:
        # No parameter stores the settings of an empty group.
        kernel |= _settings(group)
    record = {"index": index, "names": names, "kernel": values.encode(key, kernel) or "{}"}
    # Ranks that have different parts of a group each store their own.
    walk.annotate(f"{key}/members/{index}-{zlib.crc32(repr(names).encode()):08x}", record)


def save(walk: SaveWalk, key: str, optimizer: Any, *, later: bool) -> None:
    stepping = stepping_optimizer(optimizer)
    state, loaded = stepping.state, LoadedState(stepping)
    symmetric = is_symmetric(stepping)
    if isinstance(stepping, torch.optim.LBFGS):
        pin_order(walk, key, stepping)
    if not symmetric:
        if shared := {name: it for name, it in state.items() if not isinstance(name, torch.Tensor)}:
            walk.visit(f"{key}/shared", shared, Hint())
        for inner_key, inner in _separate_optimizers(key, stepping).items():
            save(walk, inner_key, inner, later=False)
    # Several optimizers can share a key, and PyTorch would list their groups one after another.
    recorded = f"{keys.ANNOTATIONS}{key}/members/"
    earlier = sum(own.startswith(recorded) for own in walk.values)
    for index, (group, members) in enumerate(_groups(walk, key, optimizer), earlier):
        settings = _settings(group)
        _record_members(walk, key, index, group, [views for _, views in members])
        text = values.encode(key, settings)
        if text is None:
            odd = next(name for name, value in settings.items() if not values.encode(key, value))
            raise InvalidError(f"the setting {odd!r} of {key} is not a plain value; make it one")
        for parameter, views in members:
            for view in views if _is_flat(views) else views[:1]:
                walk.plain(f"{key}/groups/{view.name}", settings, text, Hint())
                folder = f"{key}/state/{view.name}"
                loaded.report(walk, folder, parameter)
                if not symmetric and view.hint.placement is None:
                    # DDP keeps the weights equal, but says nothing of this optimizer's state.
                    view = _View(view.name, view.key, Hint(later=later))
                is_plain = type(parameter) in tensors.PLAIN
                is_sharded = not is_plain and hasattr(parameter, "placements")
                for field, value in state.get(parameter, {}).items():
                    own_key = keys.of_name(folder, field)
                    hint = _hint(view, parameter, field, value, later)
                    if _is_unlike(value, is_sharded):
                        is_whole = type(value) in tensors.PLAIN and hint.placement is None
                        walk.annotate(own_key, _WHOLE if is_whole else describe(value))
                    walk.visit(own_key, value, hint)


def _listed_settings(walk: LoadWalk, key: str, optimizer: Any) -> dict[str, str]:
    """Each parameter's settings, if they came as a list of groups, from DCP or a `state_dict`."""
    listed, groups = f"{key}/param_groups", []
    if listed in walk.texts:
        pin_order(walk, key, optimizer)
        groups = values.decode(listed, walk.text(listed) or "[]")
    for index in walk.levels(listed):
        folder, group = f"{listed}/{index}", {}
        for level in walk.levels(folder):
            if text := walk.text(f"{folder}/{level}"):
                group[keys.parse(level)[1]] = values.decode(folder, text)
        groups.append(group)
    by_name: dict[str, str] = {}
    for group in groups:
        if settings := values.encode(key, _settings(group)):
            by_name |= {keys.of_name("", str(name)): settings for name in group.get("params", ())}
    # DCP turns a position into a string, and a `state_dict` has it as an integer.
    numbered = [name for name in by_name if walk.has(f"{key}/state/#{name}")]
    return by_name | {f"#{name}": by_name[name] for name in numbered}


def load(walk: LoadWalk, key: str, optimizer: Any) -> Finish:
    stepping = stepping_optimizer(optimizer)
    stepped_here = set(map(id, parameters(stepping)))
    listed, positions = _listed_settings(walk, key, optimizer), map(str, itertools.count())
    finishes, replicas = _load_extras(walk, key, stepping), []
    lacks_frozen = walk.annotation(f"{key}/groups") == WITHOUT_FROZEN
    for number, (group, members) in enumerate(_groups(walk, key, optimizer)):
        texts: dict[str, str] = {}
        for parameter, views in members:
            if lacks_frozen and not parameter.requires_grad:
                folders = (f"{key}/groups/{view.name}" for view in views)
                if not any(map(walk.has, folders)):
                    continue
            # An optimizer's own `state_dict` knows its parameters by position.
            if (position := next(positions)) in listed:
                name = f"#{position}" if f"#{position}" in listed else position
                views = [views[0]._replace(name=name)]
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
                finishes.append(_load_state(walk, key, stepping, group, parameter, views, known))
                if walk.world_size > 1 and _loads_replica(walk, key, parameter, views[0]):
                    replicas.append(parameter)
        if len(texts) > 1:
            first, second, *_ = texts.values()
            raise InvalidError(
                f"{first} and {second} are in one group of {key}, but were saved with different "
                f'settings; group them as before, or pass exclude="{key}/groups"'
            )
        for text in texts:
            finishes.append(_load_settings(walk, f"{key}, group {number}", group, text))
    finishes.append(
        lambda: LoadedState(stepping).remember(replicas, sampled=not is_symmetric(stepping))
    )
    return lambda: [finish() for finish in finishes]


def _load_extras(walk: LoadWalk, key: str, optimizer: Any) -> list[Finish]:
    """Loads what an optimizer keeps beside the state of each parameter."""
    if isinstance(optimizer, torch.optim.LBFGS):
        pin_order(walk, key, optimizer)
    inner = _separate_optimizers(key, optimizer).items()
    finishes = [load(walk, own_key, it) for own_key, it in inner if walk.has(own_key)]
    if walk.has(f"{key}/shared"):
        state = optimizer.state
        shared = {name: it for name, it in state.items() if not isinstance(name, torch.Tensor)}
        finish = walk.visit(f"{key}/shared", shared, Hint())
        finishes.append(lambda: state.update(finish()))
    return finishes


def _load_state(
    walk: LoadWalk,
    key: str,
    optimizer: Any,
    group: dict[str, Any],
    parameter: Any,
    views: list[_View],
    known: bool,
) -> Finish:
    state = optimizer.state
    # A scalar's moments look like counters, so other weights go first and tell which is which.
    views = sorted(views, key=lambda it: not (it.hint.placement and it.hint.placement.shape))
    folders = [f"{key}/state/{view.name}" for view in views]
    if not any(map(walk.has, folders)):
        unstepped = known and all(walk.selects(folder) for folder in folders)
        return lambda: unstepped and state.pop(parameter, None)
    # The history of L-BFGS grows, so what it holds now is no template for what was stored.
    fields = {} if isinstance(optimizer, torch.optim.LBFGS) else dict(state.get(parameter, {}))
    made: dict[str, Any] = {}
    adopted, finishes = set(), {}
    # Each weight in a flat buffer has stored its own copy of the buffer's counters.
    copies: list[tuple[str, str, Finish]] = []
    for view, folder in zip(views, folders, strict=True):
        for level in walk.levels(folder):
            field, own_key = keys.parse(level)[1], f"{folder}/{level}"
            is_number = field == "step" and own_key in walk.texts
            if fields.get(field) is not None and not is_number:
                continue
            if own_key in walk.tensors and walk.annotation(own_key) == _WHOLE:
                name, shape = walk.tensors[own_key]
                dtype = tensors.dtype_of(own_key, name)
                fields[field] = torch.empty(shape, dtype=dtype, device=parameter.device)
            elif _needs_first_step(walk, own_key, parameter):
                made = made or first_state(own_key, optimizer, group, parameter)
                fields[field] = made.get(field)
            else:
                fields[field] = _allocate(walk, own_key, field, group, parameter, view)
            if fields[field] is None:
                adopted.add(field)
        for field, value in fields.items():
            hint = _hint(view, parameter, field, value, later=False)
            own_key = keys.of_name(folder, field)
            if field in finishes and not getattr(value, "ndim", 0):
                own = value.clone() if isinstance(value, torch.Tensor) else value
                if walk.has(own_key):
                    copies.append((field, own_key, walk.visit(own_key, own, hint)))
            else:
                finishes[field] = walk.visit(own_key, value, hint)

    def finish() -> None:
        loaded = {field: end() for field, end in finishes.items()}
        for field, own_key, end in copies:
            if (own := end()) != loaded[field]:
                raise InvalidError(
                    f"{own_key} is {own} and that of {views[0].name} is {loaded[field]}, but they "
                    "now share one flat buffer, which has one such value; give them groups of "
                    "their own, or load only the weights"
                )
        if "step" in loaded:
            loaded["step"] = _step_for(optimizer, group, parameter, loaded["step"])
        for field in () if parameter.is_cpu else adopted:
            loaded[field] = pytree.tree_map_only(
                torch.Tensor, lambda tensor: tensor.to(parameter.device), loaded[field]
            )
        state[parameter].clear()
        state[parameter].update(loaded)

    return finish


def _step_for(optimizer: Any, group: dict[str, Any], parameter: Any, step: Any) -> Any:
    """torch's optimizers count their steps in a tensor, and DeepSpeed's own in an integer."""
    package = str(type(optimizer).step.__module__)
    if package.startswith("deepspeed.ops."):
        return int(step)
    if type(step) is int and package.startswith("torch.optim.adam"):
        if not step:
            raise InvalidError(
                "the stored optimizer has moments but has counted no step for them, as FusedAdam "
                "does for all but a group's last weight; keep that class, or load only the weights"
            )
        device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        return torch.tensor(step, dtype=torch.float32, device=device)
    return step


def _needs_first_step(walk: LoadWalk, key: str, parameter: Any) -> bool:
    """Whether a field's shape and dtype are too little to build it from."""
    if walk.annotation(key):
        return True
    if key in walk.tensors or not (levels := walk.levels(key)):
        return False
    # A checkpoint that DCP wrote, or an earlier release, has no annotation for torchao's moments.
    is_torchaos = {"codes", "scale"} <= set(levels)
    return is_torchaos or tensors.is_distributed(parameter) or bool(walk.annotations_under(key))


def _allocate(
    walk: LoadWalk, key: str, field: str, group: dict[str, Any], parameter: Any, view: _View
) -> torch.Tensor | None:
    """The tensor that an optimizer's first step would have made, if `key` is stored as one."""
    if key not in walk.tensors:
        return None
    name, shape = walk.tensors[key]
    dtype = tensors.dtype_of(key, name)
    dims = len(view.hint.placement.shape) if view.hint.placement else parameter.dim()
    if field in _COUNTERS or (not shape and dims):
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


def _scheduled(settings: dict[str, Any]) -> set[str]:
    """The settings that a scheduler moves. It leaves beside them what the user has chosen."""
    rate = {"lr"} if "initial_lr" in settings else set()
    return rate | ({"momentum", "betas"} if "max_momentum" in settings else set())


def _load_settings(walk: LoadWalk, what: str, group: dict[str, Any], text: str) -> Finish:
    stored = values.decode(what, text)

    def assign(old: Any, new: Any) -> Any:
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(assign, old, new))
        return old.fill_(new) if isinstance(old, torch.Tensor) else new

    def finish() -> None:
        current = _settings(group)
        moved = _scheduled(current) & _scheduled(stored)
        chosen = {name: new for name, new in stored.items() if name not in moved}
        walk.warn_of_changes(what, current, chosen)
        changed = {name: new for name, new in stored.items() if current.get(name, ...) != new}
        group.update({name: assign(group.get(name), new) for name, new in changed.items()})

    return finish
