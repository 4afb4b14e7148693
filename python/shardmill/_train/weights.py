"""Making a model's weights one block at a time, so that no rank ever holds all of them.

transformers builds or loads the model as usual, but each matrix past the first `WHOLE_BYTES` moves
to the meta device as it is registered. Buffers and vectors stay, and a matrix keeps its identity,
so ties hold. `fill` then makes the matrices of one block real, just before that block is sharded.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.nn import Module, Parameter
from torch.nn.modules import module as hooks
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .._errors import InvalidError

WHOLE_BYTES = 64 << 20

Box = tuple[slice, ...]
Boxes = Callable[[Module, torch.Size], Box]
"""This rank's part of a module's matrix of that shape."""


class Weights:
    """The matrices of one model that are not on `device` yet."""

    def __init__(self, device: torch.device) -> None:
        #: Whether the model has been built with all of its weights.
        self.is_whole = True
        self._device = device
        self._kept: dict[int, Parameter] = {}
        self._kept_bytes = 0

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Surrounds the making of the model."""
        with hooks.register_module_parameter_registration_hook(self._registered):
            yield
        self._kept.clear()

    def fill(self, model: Any, block: Module) -> None:
        """Makes all weights of a block real. Only this rank's parts of them need be right."""
        raise NotImplementedError

    def _registered(self, module: Module, name: str, weight: Parameter | None) -> None:
        if type(weight) is not Parameter or weight.is_meta or id(weight) in self._kept:
            return
        if weight.ndim < 2 or not weight.is_floating_point():
            return
        if self._kept_bytes + weight.nbytes > WHOLE_BYTES and self._put_aside(module, name, weight):
            self.is_whole = False
            _replace(weight, torch.empty_like(weight, device="meta"))
        else:
            self._kept[id(weight)] = weight
            self._kept_bytes += weight.nbytes

    def _put_aside(self, module: Module, name: str, weight: Parameter) -> bool:
        """Keeps what `fill` needs of a matrix, and says whether the matrix may go."""
        return True


class RandomWeights(Weights):
    """Each rank draws each block whole, so the weights do not depend on the layout."""

    def fill(self, model: Any, block: Module) -> None:
        blank = {id(weight): weight for weight in block.parameters() if weight.is_meta}
        if not blank:
            return
        for weight in blank.values():
            _replace(weight, torch.full_like(weight, math.nan, device=self._device))
        for module in block.modules():
            # Some models leave these as their constructor has drawn them.
            if isinstance(module, Conv1D) and id(module.weight) in blank:
                torch.nn.init.normal_(module.weight, std=0.02)
        # These flags are how `from_pretrained` initializes only what a checkpoint lacks. Any module
        # above a weight may be the one that draws it.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor._is_hf_initialized = id(tensor) not in blank
        named = model.named_parameters(remove_duplicate=False)
        names = {name: weight for name, weight in named if id(weight) in blank}
        paths = [name.split(".") for name in names]
        above = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
        for name, module in model.named_modules():
            module._is_hf_initialized = name not in above
        with ExitStack() as untied:
            # transformers draws before it ties, so a tie's target has no say in the values.
            for target, source in _ties(model):
                module, name = target
                if target != source and id(weight := getattr(module, name)) in blank:
                    blind = Parameter(torch.empty_like(weight, device="meta"))
                    untied.enter_context(mock.patch.dict(module._parameters, {name: blind}))
            model.initialize_weights()
        for name, weight in names.items():
            if weight.isnan().any():
                raise InvalidError(
                    f"transformers does not initialize {name} of {type(model).__name__} on the "
                    "meta device; build the model, call save_pretrained, and train from that folder"
                )


class PretrainedWeights(Weights):
    """Each rank reads one matrix at a time, and keeps the part that `boxes_of(model)` gives."""

    def __init__(self, device: torch.device, boxes_of: Callable[[Any], Boxes]) -> None:
        super().__init__(device)
        self._boxes_of = boxes_of
        self._boxes: Boxes | None = None
        self._models: list[Any] = []
        self._tied: set[tuple[Module, str]] = set()
        self._parts: dict[int, tuple[Box, torch.Tensor]] = {}

    @contextmanager
    def deferring(self) -> Iterator[None]:
        with (
            super().deferring(),
            hooks.register_module_module_registration_hook(self._note_model),
            # Its threads would read ahead without a limit.
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        ):
            yield

    def fill(self, model: Any, block: Module) -> None:
        for weight in block.parameters():
            if weight.is_meta:
                box, whole = self._parts.pop(id(weight))
                if whole.shape != weight.shape:
                    part, whole = whole, whole.new_full(weight.shape, math.nan)
                    whole[box] = part
                _replace(weight, whole)

    def _note_model(self, parent: Module, _name: str, _child: Module | None) -> None:
        if isinstance(parent, PreTrainedModel):
            self._models.append(parent)

    def _put_aside(self, module: Module, name: str, weight: Parameter) -> bool:
        # transformers has yet to draw a weight that the files lack.
        if not getattr(weight, "_is_hf_initialized", False):
            return False
        if self._boxes is None:
            # `from_pretrained` has built the model by now, but gives it out only when it is loaded.
            model = max(set(self._models), key=lambda it: len(list(it.modules())))
            self._boxes = self._boxes_of(model)
            self._tied = {end for tie in _ties(model) for end in tie}
        # It compares the two ends of a tie if the files have both.
        if (module, name) in self._tied:
            return False
        box = self._boxes(module, weight.shape)
        layout = torch.contiguous_format
        part = weight.detach()[box].to(self._device, copy=True, memory_format=layout)
        self._parts[id(weight)] = box, part
        return True


def _ties(model: Any) -> list[tuple[tuple[Module, str], ...]]:
    """The target and the source of each tie, as a module and the name of its weight."""
    ties = ([key.rpartition(".") for key in tie] for tie in model.all_tied_weights_keys.items())
    return [tuple((model.get_submodule(path), name) for path, _, name in tie) for tie in ties]


def _replace(weight: Parameter, values: torch.Tensor) -> None:
    """Assigning to `weight.data` would not move it to or from the meta device."""
    other = Parameter(values, weight.requires_grad)
    vars(other).update(vars(weight))
    torch.utils.swap_tensors(weight, other)
