"""What the watchdog asks of this process while its training thread hangs."""

import faulthandler
import functools
import json
import os
import signal
import sys
import tempfile


@functools.cache
def _dumper(_process: int) -> tuple[int, str]:
    descriptor, name = tempfile.mkstemp(prefix="shardmill-stacks-")
    os.unlink(name)
    number = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else signal.SIGUSR2
    faulthandler.register(number, descriptor, all_threads=True)
    return int(number), f"/dev/fd/{descriptor}"


def stack_dumper() -> tuple[int, str]:
    """A signal that appends the stacks of all threads to a file, and that file."""
    return _dumper(os.getpid())


def collectives() -> int:
    """How many collectives this rank has begun, in all of its process groups."""
    dist = sys.modules.get("torch.distributed.distributed_c10d")
    if dist is None:
        return 0
    from .._frameworks.torch.group import own_groups, uneven_calls

    groups = [*dist._world.pg_map, *own_groups()]
    return sum(group._get_sequence_number_for_group() for group in groups) - uneven_calls()


def waiting_groups() -> int:
    """How many process groups have a collective under way, by PyTorch's flight recorders."""
    recorders = sys.modules.get("torch._C._distributed_c10d")
    # One is gloo's and the other NCCL's. Without their entries, neither calls CUDA.
    dumps = (getattr(recorders, f"_dump_{name}_trace_json", None) for name in ("fr", "nccl"))
    return sum(
        int(group["last_enqueued_collective"]) > int(group["last_completed_collective"])
        for dump in filter(None, dumps)
        for group in json.loads(dump(False)).get("pg_status", {}).values()
    )
