"""Plain values as JSON. A type that JSON lacks is an object with one key that starts with `$`."""

import base64
import enum
import io
import json
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from .._errors import InvalidError
from . import keys


class _NotPlain(Exception):
    pass


class _UnknownTag(Exception):
    pass


def encode(key: str, value: object, inline: bool = False) -> str | None:
    """The value as text, or None if it holds a tensor or any other object. With `inline`, tensors,
    arrays and `BytesIO`s become part of the text, as they are part of one pickle under DCP."""
    try:
        return json.dumps(_tagged(key, value, keys.MAX_DEPTH, inline), separators=(",", ":"))
    except _NotPlain:
        return None


def decode(key: str, text: str) -> Any:
    try:
        return json.loads(text, object_hook=_untagged)
    except _UnknownTag as tag:
        raise InvalidError(
            f"the value of {key} is stored as {tag}, which a later release wrote; upgrade Shardmill"
        ) from None
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidError(f"cannot read the stored value of {key}: {error!r}") from None


def _tagged(key: str, value: Any, room: int, inline: bool) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if not room:
        raise keys.too_deep(key)

    def each(items: Any) -> list[Any]:
        return [_tagged(key, item, room - 1, inline) for item in items]

    torch = sys.modules.get("torch")
    if isinstance(value, enum.Enum) or hasattr(value, "state_dict"):
        raise _NotPlain
    if isinstance(value, dict):
        tag = "$counter" if kind is Counter else "$ordered" if kind is OrderedDict else "$dict"
        if tag == "$dict" and all(type(name) is str and name[:1] != "$" for name in value):
            return dict(zip(value, each(value.values()), strict=True))
        return {tag: [each(pair) for pair in value.items()]}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"$size" if torch and kind is torch.Size else "$tuple": each(value)}
    if kind in (set, frozenset):
        return {f"${kind.__name__}": sorted(each(value), key=json.dumps)}
    if kind is deque:
        return {"$deque": [each(value), value.maxlen]}
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufc" and value.itemsize <= 8:
        return {"$numpy": each([value.dtype.name, value.item()])}
    if kind is float:
        return {"$float": repr(value)}
    if kind is complex:
        return {"$complex": each([value.real, value.imag])}
    if kind in (bytes, bytearray):
        return {f"${kind.__name__}": _base64(value)}
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    if torch and kind in (torch.dtype, torch.device):
        return {f"${kind.__name__}": str(value).removeprefix("torch.")}
    if inline and kind is io.BytesIO:
        return {"$buffer": _base64(value.getvalue())}
    if inline and kind is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return {"$array": [value.dtype.name, value.shape, _base64(value.tobytes())]}
    if inline and torch and kind is torch.Tensor and not value.is_quantized:
        from .tensors import to_bytes

        name = str(value.dtype).removeprefix("torch.")
        return {"$tensor": [name, value.shape, _base64(to_bytes(value).tobytes())]}
    raise _NotPlain


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _array(dtype: str, shape: list[int], text: str) -> Any:
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()


def _from_torch(tag: str, content: Any) -> Any:
    import torch

    from .tensors import DTYPES, from_bytes

    if tag == "$tensor":
        dtype, shape, text = content
        return from_bytes("a value", dtype, shape, _array("uint8", [-1], text))
    if tag == "$dtype":
        return DTYPES[content]
    return torch.device(content) if tag == "$device" else torch.Size(content)


_READERS: dict[str, Callable[[Any], Any]] = {
    "$array": lambda parts: _array(*parts),
    "$buffer": lambda text: io.BytesIO(base64.b64decode(text)),
    "$bytearray": lambda text: bytearray(base64.b64decode(text)),
    "$bytes": base64.b64decode,
    "$complex": lambda parts: complex(*parts),
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$deque": lambda parts: deque(*parts),
    "$dict": dict,
    "$float": float,
    "$frozenset": frozenset,
    "$numpy": lambda parts: np.dtype(parts[0]).type(parts[1]),
    "$ordered": OrderedDict,
    "$path": Path,
    "$set": set,
    "$tuple": tuple,
}


def _untagged(entries: dict[str, Any]) -> Any:
    tag = next(iter(entries), "")
    if tag in ("$device", "$dtype", "$size", "$tensor"):
        return _from_torch(tag, entries[tag])
    if not tag.startswith("$"):
        return entries
    if tag not in _READERS:
        raise _UnknownTag(repr(tag[:40]))
    return _READERS[tag](entries[tag])
