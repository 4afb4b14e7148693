"""The data and checkpoint layer for LLM training. Importing it does not import torch."""

from ._errors import ConflictError, DamagedError, Error, InvalidError, NotFoundError, StorageError
from ._native import __version__

__all__ = [
    "ConflictError",
    "DamagedError",
    "Error",
    "InvalidError",
    "NotFoundError",
    "StorageError",
    "__version__",
]
