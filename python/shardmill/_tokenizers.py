"""A tokenizer object as the files that an ingest reads, so that any machine can load the same."""

import base64
import os
import tempfile
from pathlib import Path
from typing import Any

from ._errors import InvalidError
from ._locations import as_text

# transformers' processors and mistral-common hold their tokenizer in one of these, and Llama's own
# class holds its encoding in the last.
WRAPPED = ("instruct_tokenizer", "tokenizer", "model")
DEEPEST = 4


def tokenizer_options(tokenizer: Any) -> dict[str, Any]:
    """The native options for a location or an object. No library is imported to tell its type."""
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        return {"tokenizer": "" if tokenizer is None else as_text(tokenizer)}
    inner = tokenizer
    for _ in range(DEEPEST):
        if found := _files(inner):
            files, options = found
            name = getattr(inner, "name_or_path", None) or getattr(inner, "name", None)
            encoded = {file: base64.b64encode(data).decode() for file, data in files.items()}
            name = str(name or type(tokenizer).__name__)
            return {"tokenizer": name, "tokenizer_files": encoded, **options}
        inner = next((getattr(inner, name) for name in WRAPPED if hasattr(inner, name)), None)
    raise InvalidError(
        f"a {type(tokenizer).__name__} cannot be used as the tokenizer; give a location, a fast "
        "tokenizer of transformers, or one of tokenizers, tiktoken, SentencePiece or mistral-common"
    )


def _files(tokenizer: Any) -> tuple[dict[str, bytes], dict[str, Any]] | None:
    """Its files by name, and the options that say what those lack."""
    if hasattr(tokenizer, "backend_tokenizer"):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            paths = [path for path in Path(folder).rglob("*") if path.suffix in (".json", ".jinja")]
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}, {}
    if hasattr(tokenizer, "to_str"):
        return {"tokenizer.json": tokenizer.to_str().encode()}, {}
    if hasattr(tokenizer, "_mergeable_ranks"):
        ranks = sorted(tokenizer._mergeable_ranks.items(), key=lambda entry: entry[1])
        lines = b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in ranks)
        # Of several names for one id, the last is kept, and tiktoken lists the usual one first.
        special = dict(reversed(tokenizer._special_tokens.items()))
        options = {"split_pattern": tokenizer._pat_str, "special_tokens": special}
        return {"tiktoken.model": lines}, options
    if hasattr(tokenizer, "serialized_model_proto"):
        return {"tokenizer.model": tokenizer.serialized_model_proto()}, {}
    if type(tokenizer).__module__.startswith("mistral_common.") and hasattr(tokenizer, "file_path"):
        # The file's content, and not this name, says whether it is SentencePiece's or Tekken's.
        return {"tokenizer.model": Path(tokenizer.file_path).read_bytes()}, {}
    return None
