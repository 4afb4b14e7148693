"""Checkpoints of Python and PyTorch objects.

`walk` turns a state into keyed tensors and values, `lending` and `loading` hand them to the native
store, and `checkpointer` is what users call. torch is imported only when a state holds its objects.
"""

from .checkpointer import Checkpointer
from .declared import PerRank, Shard
from .group import cpu_group
from .lending import lend
from .loading import Loading
from .saving import Saving

__all__ = ["Checkpointer", "Loading", "PerRank", "Saving", "Shard", "cpu_group", "lend"]
