"""datatrove's quality filters, at their default settings. It runs in datatrove's own environment.

It prints each document's verdict and the CPU time that the filters took. Reading, writing and
starting up are left out of its time, and count in Shardmill's.
"""

import json
import sys
import time
from pathlib import Path

from datatrove.data import Document
from datatrove.pipeline.filters import (
    C4QualityFilter,
    FineWebQualityFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
)

GOPHER = [GopherRepetitionFilter(), GopherQualityFilter()]
RECIPES = {
    "gopher": GOPHER,
    "c4": [C4QualityFilter()],
    # The order and the settings of datatrove's own FineWeb example.
    "fineweb": [*GOPHER, C4QualityFilter(filter_no_terminal_punct=False), FineWebQualityFilter()],
}


def reason(recipe: str, text: str) -> str | None:
    """The rule that drops a text, if one does."""
    document = Document(text, id="")
    for step in RECIPES[recipe]:
        if (verdict := step.filter(document)) is not True:
            return verdict[1]
    return None


def main(path: str, recipe: str) -> None:
    records = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    reason(recipe, "The first text loads the tokenizer.")
    start = time.process_time()
    reasons = {record["id"]: reason(recipe, record["text"]) for record in records}
    print(json.dumps({"seconds": time.process_time() - start, "reasons": reasons}))


if __name__ == "__main__":
    main(*sys.argv[1:])
