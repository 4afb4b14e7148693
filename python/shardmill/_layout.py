"""Where a process stands among those that share each step."""

import os
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ._errors import InvalidError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

DATA = ("dp", "dp_replicate", "dp_shard", "ddp", "fsdp", "data", "batch", "replicate", "shard")
CONTEXT = ("cp", "context")
SAME_ROWS = ("tp", "pp", "tensor", "pipeline", "model")


def distributed() -> Any:
    """`torch.distributed` if it is initialised, else None. This never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def ranks(mesh: "DeviceMesh | None", **given: int | None) -> dict[str, int]:
    """`rank`, `world_size`, `context_rank` and `context_size`, from a mesh or as given.

    It is empty while nothing says where this process stands.
    """
    found = {name: value for name, value in given.items() if value is not None}
    if mesh is not None:
        if found:
            raise InvalidError(f"give either mesh or {min(found)}, not both")
        found["rank"], found["world_size"] = _place(mesh, DATA)
        found["context_rank"], found["context_size"] = _place(mesh, CONTEXT)
        return found
    for index, size in ("rank", "world_size"), ("context_rank", "context_size"):
        if (index in found) != (size in found):
            raise InvalidError(f"give both {index} and {size}, or neither")
    if "rank" in found:
        return found
    if found:
        raise InvalidError("with context_rank, give the data-parallel rank and world_size too")
    return joined() or {}


def joined() -> dict[str, int] | None:
    """This process's place in `torch.distributed`, if that is initialised."""
    dist = distributed()
    return dist and {"rank": dist.get_rank(), "world_size": dist.get_world_size()}


def check_alone() -> None:
    """Refuses to give whole batches to a process that a launcher started as one of several."""
    if (size := os.environ.get("WORLD_SIZE", "1")) not in ("", "1"):
        raise InvalidError(
            f"WORLD_SIZE is {size} but torch.distributed is not initialised, so all ranks would "
            "get the same rows; call init_process_group before the first batch, or give the "
            "loader rank and world_size"
        )


def token_groups(mesh: "DeviceMesh") -> "list[ProcessGroup]":
    """The groups along which ranks hold different tokens."""
    return [mesh.get_group(dim) for dim in _dims(mesh, DATA + CONTEXT) if mesh.size(dim) > 1]


def reducing_device(group: "ProcessGroup | None", own: str) -> str:
    """A kind of device that `group` can sum on, `own` if possible. NCCL takes no CPU tensors."""
    kinds = [pair.split(":")[0] for pair in distributed().get_backend_config(group).split(",")]
    return own if own in kinds else "cpu" if "cpu" in kinds else kinds[0]


def _dims(mesh: "DeviceMesh", wanted: Collection[str]) -> list[int]:
    names = mesh.mesh_dim_names or (("dp",) if mesh.ndim == 1 else ("",) * mesh.ndim)
    for dim, name in enumerate(names):
        if name.lower() not in DATA + CONTEXT + SAME_ROWS and mesh.size(dim) > 1:
            raise InvalidError(
                f"cannot tell whether the ranks along the mesh's dimension {name or dim!r} share "
                "their rows; name it dp, cp, tp or pp, or give rank and world_size instead"
            )
    return [dim for dim, name in enumerate(names) if name.lower() in wanted]


def _place(mesh: "DeviceMesh", names: Collection[str]) -> tuple[int, int]:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise InvalidError("this process is not in the mesh that the loader was given")
    rank, size = 0, 1
    for dim in _dims(mesh, names):
        rank, size = rank * mesh.size(dim) + coordinate[dim], size * mesh.size(dim)
    return rank, size
