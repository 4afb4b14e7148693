"""The data and checkpoint layer for LLM training. Importing it does not import torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    # The names load at their first use, so that a command does not wait for numpy's import.

    def __getattr__(name: str) -> object:
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
        from . import _api

        for public in ["__all__", *_api.__all__]:
            globals().setdefault(public, getattr(_api, public))
        if name not in globals():
            raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
