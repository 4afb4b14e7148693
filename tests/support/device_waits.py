"""Finds the calls at which the host would wait for a GPU, by running them on CPU tensors."""

import traceback
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# On the CPU these reach no operator, so the dispatch mode cannot see them.
READS = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}
# The result of these, or its shape, depends on the values.
SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class DeviceWaits:
    """Within it, `seen` lists each read of a tensor that stands for one on a device.

    Those are the tensors in the iterables given, those given to `place`, and all that are computed
    from them, but for the result of `.to("cpu", non_blocking=True)`. Blocking uploads and waits
    for events are not seen.
    """

    def __init__(self, *groups):
        self.seen = []
        self._storages = {}
        self._modes = _Functions(self), _Operators(self)
        for group in groups:
            self.place(*group)

    def place(self, *tensors):
        for storage in _storages(tensors):
            # The weak reference keeps the address from going to another storage.
            self._storages[storage._cdata] = StorageWeakRef(storage)

    def unplace(self, *tensors):
        for storage in _storages(tensors):
            del self._storages[storage._cdata]

    def place_batch(self, batch):
        """Places what a loader puts on the device."""
        self.place(*(batch[name] for name in batch if name not in ("step", "max_seqlen")))
        return batch

    def holds(self, *values):
        return any(storage._cdata in self._storages for storage in _storages(values))

    def note(self, call):
        torchs = str(Path(torch.__file__).parent)
        frames = traceback.extract_stack()
        *_, frame = (f for f in frames if not f.filename.startswith((torchs, __file__)))
        self.seen.append(f"{call} at {frame.filename}:{frame.lineno}")

    def __enter__(self):
        for mode in self._modes:
            mode.__enter__()
        return self

    def __exit__(self, *error):
        for mode in reversed(self._modes):
            mode.__exit__(*error)


def _storages(values):
    tensors = (getattr(value, "_local_tensor", value) for value in tree_leaves(values))
    plain = (torch.Tensor, torch.nn.Parameter)
    return [it.untyped_storage() for it in tensors if type(it) in plain and not it.is_sparse]


class _Functions(TorchFunctionMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        to_host = name == "to" and "cpu" in [it for it in args[1:2] if isinstance(it, str)]
        if (name in READS or to_host) and self.waits.holds(args[0]):
            if to_host and kwargs.get("non_blocking"):
                self.waits.unplace(copy := func(*args, **kwargs).clone())
                return copy
            self.waits.note(name)
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.waits.holds(args, kwargs):
            self.waits.place(result)
            if func.overloadpacket is torch.ops.aten.index:
                syncs = any(it is not None and it.dtype == torch.bool for it in args[1])
            else:
                syncs = bool(SYNCING_TAGS & set(func.tags))
            if syncs:
                self.waits.note(func)
        return result
