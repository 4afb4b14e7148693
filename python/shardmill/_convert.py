"""Checkpoints in and out, as the `shardmill ckpt` commands convert and compare them."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidError
from ._locations import Location, as_text

Transform = Callable[[str, Any], Any]
# A tensor's name, its dtype's name and size, and its shape.
Described = tuple[str, str, int, list[int]]


def import_checkpoint(
    source: Location,
    checkpoint: Location,
    *,
    prefix: str = "model",
    assets: Location | Iterable[Location] = (),
    rename: Mapping[str, str] | None = None,
    exclude: str | Iterable[str] = (),
    transform: Transform | None = None,
    storage_timeout: float | None = None,
) -> dict[str, Any]:
    """Saves safetensors, a DCP folder or `torch.save` files as `checkpoint`. It runs no pickle.

    A checkpoint is `STORE`, `STORE@STEP` or `STORE@RUN:STEP`. One process calls this. It gives the
    `run` and `step`, the counts of `tensors`, `bytes` and `values`, the attached `files`, and what
    was `skipped`.

    A pattern in `rename` or `exclude` matches up to a `.` or a `/`, and one that matches nothing
    gets a warning. `exclude` applies first, and then the longest rename. To fuse tensors, a
    `transform` keeps them and returns the result with the last. It needs memory for a few copies
    of the largest tensor.

    Args:
        prefix: The key that a model's tensors go under.
        assets: Folders with a config or a tokenizer to attach, in place of the source's own.
        rename: New starts of names, by the old. Each `*` in the new is what it matched in the old.
        exclude: The starts of names to leave out. `*` stands for any text.
        transform: Takes a name, after `rename`, and its tensor. It gives a tensor, a dict of
            tensors by name, or None. It first sees all tensors on the meta device, and then again
            in the same order with their values.
        storage_timeout: Fail when one call to storage makes no progress for this many seconds. The
            default is 300.

    Sources that a folder may hold:
        DCP's `.metadata`, with or without Megatron's `metadata.json`.
        A `model.safetensors` or its index, or else all `*.safetensors` files.
        A `pytorch_model.bin`, `adapter_model.bin`, `.bin.index.json` or `pytorch_model-*.bin`.
        A single `.pt`, `.pth`, `.ckpt`, `.bin` or `.tar` file.
    """
    options = _options(prefix, assets, rename, exclude, storage_timeout)
    adapter = Adapter(transform) if transform else None
    return _native.import_checkpoint(as_text(source), as_text(checkpoint), options, adapter)


def export_checkpoint(
    checkpoint: Location,
    out: Location,
    *,
    format: Literal["safetensors", "dcp"] = "safetensors",
    prefix: str | None = None,
    dtype: object = None,
    shard_bytes: int = 5_000_000_000,
    tensors_only: bool = False,
    assets: Location | Iterable[Location] = (),
    rename: Mapping[str, str] | None = None,
    exclude: str | Iterable[str] = (),
    transform: Transform | None = None,
    storage_timeout: float | None = None,
) -> dict[str, Any]:
    """Writes the tensors under `prefix` into the folder `out`, which `from_pretrained` then loads.

    A peft model gives its adapters, for `PeftModel.from_pretrained`. The result and the other
    arguments are those of `import_checkpoint`.

    A tied weight is written under each of its names. The `dtype` in `config.json` becomes that
    of the weights, unless the model is quantized, and `bos_token_id` that of the data's start
    token. Files attached to the save come before those that it recorded by itself. A save of
    another library's model has its data's tokenizer only if the data has loss masks. Adapters
    are written as `adapter_model.safetensors` and `adapter_config.json`.

    Args:
        format: With "dcp", the folder holds the whole state, optimizer included, for PyTorch's own
            `dcp.load`. That format takes no `dtype`, `tensors_only`, `assets` or `transform`.
        prefix: Export what is under this key. The default is "model", or for DCP everything.
        dtype: A floating-point type to cast to, after any transform, as a name or a `torch.dtype`.
            What transformers keeps in float32 stays so.
        shard_bytes: The most bytes of tensors in a file.
        tensors_only: Write no config and no tokenizer, and do not ask for a whole model.
    """
    if prefix is None:
        prefix = "" if format == "dcp" else "model"
    options = _options(prefix, assets, rename, exclude, storage_timeout)
    options["format"] = format
    options["dtype"] = _name(dtype)
    options["shard_bytes"] = shard_bytes
    options["tensors_only"] = tensors_only
    opened = _native.Checkpoint(as_text(checkpoint), storage_timeout)
    adapter = Adapter(transform) if transform else None
    return _native.export_checkpoint(opened, as_text(out), options, adapter)


def average_checkpoints(
    checkpoints: Iterable[Location],
    out: Location,
    *,
    prefix: str = "model",
    weights: Iterable[float] = (),
    dtype: object = None,
    take_last: str | Iterable[str] = (),
    storage_timeout: float | None = None,
) -> dict[str, Any]:
    """Saves the mean of the checkpoints' weights as the checkpoint `out`, which exports as they do.

    Sums are in float64. Counters, plain values and attached files are the last checkpoint's. Any
    other tensor that is not a floating-point one of 16 bits or more must be the same in all.

    It gives the `run` and `step`, the counts of `tensors` and `bytes`, the attached `files`, and in
    `from_last` the keys that were not averaged though they may differ.

    There may be 2 to 128 checkpoints, from any stores and layouts, with the same keys and
    shapes. Types that differ between them give float32 or float64. The result's metadata lists
    them under `averaged`.

    Args:
        out: By default the step is the greatest of theirs, and the run is "main", or "average" in
            a store whose "main" is a training run.
        prefix: Average what is under this key, and leave the rest out. "" takes everything.
        weights: How much each checkpoint counts. By default all count the same.
        dtype: "float32" or "float64", to keep the means in at least that type.
        take_last: The starts of keys whose tensors are taken from the last checkpoint.
    """
    if isinstance(checkpoints, str | os.PathLike):
        raise InvalidError(f"give a list of checkpoints to average, and not only {checkpoints}")
    options = {
        "prefix": prefix,
        "weights": [float(weight) for weight in weights],
        "dtype": _name(dtype),
        "take_last": _patterns(take_last),
        "storage_timeout": storage_timeout,
    }
    return _native.average_checkpoints([as_text(it) for it in checkpoints], as_text(out), options)


def diff_checkpoints(
    first: Location, second: Location, *, storage_timeout: float | None = None
) -> dict[str, Any]:
    """Which tensors and values differ, and by how much, as `shardmill ckpt diff --json` says.

    `changed` counts the elements whose bits differ, or between two types whose values do.
    `relative` is the L2 norm of the difference over that of the first tensor. Infinities and
    NaNs are counted apart. `equal` says whether nothing differs, and the command exits with 0
    either way. Tensors with the same hashes are not read, so this finds no damage.
    """
    opened = (_native.Checkpoint(as_text(it), storage_timeout) for it in (first, second))
    return _native.diff_checkpoints(*opened)


def describe_checkpoint(
    checkpoint: Location, *, storage_timeout: float | None = None
) -> dict[str, Any]:
    """What a checkpoint holds, from its catalog alone. It reads no tensor, and needs no torch.

    It gives the fields of `Checkpointer.info`, and two more. `tensors` has a dict for each key,
    with the name of the `dtype` and the whole `shape`. `values` lists the keys of the plain values.
    """
    opened = _native.Checkpoint(as_text(checkpoint), storage_timeout)
    tensors = {
        key: {"dtype": dtype, "shape": tuple(shape)} for key, dtype, shape in opened.tensors()
    }
    return {**opened.info(), "tensors": tensors, "values": list(opened.values())}


def _name(dtype: object) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _patterns(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _options(
    prefix: str,
    assets: Location | Iterable[Location],
    rename: Mapping[str, str] | None,
    exclude: str | Iterable[str],
    storage_timeout: float | None,
) -> dict[str, Any]:
    folders = [assets] if isinstance(assets, str | os.PathLike) else assets
    names = {
        "rename": list((rename or {}).items()),
        "exclude": _patterns(exclude),
    }
    return {
        "prefix": prefix,
        "assets": [as_text(folder) for folder in folders],
        "storage_timeout": storage_timeout,
        "names": names,
    }


class Adapter:
    """A user's transform, as the native converter calls it."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform

    def plan(self, name: str, dtype: str, shape: list[int]) -> list[Described]:
        import torch

        from ._frameworks.torch.tensors import dtype_of

        tensor = torch.empty(shape, dtype=dtype_of(name, dtype), device="meta")
        try:
            with torch.device("meta"):
                result = self._transform(name, tensor)
        except Exception as error:
            raise InvalidError(
                f"the transform failed on {name}, which it first sees on the meta device, with a "
                f"shape and no values: {error!r}"
            ) from error
        return [described for described, _ in _outputs(name, result)]

    def apply(
        self, name: str, dtype: str, shape: list[int], data: NDArray[np.uint8]
    ) -> list[tuple[Described, NDArray[np.uint8]]]:
        from ._frameworks.torch.tensors import from_bytes, to_bytes

        result = self._transform(name, from_bytes(name, dtype, shape, data))
        return [(described, to_bytes(tensor)) for described, tensor in _outputs(name, result)]


def _outputs(name: str, result: Any) -> list[tuple[Described, Any]]:
    import torch

    named = {} if result is None else result if isinstance(result, Mapping) else {name: result}
    if not all(isinstance(n, str) and isinstance(t, torch.Tensor) for n, t in named.items()):
        raise InvalidError(
            f"for {name} the transform gave a {type(result).__name__}; give a tensor, a dict of "
            "tensors by name, or None"
        )
    return [
        ((key, str(t.dtype).removeprefix("torch."), t.element_size(), list(t.shape)), t)
        for key, t in named.items()
    ]
