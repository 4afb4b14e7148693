"""PyTorch's tensors, DTensors included, as the plain tensors that this rank holds."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ... import _cuda
from ..._checkpoint.blocks import LocalTensor, Memory, TensorHandler
from ..._checkpoint.declared import Placement, chunk, whole
from ..._checkpoint.registry import Finish
from ..._checkpoint.sizing import SizeEstimate
from ..._checkpoint.walk import Hint, Walk
from ..._errors import InvalidError
from .subclasses import inner_tensors, visit_wrapper

PLAIN = (torch.Tensor, torch.nn.Parameter)

_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in _NAMES.items()}

# What `_share` has given, beside the objects whose ids its key holds, which must stay alive.
_SHARES: dict[tuple[int, int, torch.Size], tuple[tuple[int, Placement | None], object]] = {}
_MOST_SHARES = 1 << 15


class TorchTensorHandler(TensorHandler):
    counts_writes = True

    def visit(self, walk: Walk, key: str, value: torch.Tensor, hint: Hint) -> Finish:
        replicas, later = hint.replicas, hint.later or walk.is_later(value)
        is_plain = type(value) in PLAIN
        local = None if is_plain else getattr(value, "_local_tensor", None)
        tensors: Iterable[LocalTensor] | None = None
        if type(local) in PLAIN and hasattr(value, "_spec"):
            # Training waits for this walk, and nearly all tensors of a large model come this way.
            replicas, placement = _share(key, value)
            tensors = (_checked(key, local, placement),) if placement else ()
        elif not is_plain and is_wrapper(value):
            visit_wrapper(walk, key, value)
            replicas = replica_group(value) if is_distributed(value) else replicas
        elif not is_plain and is_distributed(value):
            replicas = replica_group(value)
        elif value.is_quantized:
            parts, make = _quantized_parts(value)
            finish = walk.mapping(key, parts, Hint())
            return lambda: make(finish())
        hint = Hint(replicas, hint.placement, later, hint.in_place)
        walk.name(value, key, hint)
        for tensor in local_tensors(key, value, hint.placement) if tensors is None else tensors:
            walk.add(tensor, hint)
        return lambda: value

    def memory(self, key: str, tensor: torch.Tensor, *, loading: bool) -> Memory:
        host, write_back, gpu, stream = tensor, None, _cuda.ordinal_of(tensor), None
        usable = tensor.is_cpu if gpu is None else _cuda.has_native_path(gpu)
        dense = tensor.layout is torch.strided
        folded = loading and dense and bool(_folded(tensor))
        if folded or not (dense and usable) or tensor.is_conj() or tensor.is_neg():
            host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            target = tensor.detach() if dense else tensor
            write_back = functools.partial(_write_back, key, target, host)
            if not loading:
                host.copy_(tensor.detach().to_dense())
        elif gpu is not None:
            stream = _cuda.current_stream(gpu)
        storage, item = host.untyped_storage(), host.element_size()
        address = host.data_ptr()
        size = max(storage.nbytes() - int(host.storage_offset()) * item, 0) if address else 0
        name = _NAMES[host.dtype]
        return Memory(name, item, host.stride(), address, size, storage, write_back, gpu, stream)

    def estimate(self, estimate: SizeEstimate, value: torch.Tensor) -> None:
        # FSDP1's ShardedTensor has neither `numel` nor `element_size`.
        if not torch.nn.parameter.is_lazy(value):
            estimate.bytes += math.prod(value.shape) * value.dtype.itemsize
        local = getattr(value, "_local_tensor", value)
        if estimate.gpu is None and type(local) in PLAIN:
            estimate.gpu = _cuda.ordinal_of(local)


def dtype_of(key: str, name: str) -> torch.dtype:
    if name not in DTYPES:
        raise InvalidError(f"{key} is stored as {name}, which torch {torch.__version__} lacks")
    return DTYPES[name]


def from_bytes(key: str, dtype: str, shape: list[int], data: Any) -> torch.Tensor:
    """The tensor whose elements a numpy array of bytes holds, in row-major order."""
    flat = torch.from_numpy(data) if len(data) else torch.empty(0, dtype=torch.uint8, device="cpu")
    return flat.view(dtype_of(key, dtype)).view(shape)


def to_bytes(tensor: torch.Tensor) -> Any:
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


def spread_sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Up to `count` evenly spaced elements, from the first to the last."""
    count = min(count, tensor.numel())
    places = [(tensor.numel() - 1) * number // max(count - 1, 1) for number in range(count)]
    return tensor.detach().reshape(-1)[places]


def is_wrapper(tensor: object) -> bool:
    """Whether it, or a DTensor's local part, is a subclass that is stored as its inner tensors."""
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) in PLAIN:
        return False
    return hasattr(local, "__tensor_flatten__") and not hasattr(local, "trigger_wait")


def is_distributed(tensor: object) -> bool:
    return hasattr(tensor, "placements") or hasattr(tensor, "local_shards")


def group_number(ranks: Iterable[int]) -> int:
    return zlib.crc32(repr(sorted(ranks)).encode())


def replica_group(tensor: Any) -> int:
    """A number for the ranks among which a distributed tensor's replicas are kept equal."""
    return _mesh_number(tensor.device_mesh) if hasattr(tensor, "placements") else 0


