"""The data and checkpoint layer for LLM training. Importing it does not import torch."""

from ._dataset import Dataset
from ._errors import ConflictError, DamagedError, Error, InvalidError, NotFoundError, StorageError
from ._native import __version__

__all__ = [
    "ConflictError",
    "DamagedError",
    "Dataset",
    "Error",
    "InvalidError",
    "NotFoundError",
    "StorageError",
    "__version__",
]
