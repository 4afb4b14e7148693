"""Documents to a dataset, as `shardmill ingest` makes it."""

import datetime
import decimal
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _native
from ._errors import InvalidError
from ._locations import Location, as_text, plain

Document = str | Mapping[str, Any]

# The first strings of an iterable show whether it holds locations.
STRINGS_SEEN = 100
BATCH_BYTES = 1 << 18
LOCATION = re.compile(
    r"(s3|gs|az|file)://.+"
    r"|(?!\w+://)\S*(/\S*\*\S*|\.(jsonl?|ndjson|parquet|arrow|csv|tsv|txt|gz|zst|xz|bz2))"
)
FOLDER = re.compile(r"[\w.~=-]*(/[\w.=-]*)+")


def ingest(
    inputs: Location | Iterable[Location | Document],
    tokenizer: Location,
    out: Location,
    **options: Any,
) -> dict[str, Any]:
    """Tokenizes documents into the dataset `out`, and gives the summary that `--json` prints.

    >>> texts = ["The first document.", "And the second."]
    >>> shardmill.ingest(texts, "tokenizer.json", "data/notes")["documents"]
    2

    Args:
        inputs: A file, folder, glob or URL, or several. Or any iterable of documents, each a string
            or a dict with the fields of a JSON record. It is read once, on the calling thread.
            Strings are locations if some name a file or look like its name, and no other has a
            space in it.
        tokenizer: A name on the Hugging Face Hub, a `tokenizer.json`, or a folder with one.
        options: The command's flags but `--task`, with `_` for `-`, such as `text_field="body"`.
    """
    options = {name: plain(value) for name, value in options.items() if value is not None}
    options |= {"tokenizer": as_text(tokenizer), "out": as_text(out)}
    items = _iterate([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    head = _head(items)
    items = itertools.chain(head, items)
    if isinstance(inputs, str) or _are_locations(head):
        return _native.ingest(options | {"inputs": [_location(item) for item in items]}, None)
    if not head:
        raise InvalidError("ingest was given no location and no document")
    if "format" in options:
        raise InvalidError("format is for files, and ingest was given documents")
    batches = _batches(items, options.get("text_field", "text"))
    return _native.ingest(
        options | {"inputs": ["-"], "format": "jsonl"}, lambda: next(batches, b"")
    )


def _iterate(inputs: Any) -> Iterator[Any]:
    # Iterating over a dict or a table gives its keys or its columns, which would pass for texts.
    if isinstance(inputs, Mapping | bytes) or hasattr(type(inputs), "columns"):
        raise InvalidError(
            f"ingest takes locations or documents, not a {type(inputs).__name__}; give one of its "
            "splits or columns, or its rows as dicts"
        )
    if not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
        raise InvalidError(f"ingest takes locations or documents, not {inputs!r:.60}")
    documents: Iterator[Any] = iter(inputs)
    return documents


def _names_a_file(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return len(item) < 4096 and (LOCATION.fullmatch(item) is not None or os.path.exists(item))


def _may_be_a_location(item: object) -> bool:
    return _names_a_file(item) or (isinstance(item, str) and len(item.split(maxsplit=1)) == 1)


def _head(items: Iterator[Any]) -> list[Any]:
    head = []
    for item in itertools.islice(items, STRINGS_SEEN):
        head.append(item)
        if not _may_be_a_location(item):
            break
    return head


def _are_locations(head: list[Any]) -> bool:
    if any(isinstance(item, os.PathLike) for item in head):
        return True
    # Misspelled folders, or ones given from another directory, are no documents.
    if head and all(isinstance(item, str) and FOLDER.fullmatch(item) for item in head):
        return True
    # A name with a space that is missing or misspelled is still no document.
    named = [item for item in head if _names_a_file(item)]
    return bool(named) and (_may_be_a_location(head[-1]) or _ends_as_a_file(head[-1]))


def _ends_as_a_file(item: object) -> bool:
    return isinstance(item, str) and "\n" not in item and _names_a_file(item.replace(" ", "_"))


def _location(item: object) -> str:
    if not isinstance(item, str | os.PathLike):
        raise InvalidError(f"ingest was given both locations and a {type(item).__name__}")
    return os.fspath(item)


def _batches(documents: Iterator[Any], text_field: str) -> Iterator[bytes]:
    """The documents as JSON Lines. One of the wrong type becomes a bad record."""
    encode = json.JSONEncoder(default=_as_json, skipkeys=True).encode
    lines, size = [], 0
    for document in documents:
        lines.append(encode(document if isinstance(document, Mapping) else {text_field: document}))
        size += len(lines[-1])
        if size >= BATCH_BYTES:
            yield "\n".join([*lines, ""]).encode()
            lines, size = [], 0
    yield "\n".join([*lines, ""]).encode()


def _as_json(value: Any) -> object:
    """What JSON has no form for, such as an image beside the text, is null."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, decimal.Decimal):
        return float(value)
    # The numbers and arrays of numpy and torch, and the values of pyarrow.
    convert = getattr(value, "tolist", None) or getattr(value, "as_py", None)
    return convert() if convert else None