@functools.lru_cache(64)
def _mesh_number(mesh: Any) -> int:
    return group_number(mesh.mesh.flatten().tolist())


def local_tensors(key: str, tensor: Any, placement: Placement | None) -> Iterator[LocalTensor]:
    """What this rank holds of a tensor of any kind."""
    if type(tensor) not in PLAIN:
        if torch.nn.parameter.is_lazy(tensor):
            raise InvalidError(f"{key} is not initialised; run its lazy module once first")
        if hasattr(tensor, "placements"):
            if placement := _share(key, tensor)[1]:
                yield from local_tensors(key, tensor._local_tensor, placement)
            return
        if hasattr(tensor, "local_shards"):
            for shard in tensor.local_shards():
                sides = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
                runs = tuple(((at, at + size),) for at, size in sides)
                yield from local_tensors(key, shard.tensor, Placement(tuple(tensor.size()), runs))
            return
        if hasattr(tensor, "trigger_wait"):
            yield from local_tensors(key, tensor.trigger_wait(), placement)
            return
        if hasattr(tensor, "__tensor_flatten__"):
            for inner in inner_tensors(key, tensor, placement):
                yield from local_tensors(*inner)
            return
        if tensor.layout is torch.strided and _has_no_memory(tensor):
            raise InvalidError(
                f"{key} is a {type(tensor).__name__}, which has no memory of its own and no "
                "`__tensor_flatten__`; give it that method, or save the tensors that it wraps"
            )
    yield _checked(key, tensor, placement)


def _checked(key: str, tensor: Any, placement: Placement | None) -> LocalTensor:
    if tensor.is_meta:
        raise InvalidError(f"{key} is on the meta device; call `to_empty` on its module first")
    if tensor.is_nested:
        raise InvalidError(f"{key} is a nested tensor; save the list that `unbind()` gives")
    return LocalTensor(key, tensor, placement)


def _has_no_memory(tensor: torch.Tensor) -> bool:
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and tensor.numel() > 0 and not tensor.is_meta and not tensor.data_ptr()


def _share(key: str, tensor: Any) -> tuple[int, Placement | None]:
    """A DTensor's replica group, and this rank's place in it, unless the rank is off its mesh."""
    spec = tensor._spec
    # Hashing a mesh and placements takes longer than all else that a save does with a tensor.
    identity = id(spec.placements), id(spec.mesh), tensor.shape
    if (known := _SHARES.get(identity)) is None:
        if len(_SHARES) >= _MOST_SHARES:
            _SHARES.clear()
        placements, mesh = spec.placements, spec.mesh
        placement = _placement(key, tensor.shape, placements, mesh)
        known = _SHARES[identity] = (_mesh_number(mesh), placement), (placements, mesh)
    return known[0]


def _placement(
    key: str, shape: torch.Size, placements: tuple[Any, ...], mesh: Any
) -> Placement | None:
    """Each mesh dimension cuts what the earlier ones left. A strided shard first cuts that into
    `split_factor` sections, and takes its chunk of each."""
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    if any(placement.is_partial() for placement in placements):
        raise InvalidError(f"{key} is a partial sum, {placements}; `redistribute` it first")
    runs = whole(shape)
    for placement, index, count in zip(placements, coordinate, mesh.shape, strict=True):
        if not placement.is_replicate():
            factor = getattr(placement, "split_factor", 1)
            sections = [chunk(runs[placement.dim], section, factor) for section in range(factor)]
            runs[placement.dim] = tuple(
                run for section in sections for run in chunk(section, index, count)
            )
    return Placement(tuple(shape), tuple(runs))


def _folded(tensor: torch.Tensor) -> list[int]:
    """The dimensions whose elements all share their memory, as `expand` makes them."""
    return [d for d, step in enumerate(tensor.stride()) if not step and tensor.shape[d] > 1]


@torch.no_grad()
def _write_back(key: str, tensor: torch.Tensor, host: torch.Tensor) -> None:
    if tensor.layout is torch.strided:
        for dim in _folded(tensor):
            if not torch.equal(host, host.narrow(dim, 0, 1).expand_as(host)):
                raise InvalidError(f"{key} is expanded, and cannot hold what is stored; clone it")
            tensor, host = tensor.narrow(dim, 0, 1), host.narrow(dim, 0, 1)
        tensor.copy_(host)
    elif tensor.is_sparse:
        tensor.copy_(host.to_sparse(tensor.sparse_dim()))
    else:
        blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        sizes = tensor.values().shape[1:3] if blocked else None
        sparse = host.to(tensor.device).to_sparse(layout=tensor.layout, blocksize=sizes)
        tensor.resize_as_sparse_(sparse).copy_(sparse)


def _quantized_parts(tensor: torch.Tensor) -> tuple[dict[str, Any], Callable[[Any], torch.Tensor]]:
    """A quantized tensor's integers and scales, and how to make one from them."""
    if tensor.qscheme() is torch.per_tensor_affine:
        scales: dict[str, Any] = {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
        make: Any = torch._make_per_tensor_quantized_tensor
    else:
        scales = {
            "scale": tensor.q_per_channel_scales().clone(),
            "zero_point": tensor.q_per_channel_zero_points().clone(),
            "axis": tensor.q_per_channel_axis(),
        }
        make = torch._make_per_channel_quantized_tensor
    return {"integers": tensor.int_repr(), **scales}, lambda parts: make(*parts.values())
