"""Ingests a gated dataset of the stub Hub on Ray, with a SentencePiece object, and prints its ids.

Like `ray_ingest.py`, this starts only in a network namespace that has no way out.
"""

import json
import os
import sys
from pathlib import Path

import sentencepiece
from ray_ingest import start_loopback, start_ray

import shardmill

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS))


def main(out):
    from support.hub import TOKEN, serving

    tokenizer = sentencepiece.SentencePieceProcessor(str(TESTS / "fuzz/seeds/unigram.model"))
    texts = [f"the {'fine ' * count}grain" for count in range(40)]
    start_loopback()
    with serving() as hub:
        hub.is_gated = True
        hub.commit({"a.jsonl": "".join(json.dumps({"text": it}) + "\n" for it in texts).encode()})
        os.environ.update(HF_ENDPOINT=hub.urls["hub"], HF_TOKEN=TOKEN)
        start_ray()
        options = {"executor": "ray", "task_bytes": 2000}
        assert shardmill.ingest("hf://datasets/mill/web", tokenizer, out, **options)["tasks"] > 1
        assert sum("/revision/" in url for _, _, url, _ in hub.requests) == 1
    print(json.dumps(tokenizer.encode(texts, add_bos=True, add_eos=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
