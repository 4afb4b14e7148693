"""A loader's steps in a trainer's terms: ranks, epochs and micro-batches.

A loader's step is always one optimizer step, so that a run's data does not depend on how many ranks
and micro-batches it is divided among.
"""

import bisect
import math
import os

import torch

from .. import _layout
from .._batch import Batch, micro_batches
from .._cuda import ON_HOST, upload
from .._errors import InvalidError
from .._host import remember
from .._loader import Loader


def unwrap(data: object) -> Loader | None:
    """The loader that `data` is, or that it is a plain `DataLoader` around."""
    if isinstance(data, Loader):
        return data
    if not (isinstance(data, torch.utils.data.DataLoader) and isinstance(data.dataset, Loader)):
        return None
    if data.batch_size is not None or data.collate_fn is not torch.utils.data.default_convert:
        raise InvalidError(
            "a Loader makes whole batches, so a DataLoader's batch_size and collate_fn cannot "
            "apply to it; pass the Loader itself"
        )
    return data.dataset


def check_joined(loader: Loader, processes: int, cpu_setting: str) -> None:
    """Refuses a trainer that takes itself for the job's only process, as accelerate's do on a
    machine without GPUs. Each rank would train a model of its own into the same run."""
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if processes == 1 and loader._options["world_size"] == launched > 1:
        raise InvalidError(
            f"the job has {launched} ranks, but the trainer has not joined them; check that it "
            f"sees its GPU, or give {cpu_setting} to train on CPUs"
        )


def place(loader: Loader, ranks: int, rank: int | None = None) -> None:
    """Makes sure that the loader divides its rows among the trainer's data-parallel `ranks`.

    A loader that has only its default place is moved to `rank`, where the trainer tells that.
    """
    if loader._arguments[1] != "torch":
        raise InvalidError('this trainer needs torch tensors; give the Loader framework="torch"')
    options = loader._options
    own = {name: options[name] for name in ("rank", "world_size")}
    if own["world_size"] * options["context_size"] == ranks:
        return
    if rank is None or own != _layout.joined():
        raise InvalidError(
            f"the Loader divides its rows among {own['world_size']} ranks, and the trainer has "
            f"{ranks} data-parallel ones; give the Loader its mesh, or rank and world_size"
        )
    loader._reopen(rank=rank, world_size=ranks)


def batch_sizes(loader: Loader) -> list[int]:
    """Each global batch size that the loader has."""
    given = loader._options["global_batch_size"]
    return [size for _, size in given] if isinstance(given, list) else [given]


def divides(loader: Loader, parts: int) -> bool:
    """Whether each rank's batches can be cut into so many equal micro-batches."""
    return all(size % (parts * loader._options["world_size"]) == 0 for size in batch_sizes(loader))


def check_parts(loader: Loader, parts: int, setting: str) -> None:
    """Refuses a number of micro-batches, from the trainer's `setting`, that does not fit."""
    if not divides(loader, parts):
        sizes = " and ".join(map(str, batch_sizes(loader)))
        raise InvalidError(
            f"{setting}={parts} on {loader._options['world_size']} rank(s) does not divide the "
            f"Loader's global_batch_size of {sizes}, which is one whole optimizer step"
        )


def check_finite(loader: Loader) -> None:
    """Refuses to evaluate for ever."""
    if loader.last_step is None:
        raise InvalidError("a Loader for evaluation must end; give it epochs=1 and shuffle=False")


def steps_per_epoch(loader: Loader) -> int:
    """The steps in which the loader reads a source once: the first to end, in a mixture."""
    if (last := loader.last_step) is not None:
        return max(1, math.ceil(last / int(loader._options["epochs"])))

    def epochs_in(steps: int) -> float:
        return float(max(source["epochs"] for source in loader.summary(steps)))

    return bisect.bisect_left(range(len(loader)), 1.0, key=epochs_in)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Moves a batch without waiting for the device. As from a loader, two counts stay behind."""
    if device.type != "cuda":
        return {name: tensor.to(device) for name, tensor in batch.items()}
    moved = dict(batch)
    for name in batch.keys() - ON_HOST:
        tensor = batch[name]
        moved[name] = upload(tensor, device) if tensor.is_cpu else tensor.to(device)
        if tensor.is_cpu and tensor.ndim < 2:
            remember(moved[name], tensor.numpy())
    return moved


def split(loader: Loader, batch: Batch, parts: int, *, across_ranks: bool = True) -> list[Batch]:
    """Cuts a step's batch into micro-batches. All ranks call it.

    Each gets `mean_loss_tokens`, the mean number of targets in the step's micro-batches. A trainer
    averages over micro-batches and ranks, so each one's summed loss over that number comes to the
    mean over the whole batch.
    """
    options = loader._options
    if across_ranks:
        ranks = options["world_size"] * options["context_size"]
        mean = loader.global_loss_tokens(batch).clamp(min=1) / (ranks * parts)
    else:
        mean = batch["loss_tokens"].clamp(min=1) / parts
    rows = len(batch["input_ids"]) // parts
    return [part | {"mean_loss_tokens": mean} for part in micro_batches(batch, rows)]
