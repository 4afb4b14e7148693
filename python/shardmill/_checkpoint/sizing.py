"""Guessing the size of a state's snapshot, without running any of the user's code."""

import math
import sys
from collections import deque
from typing import Any

import numpy as np

from .declared import Shard


def snapshot_bytes(state: Any) -> tuple[int, bool]:
    """About how many bytes all ranks save together, and whether the state looks like a trainer's.

    It errs on the low side: what it does not know, or only other ranks hold, counts for nothing.
    """
    torch = sys.modules.get("torch")
    size, trains = 0, False
    seen: dict[int, object] = {}
    queue = deque([state])
    while queue:
        value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, np.ndarray):
            size += value.nbytes
        elif isinstance(value, dict):
            queue.extend(value.values())
        elif isinstance(value, list | tuple):
            queue.extend(value)
        elif isinstance(value, Shard):
            queue.append(value.tensor)
        elif torch and isinstance(value, torch.Tensor):
            # FSDP1's ShardedTensor has neither `numel` nor `element_size`.
            if not torch.nn.parameter.is_lazy(value):
                size += math.prod(value.shape) * value.dtype.itemsize
        elif torch and isinstance(value, torch.nn.Module):
            queue.extend([*value.parameters(), *value.buffers()])
        elif torch and isinstance(value, torch.optim.Optimizer):
            trains = True
            queue.append(getattr(value, "state", None))
            if isinstance(value, torch.optim.Adam | torch.optim.AdamW) and not value.state:
                # Its two moments come with its first step.
                weights = [p for group in value.param_groups for p in group["params"]]
                size += 2 * snapshot_bytes([p for p in weights if p.requires_grad])[0]
        elif type(value).__module__.startswith("shardmill.") and hasattr(value, "_datasets"):
            trains = True
    return size, trains
