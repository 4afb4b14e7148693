"""datatrove's MinHash, at its default settings. It runs in datatrove's own environment.

It stops at the text that stays, where Shardmill also tokenizes that and syncs it.
"""

import json
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup.minhash import (
    MinhashConfig,
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def main(inputs: str, out: str, cores: int) -> None:
    dropped, kept = (JsonlWriter(f"{out}/{name}", compression=None) for name in ["dropped", "kept"])
    stages = [
        ([JsonlReader(inputs), MinhashDedupSignature(f"{out}/signatures")], cores),
        ([MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], MinhashConfig().num_buckets),
        ([MinhashDedupCluster(f"{out}/buckets", f"{out}/ids")], 1),
        ([JsonlReader(inputs), MinhashDedupFilter(f"{out}/ids", dropped), kept], cores),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        # Forking saves it a start of Python for each worker.
        logs, workers = f"{out}/logs/{number}", min(tasks, cores)
        LocalPipelineExecutor(pipeline, tasks, workers, logs, start_method="fork").run()
    files = Path(out, "dropped").glob("*.jsonl")
    ids = [json.loads(line)["id"] for file in files for line in file.read_bytes().splitlines()]
    print(json.dumps({"dropped": ids}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
