"""datatrove's side of the ingest benchmark. It runs in datatrove's own environment."""

import json
import os
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader, ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer


def main(inputs: str, tokenizer: str, out: str, tasks: str) -> None:
    shards = Path(out, "shards")
    # Shuffling, its default, is a second pass that we do not make either. Its default batch of
    # 10,000 documents takes 9 GiB here, for about the same speed.
    write = DocumentTokenizer(
        str(shards), tokenizer, eos_token="<|endoftext|>", shuffle_documents=False, batch_size=256
    )
    read = ParquetReader if any(Path(inputs).glob("*.parquet")) else JsonlReader
    pipeline = [read(inputs), write]
    LocalPipelineExecutor(pipeline, tasks=int(tasks), logging_dir=f"{out}/logs").run()
    for path in [*shards.iterdir(), shards]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    print(json.dumps({"tokens": sum(path.stat().st_size for path in shards.glob("*.ds")) // 2}))


if __name__ == "__main__":
    main(*sys.argv[1:])
