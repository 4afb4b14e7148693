"""The PyTorch back end of `shardmill train`. The loop that drives it is in `trainer/`.

torch takes seconds to import, so a single process leaves that until its flags and data are checked.
"""

import importlib.util
import os
from contextlib import ExitStack
from typing import Any

from .._errors import InvalidError

_joined = ExitStack()


def join() -> Any:
    """Joins the job that torchrun has started, if any, and gives the ranks' CPU group."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InvalidError("training needs torch and transformers: pip install 'shardmill[train]'")
    if os.environ.get("WORLD_SIZE", "1") == "1" and "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    import torch.distributed as dist

    from .._checkpoint import cpu_group
    from .group import start_group

    start_group()
    _joined.callback(dist.destroy_process_group)
    return cpu_group()


def leave() -> None:
    """Ends what `join` began. Without it, the group's threads may abort the process as it exits."""
    _joined.close()
