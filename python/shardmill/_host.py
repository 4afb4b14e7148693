"""The host's copies of a batch's small tensors, whose values would otherwise cost a device sync.

They are kept beside the batch and not in it, so that its keys are the same on every device, and a
dict that a user has rebuilt from its tensors still has them.
"""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

# By a tensor's id: the reference that removes the entry, the tensor's version, and its values.
_COPIES: dict[int, tuple[object, int, NDArray[Any]]] = {}


def remember(tensor: Any, values: NDArray[Any]) -> None:
    """Notes what `tensor` holds, until it is written or dropped."""
    key, forget = id(tensor), _COPIES.pop
    _COPIES[key] = weakref.ref(tensor, lambda _: forget(key, None)), _version(tensor), values


def on_host(tensor: Any) -> NDArray[Any]:
    """The values of a tensor or an array. Only one that the loader has not made may cost a sync."""
    if not hasattr(tensor, "is_cpu"):
        return np.asarray(tensor)
    import torch

    # A compiler that traced the look-up would compile again for each tensor's id.
    look_up = torch.compiler.disable(_look_up) if torch.compiler.is_compiling() else _look_up
    values: NDArray[Any] = look_up(tensor)
    return values


def _look_up(tensor: Any) -> Any:
    if (copy := _COPIES.get(id(tensor))) and copy[1] == _version(tensor):
        return copy[2]
    return tensor.numpy(force=True)


def _version(tensor: Any) -> int:
    # Tensors that were made in inference mode do not count their writes.
    return 0 if tensor.is_inference() else int(tensor._version)
