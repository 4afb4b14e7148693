"""The PyTorch back end of `shardmill train`. The loop that drives it is in `trainer/`.

torch takes seconds to import, so a single process leaves that until its flags and data are checked.
"""

import importlib.util
import os
from typing import Any

from .._errors import InvalidError


def join() -> Any:
    """Joins the job that torchrun has started, if any, and gives the ranks' CPU group."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InvalidError("training needs torch and transformers: pip install 'shardmill[train]'")
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    from .._checkpoint import cpu_group
    from .parallel import start_group

    start_group()
    return cpu_group()


def leave() -> None:
    """Ends what `join` began. Without it, the group's threads may abort the process as it exits."""
    import torch.distributed as dist

    dist.destroy_process_group()
