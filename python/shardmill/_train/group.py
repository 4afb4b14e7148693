"""This rank's device, and the process group that joins it to the others."""

import os
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.rendezvous import rendezvous

from .. import _native
from .._errors import InvalidError

_ON_CPU = 'set CUDA_VISIBLE_DEVICES="" to train on the CPU'
# How much longer a collective waits than Shardmill does, whose errors name the cause.
_MARGIN_SECONDS = 120


def choose_device() -> torch.device:
    """This rank's GPU, or the CPU on a node that has none."""
    count, rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), rank + 1)
    if count >= ranks:
        return torch.device("cuda", rank)
    if count:
        raise InvalidError(
            f"this node has {ranks} ranks and only {count} GPU(s); start one rank for each GPU, "
            f"and let every rank see all of the node's GPUs, or {_ON_CPU}"
        )
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if given[:1].isdecimal() or given.startswith(("GPU-", "MIG-")):
        raise InvalidError(
            f"CUDA_VISIBLE_DEVICES is {given}, but torch {torch.__version__} finds no GPU; check "
            f"the driver and that build of torch, or {_ON_CPU}"
        )
    return torch.device("cpu")


def start_group() -> None:
    device = choose_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, rank, size = next(rendezvous("env://"))
    # torchrun keeps its store over a restart, with the addresses of the dead ranks in it. Each node
    # counts its own restarts, so with several only TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 helps.
    if os.environ.get("GROUP_WORLD_SIZE") == "1":
        attempt = f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        store = dist.PrefixStore(attempt, store)  # type: ignore[attr-defined]
    # Ranks with different back ends would wait for each other until a timeout.
    if store.compare_set("shardmill/device", "", device.type).decode() != device.type:
        own, other = ("a GPU", "none") if device.type == "cuda" else ("no GPU", "one")
        raise InvalidError(f"rank {rank} has {own} and another rank has {other}; check the nodes")
    backend = "nccl" if device.type == "cuda" else "gloo"
    if backend == "gloo":
        # Left alone, gloo takes the address of the host's name, which is often loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _native.job_interface()[0])
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def extend_timeout(options: SimpleNamespace, group: Any) -> None:
    """Makes a group's collectives outlast the run's own limits on a hang and on storage."""
    longest = max(options.hang_timeout or 0, options.storage_timeout or 0)
    timeout = timedelta(seconds=min(longest, 1e9) + _MARGIN_SECONDS)
    if timeout > c10d._get_default_timeout(dist.get_backend(group)):
        # Older releases of torch have only the private name.
        (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)
