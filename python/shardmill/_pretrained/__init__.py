"""What saves, loads and exports need to know of transformers and peft.

Importing this package imports neither library. A state can hold their models only if the program
has imported them, so saves and loads without them cost nothing more.
"""

import importlib.util
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._checkpoint.loading import Receiver

_MODELS = "transformers.modeling_utils"


def attachments(owners: Sequence[tuple[str, object]]) -> dict[str, bytes]:
    """The files that describe the models among a state's objects, and the data that they read."""
    if _MODELS not in sys.modules:
        return {}
    from . import record

    return record.attachments(owners)


def prepare_load(receiver: "Receiver", key: str, owner: object) -> None:
    """Lets the models in `owner` load what `from_pretrained` would."""
    if _MODELS in sys.modules:
        from . import loading

        loading.prepare(receiver, key, owner)


def inspect(
    config: bytes, shapes: dict[str, list[int]], dtype: str | None
) -> dict[str, Any] | None:
    """What `from_pretrained` would make of an export, as `Reading` in `ckpt/` says it."""
    needed = ("torch", "transformers", "transformers.core_model_loading")
    if not all(importlib.util.find_spec(name) for name in needed):
        return None
    from . import inspection

    return inspection.read(config, shapes, dtype)
