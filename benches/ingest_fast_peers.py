"""The sides of gigatoken and of bare `tokenizers` 1.0, which run in their own environment."""

import json
import os
import sys
import time
from pathlib import Path


def gigatoken(inputs: str, tokenizer: str, out: str) -> dict:
    """From files to one synced file of raw ids, and one of the documents' lengths."""
    import awkward
    import gigatoken
    import numpy as np

    start = time.perf_counter()
    paths = sorted(map(str, Path(inputs).iterdir()))
    is_parquet = paths[0].endswith(".parquet")
    source = (gigatoken.ParquetFileSource if is_parquet else gigatoken.JsonlFileSource)(paths)
    engine = gigatoken.Tokenizer(tokenizer)
    documents = engine.encode_files(source)
    ids = awkward.to_numpy(awkward.flatten(documents))
    ids = ids.astype(np.uint16) if engine.vocab_size <= 1 << 16 else ids
    Path(out).mkdir()
    for name, array in [("ids", ids), ("lengths", awkward.to_numpy(awkward.num(documents)))]:
        with Path(out, name).open("wb") as file:
            array.tofile(file)
            os.fsync(file.fileno())
    os.fsync(os.open(out, os.O_RDONLY))
    return {"tokens": len(ids) + len(documents), "counted": time.perf_counter() - start}


def bare(inputs: str, tokenizer: str, batch: str) -> dict:
    """Only the calls that encode are timed: not the start, the loading or the parsing."""
    from tokenizers import Tokenizer

    paths = sorted(Path(inputs).iterdir())
    texts = [json.loads(line)["text"] for path in paths for line in path.read_bytes().splitlines()]
    engine, size = Tokenizer.from_file(tokenizer).compile(), int(batch)
    tokens, start = len(texts), time.perf_counter()
    for first in range(0, len(texts), size):
        encoded = engine.encode_batch(texts[first : first + size], add_special_tokens=False)
        tokens += sum(map(len, encoded))
    return {"tokens": tokens, "counted": time.perf_counter() - start}


if __name__ == "__main__":
    print(json.dumps({"gigatoken": gigatoken, "bare": bare}[sys.argv[1]](*sys.argv[2:])))
