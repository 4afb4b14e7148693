"""Documents to a dataset, as `shardmill ingest` makes it."""

import datetime
import decimal
import itertools
import json
import logging
import numbers
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from . import _native
from ._checkpoint.options import native_options
from ._errors import InvalidError
from ._locations import Location, as_text
from ._tokenizers import tokenizer_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

Document = str | Mapping[str, Any]

BATCH_BYTES = 1 << 18


class IngestOptions(TypedDict, total=False):
    """The keywords of `ingest`. `Options` in `ingest/` has their defaults, ranges and meanings."""

    format: (
        Literal["jsonl", "parquet", "text", "lines", "json", "arrow", "csv", "tsv", "wet"] | None
    )
    text_field: str
    id_field: str
    messages_field: str | None
    prompt_field: str | None
    completion_field: str | None
    chat_template: Location | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    no_quotes: bool
    on_error: Literal["fail", "skip"]
    max_rejected: float | None
    eos: str | int | None
    bos: str | int | None
    parse_special_tokens: bool
    split_pattern: str | None
    special_tokens: Mapping[str, int] | Sequence[str]
    codec: Literal["lz", "zstd", "none"]
    shard_tokens: int
    threads: int | None
    storage_timeout: float | None
    append: bool
    dedup: Literal["exact", "near"] | None
    dedup_against: Sequence[Location]
    exclude: Sequence[str]
    filter: Sequence[str]
    language: str | Sequence[str]
    quality: Literal["gopher", "c4", "fineweb"] | None
    decontaminate: Location | Sequence[Location]
    decontaminate_field: str | Sequence[str]
    keep_field: Sequence[str]
    split_by: str | None
    min_tokens: int | None
    max_tokens: int | None
    shuffle: bool
    seed: int
    dry_run: bool
    executor: Literal["local", "ray"]
    finish: bool
    task_bytes: int | str | None


def ingest(
    inputs: Location | Iterable[Location | Document] | None = None,
    tokenizer: Location | object = None,
    out: Location | None = None,
    *,
    documents: Iterable[Document] | None = None,
    **options: "Unpack[IngestOptions]",
) -> dict[str, Any]:
    """Tokenizes documents into the dataset `out`, and gives the summary that `--json` prints.

    >>> texts = ["The first document.", "And the second."]
    >>> summary = shardmill.ingest(documents=texts, tokenizer="tokenizer.json", out="data/notes")
    >>> summary["documents"]
    2

    Args:
        inputs: A file, folder, glob, URL or dataset, or a list of them. Or documents: dicts with
            the fields of a JSON record, or an iterator, such as a generator, of those or of texts.
        tokenizer: A name on the Hugging Face Hub, a tokenizer's file or folder, or a tokenizer of
            transformers, `tokenizers`, tiktoken, SentencePiece or mistral-common.
        documents: In place of `inputs`, any iterable of texts or dicts. Documents are read once,
            on the calling thread.
        options: The command's flags but `--task`, with `_` for `-`, such as `text_field="body"`.
            `bos` and `eos` also take an id, and `special_tokens` a dict of ids.
    """
    given_options = {name: value for name, value in options.items() if value is not None}
    native = native_options(IngestOptions, given_options)
    for name in native.keys() & {"bos", "eos"}:
        if isinstance(native[name], numbers.Integral) and not isinstance(native[name], bool):
            native[name] = str(native[name])
    if isinstance(native.get("language"), str):
        native["language"] = native["language"].split(",")
    for name in native.keys() & {
        "dedup_against",
        "exclude",
        "decontaminate",
        "decontaminate_field",
    }:
        several = [native[name]] if isinstance(native[name], str) else _iterate(native[name])
        native[name] = [as_text(item) for item in several]
    native = tokenizer_options(tokenizer) | native | {"out": as_text(out)}
    if isinstance(special := native.get("special_tokens"), Mapping):
        native["special_tokens"] = [f"{token}={id}" for token, id in special.items()]
    if (inputs is None) == (documents is None):
        raise InvalidError("give ingest either locations as inputs, or documents=")
    if isinstance(documents, str | os.PathLike):
        raise InvalidError("documents= takes an iterable of texts or dicts; put one text in a list")
    given = documents if inputs is None else inputs
    items = _iterate([given] if isinstance(given, str | os.PathLike) else given)
    head = list(itertools.islice(items, 1))
    if not head:
        raise InvalidError("ingest was given no location and no document")
    items = itertools.chain(head, items)
    is_text = isinstance(head[0], str) and isinstance(inputs, Iterator)
    if documents is None and isinstance(head[0], str | os.PathLike) and not is_text:
        return _native.ingest(native | {"inputs": [_location(item) for item in items]}, None)
    if is_text and os.path.isfile(head[0]):
        message = (
            "an iterator's strings are documents, though %r is a file; give locations in a list"
        )
        logging.getLogger("shardmill").warning(message, head[0])
    if "format" in native:
        raise InvalidError("format is for files, and ingest was given documents")
    batches = _batches(items, native.get("text_field", "text"))
    return _native.ingest(native | {"inputs": ["-"], "format": "jsonl"}, lambda: next(batches, b""))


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


def _location(item: object) -> str:
    if not isinstance(item, str | os.PathLike):
        raise InvalidError(
            f"ingest was given both locations and a {type(item).__name__}; if the strings are "
            "texts, give them all as documents="
        )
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
