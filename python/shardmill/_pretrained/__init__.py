"""What saves, loads and exports need to know of transformers and peft.

Importing this package imports neither library. A state can hold their models only if the program
has imported them, so saves and loads without them cost nothing more.
"""

import json
import logging
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Error
from .._loader import Loader

if TYPE_CHECKING:
    from .._checkpoint.loading import Receiver

MODELS = "models.json"
_MODELING = "transformers.modeling_utils"

# A loader's data is read once, at the first save that attaches its files.
_data_files: weakref.WeakKeyDictionary[Loader, dict[str, bytes]] = weakref.WeakKeyDictionary()


def attachments(owners: Sequence[tuple[str, object]]) -> dict[str, bytes]:
    """The files that describe the models among a state's objects, and the data that they read."""
    records, files = [], {}
    if _MODELING in sys.modules:
        from . import record

        records = record.records(owners)
    try:
        files = _files_of_data(owners, has_model=bool(records))
    except Error as error:
        # The weights matter more, and the next save tries again.
        logging.getLogger("shardmill").warning("this save lacks its data's tokenizer: %s", error)
        records = [it | {"data_error": str(error)} for it in records or [{"key": "model"}]]
    return files | ({MODELS: json.dumps(records).encode()} if records else {})


def _files_of_data(owners: Sequence[tuple[str, object]], has_model: bool) -> dict[str, bytes]:
    """Other libraries' models get these files for conversations, as no assets tell of those."""
    # A later loader is likely to be for validation.
    loader = next((owner for _, owner in owners if isinstance(owner, Loader)), None)
    if loader is None:
        return {}
    if not _data_files.get(loader):
        _data_files[loader] = _native.data_files(loader._loader, only_masked=not has_model)
    return _data_files[loader]


def prepare_load(receiver: "Receiver", key: str, owner: object) -> None:
    """Lets the models in `owner` load what `from_pretrained` would."""
    # transformers 4 lacks this module, and has its models' weights as their files do.
    if _MODELING in sys.modules and "transformers.core_model_loading" in sys.modules:
        from . import loading

        loading.prepare(receiver, key, owner)


def inspect(
    config: bytes, shapes: dict[str, list[int]], dtype: str | None
) -> dict[str, Any] | None:
    """What `from_pretrained` would make of an export, as `Reading` in `ckpt/` says it."""
    try:
        from . import inspection
    except ImportError:
        return None
    return inspection.read(config, shapes, dtype)
