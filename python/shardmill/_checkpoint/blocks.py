"""Memory as the native store takes it, and numpy's arrays as such memory."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidError
from .declared import Placement, Runs, covered


class Block(NamedTuple):
    """Part of the logical tensor `key`, in `size` bytes at `address` that `owner` keeps alive."""

    key: str
    dtype: str
    item: int
    shape: tuple[int, ...]
    # For each dimension, the logical indexes held. None for all.
    runs: tuple[Runs, ...] | None
    # The range held of those runs once they are flattened, if the memory is 1-D.
    flat: tuple[int, int] | None
    # In elements.
    strides: tuple[int, ...]
    address: int
    size: int
    owner: object
    # The NVIDIA GPU that the tensor is on.
    gpu: int | None = None
    # The stream that uses it, if the memory is that GPU's own and not a copy on the host.
    stream: int | None = None


class Memory(NamedTuple):
    """A tensor's elements. If they are a copy, `write_back` ends a load."""

    dtype: str
    item: int
    strides: tuple[int, ...]
    address: int
    size: int
    owner: object
    write_back: Callable[[], object] | None
    gpu: int | None = None
    stream: int | None = None


class Piece(NamedTuple):
    """A plain local tensor or array, and the logical tensor that it is part or all of."""

    key: str
    tensor: Any
    placement: Placement | None

    def block(self, loading: bool) -> tuple[Block, Callable[[], object] | None]:
        key, tensor, placement = self
        shape, runs, flat = tuple(tensor.shape), None, None
        if placement:
            if placement.start is None and shape != placement.local_shape:
                raise InvalidError(
                    f"{key} is {shape} on this rank, but its placement in {placement.shape} "
                    f"makes that {placement.local_shape}"
                )
            shape, runs, _ = placement
            tensor, flat = covered(tensor, placement)
        if isinstance(tensor, np.ndarray):
            memory = _array_memory(key, tensor, loading)
        else:
            from shardmill._checkpoint.tensors import tensor_memory

            memory = tensor_memory(key, tensor, loading)
        dtype, item, strides, address, size, owner, write_back, gpu, stream = memory
        block = Block(
            key, dtype, item, shape, runs, flat, strides, address, size, owner, gpu, stream
        )
        return block, write_back


def gpu_of(blocks: Iterable[Block]) -> int | None:
    """The first GPU that any of these tensors is on."""
    return next((block.gpu for block in blocks if block.gpu is not None), None)


_ARRAY_DTYPES = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}


def _array_memory(key: str, array: NDArray[Any], loading: bool) -> Memory:
    if array.dtype.name not in _ARRAY_DTYPES or np.ma.isMaskedArray(array):
        raise InvalidError(f"{key} is not a plain array of numbers; save its `tolist()`")
    if loading and not array.flags.writeable:
        raise InvalidError(f"{key} is a read-only array; load into a copy")
    host = np.require(array, array.dtype.newbyteorder("="), "C")
    strides = tuple(max(stride, 0) // host.itemsize for stride in host.strides)
    write_back = None if host is array else lambda: np.copyto(array, host)
    return Memory(
        host.dtype.name, host.itemsize, strides, host.ctypes.data, host.nbytes, host, write_back
    )


def new_array(key: str, dtype: str, shape: list[int]) -> NDArray[Any]:
    if dtype not in _ARRAY_DTYPES:
        raise InvalidError(f"{key} is stored as {dtype}, which numpy lacks; install torch")
    return np.empty(shape, dtype)
