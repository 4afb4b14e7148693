"""`shardmill train`, to which every model is a large one.

Each rank also prints the largest share of the model's weights that it has held while making it,
and the shortest timeout of its process groups.
"""

import json
import sys
from datetime import timedelta

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardmill.__main__ import main
from shardmill._train import backend, weights


class Memory(TorchDispatchMode):
    """Follows the memory of all matrices that operators give."""

    def __init__(self):
        super().__init__()
        self.peak, self.live = 0, {}

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.ndim > 1 and not tensor.is_meta:
                storage = tensor.untyped_storage()
                # A file that is mapped cannot be resized, and is not the rank's own memory.
                if storage.resizable():
                    self.live[storage._cdata] = StorageWeakRef(storage), storage.nbytes()
        self.live = {key: it for key, it in self.live.items() if not it[0].expired()}
        self.peak = max(self.peak, sum(size for _, size in self.live.values()))
        return result


class Backend(backend.Backend):
    def build(self, vocabulary):
        self.memory = Memory().__enter__()
        model = super().build(vocabulary)
        self.bytes = 4 * model["parameters"]
        return model

    def _try_model(self):
        self.memory.__exit__(None, None, None)
        groups = torch.distributed.distributed_c10d._world.pg_map
        waits = [group._get_backend(torch.device("cpu")).options._timeout for group in groups]
        line = {
            "held": self.memory.peak / self.bytes,
            "timeout": min(waits, default=timedelta.max).total_seconds(),
        }
        sys.stdout.write(json.dumps(line) + "\n")
        sys.stdout.flush()
        super()._try_model()


weights.WHOLE_BYTES, backend.Backend = 0, Backend
main(["train", *sys.argv[1:]])
