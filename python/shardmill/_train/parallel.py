"""Spreading a model among ranks: DDP, FSDP2, or FSDP2 with tensor parallelism."""

import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm

from .._errors import InvalidError
from .group import extend_timeout
from .weights import Box, Boxes, Weights

# The styles of transformers' plans, in torch's terms.
SPLITS: dict[str, Any] = {
    "colwise": ColwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "colwise_rep": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise": RowwiseParallel,
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    "rowwise_rep": partial(RowwiseParallel, input_layouts=Replicate()),
}
# A module that stays whole, but sees only this rank's heads.
SUMMED = "replicated_with_grad_allreduce"


def plan_splits(options: SimpleNamespace, model: Any) -> dict[Module, str]:
    """The style of each module that `--tp` affects. Embeddings stay whole."""
    tp, config = options.tp, model.config
    if tp == 1:
        return {}
    plan = config.base_model_tp_plan or {}
    plan = {pattern: style for pattern, style in plan.items() if "embedding" not in style}
    unknown = sorted(set(plan.values()) - {*SPLITS, SUMMED})
    if not plan or unknown:
        lack = f"needs the styles {', '.join(unknown)}" if plan else "is missing from transformers"
        raise InvalidError(f"the tensor-parallel plan of {options.model} {lack}; use --fsdp")
    styles = {
        name: style
        for name, _ in model.base_model.named_modules()
        for pattern, style in plan.items()
        if fnmatchcase(name, pattern)
    }
    heads = ("num_attention_heads", "num_key_value_heads")
    sizes = {name: getattr(config, name, None) or tp for name in heads}
    for name, style in styles.items():
        if style in SPLITS:
            weight = model.base_model.get_submodule(name).weight
            sizes[f"width of {name}"] = weight.shape[_split_dimension(style)]
    for name, size in sizes.items():
        if size % tp:
            raise InvalidError(
                f"--tp {tp} does not divide the {name} of {options.model}, {size}; "
                "choose one that does, or use --fsdp"
            )
    return {model.base_model.get_submodule(name): style for name, style in styles.items()}


def own_boxes(options: SimpleNamespace, model: Any) -> Boxes:
    """Which part of each matrix `ParallelModel` leaves on this rank."""
    splits, tp = plan_splits(options, model), options.tp
    rank, size = (dist.get_rank(), dist.get_world_size()) if _is_sharded(options) else (0, 1)

    def own_box(module: Module, shape: torch.Size) -> Box:
        spans = [range(length) for length in shape]
        if (style := splits.get(module)) in SPLITS:
            dimension = _split_dimension(style)
            spans[dimension] = _chunk(spans[dimension], rank % tp, tp)
        spans[0] = _chunk(spans[0], rank // tp, size // tp)
        return tuple(slice(span.start, span.stop) for span in spans)

    return own_box


def _split_dimension(style: str) -> int:
    return 0 if style.startswith("colwise") else 1


def _chunk(span: range, index: int, count: int) -> range:
    """As `torch.chunk` cuts, with empty chunks at the end."""
    length = -(-len(span) // count)
    return span[index * length : (index + 1) * length]


def _is_sharded(options: SimpleNamespace) -> bool:
    return dist.is_initialized() and bool(options.fsdp or options.tp > 1)


def _blocks(model: Any) -> list[Module]:
    """What is made and sharded as one. Inner blocks come first, as FSDP needs."""
    names = model._no_split_modules or ()
    return [it for it in model.modules() if it is model or type(it).__name__ in names][::-1]


class ParallelModel:
    """This rank's part of a model. Parameters keep their names, whatever the layout."""

    def __init__(
        self, options: SimpleNamespace, model: Any, weights: Weights, device: torch.device
    ) -> None:
        self.model = self.forward = model
        self._summed: list[Module] = []
        if dist.is_initialized():
            extend_timeout(options, dist.group.WORLD)
        if _is_sharded(options):
            self._shard(options, weights, device)
            return
        for block in _blocks(model):
            weights.fill(model, block)
        model.to(device)
        if dist.is_initialized():
            # Without this flag DDP regroups its buckets after a job's first step, so that a resumed
            # run adds its gradients in another order than an unbroken one.
            self.forward = DistributedDataParallel(model, find_unused_parameters=True)

    def _shard(self, options: SimpleNamespace, weights: Weights, device: torch.device) -> None:
        shape = (dist.get_world_size() // options.tp, options.tp)
        self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
        for group in self._mesh.get_all_groups():
            extend_timeout(options, group)
        splits = plan_splits(options, self.model)
        self._summed = [module for module, style in splits.items() if style == SUMMED]
        # Under autocast alone, the cast of each gathered weight would stay until the backward pass.
        # Casting a block's inputs would round its rotary angles, and copy its mask.
        precision = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if options.bf16 else None,
            reduce_dtype=torch.float32 if options.bf16 else None,
            cast_forward_inputs=False,
        )
        for block in _blocks(self.model):
            weights.fill(self.model, block)
            for module in list(block.modules()):
                if (style := splits.pop(module, None)) in SPLITS:
                    split = SPLITS[style]()
                    parallelize_module(module, self._mesh["tp"], split, src_data_rank=None)
            fully_shard(block, mesh=self._mesh["dp"], mp_policy=precision)

    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        """Surrounds a micro-batch. FSDP reduces after each, or it would hold whole gradients."""
        copies = isinstance(self.forward, DistributedDataParallel)
        return self.forward.no_sync() if copies and not last else nullcontext()

    def reshard(self) -> None:
        """FSDP keeps the root's weights gathered after a forward pass that no backward follows."""
        if isinstance(self.model, FSDPModule):
            self.model.reshard()

    @torch.no_grad()
    def finish_gradients(self, clip: float) -> torch.Tensor:
        """Completes and clips the gradients, and gives their norm before clipping."""
        for module in self._summed:
            for parameter in module.parameters():
                dist.all_reduce(_local(parameter.grad)[0], group=self._mesh.get_group("tp"))
        # torch's own clipping takes tensors of one mesh, and `--tp` leaves some outside its own.
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        by_copies = defaultdict(list)
        for part, copies in map(_local, gradients):
            by_copies[copies].append(part)
        squares = [get_total_norm(parts).double() ** 2 / n for n, parts in by_copies.items()]
        square = torch.stack(squares).sum()
        if isinstance(gradients[0], DTensor):
            dist.all_reduce(square)
        norm = square.sqrt()
        if clip:
            scale = (clip / norm).clamp(max=1).float()
            for parts in by_copies.values():
                torch._foreach_mul_(parts, scale)
        return norm


def _local(tensor: Any) -> tuple[torch.Tensor, int]:
    """This rank's part of a tensor, and how many times a sum over the ranks' parts counts it."""
    if not isinstance(tensor, DTensor):
        return tensor, 1
    dimensions = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    parts = math.prod(size for size, placement in dimensions if not placement.is_replicate())
    return tensor.to_local(), dist.get_world_size() // parts
