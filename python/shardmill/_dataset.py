"""Reading a dataset's documents one by one. To train, use `Loader`."""

import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidError
from ._locations import Location, absolute, as_text


class NoSuchDocumentError(InvalidError, IndexError):
    """An index lies outside the dataset."""


class Origin(NamedTuple):
    """Where a document came from. Lines and rows count from 1."""

    file: str
    row: int
    id: str | None


class Dataset:
    """One version of a dataset at a path or URL, by default the latest. Opening reads no shard.

    >>> dataset = shardmill.Dataset("data/web")
    >>> sum(len(document) for document in dataset) == dataset.num_tokens
    True
    >>> int(dataset[7][-1]) == dataset.eos_id
    True
    >>> dataset.origin(7).row
    8
    """

    def __init__(self, location: Location, version: int | None = None) -> None:
        self.location = as_text(location)
        if version is not None and not 0 < version < 2**64:
            raise InvalidError(f"a dataset's versions count from 1, so there is no {version}")
        self._native = _native.Dataset(self.location, version)
        # A pickle may be loaded in another working directory.
        self._absolute = absolute(self.location)

    @property
    def version(self) -> int:
        """From 1. Each ingest with `append` makes the next."""
        return self._native.version

    @property
    def num_tokens(self) -> int:
        """Of all documents, end tokens included."""
        return self._native.tokens

    @property
    def content_hash(self) -> str:
        """Equal for the same documents and vocabulary, wherever and however they are stored."""
        return self._native.content_hash

    @property
    def vocab_size(self) -> int:
        """The tokenizer's highest id, plus one."""
        return self._native.vocab_size

    @property
    def eos_id(self) -> int | None:
        """The id that ends each document."""
        return self._native.eos_id

    @property
    def field_names(self) -> list[str]:
        """The fields that `keep_field` and `split_by` have stored beside the origins."""
        return self._native.field_names

    def __len__(self) -> int:
        return self._native.documents

    def __getitem__(self, index: SupportsIndex) -> NDArray[np.int64]:
        """A document's ids, end token included."""
        return self._native.document(self._number(index))

    def __iter__(self) -> Iterator[NDArray[np.int64]]:
        done = 0
        while done < len(self):
            documents = self._native.documents_from(done)
            done += len(documents)
            yield from documents

    def origin(self, index: SupportsIndex) -> Origin:
        """Where a document came from."""
        return Origin(*self._native.origin(self._number(index))[0])

    def fields(self, index: SupportsIndex) -> dict[str, Any]:
        """A document's value for each of `field_names`, which is `None` where it has none."""
        kept = dict(self._native.fields(self._number(index)))
        return {name: json.loads(kept.get(name, "null")) for name in self.field_names}

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """The text of `ids` by the dataset's own tokenizer, special tokens included."""
        numbers = [operator.index(number) for number in ids]
        for number in numbers:
            if not 0 <= number < self.vocab_size:
                raise InvalidError(f"id {number} is outside a vocabulary of {self.vocab_size}")
        return self._native.decode(numbers)

    def _number(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise NoSuchDocumentError(
                f"there is no document {number} in {self.location}, which has {len(self)}"
            )
        return number % len(self)

    def __getstate__(self) -> tuple[str, int, str]:
        return self._absolute, self.version, self.content_hash

    def __setstate__(self, state: tuple[str, int, str]) -> None:
        location, version, content_hash = state
        Dataset.__init__(self, location, version)
        if self.content_hash != content_hash:
            raise InvalidError(
                f"{location} now holds another dataset than the one that was pickled"
            )

    def __repr__(self) -> str:
        return f"<Dataset {self.location!r}: {len(self):,} documents, {self.num_tokens:,} tokens>"
