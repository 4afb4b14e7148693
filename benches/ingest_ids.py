"""Whether every document of the corpus gets the ids of `tokenizers` 0.23."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers

import shardmill

from . import inputs
from .harness import CACHE, SHARDMILL, Row, corpus, measure, note

TOKENIZERS = ("GPT-2", "SmolLM2", "T5", "XLM-R", "BERT")
BATCH = 64


def digests(documents: Iterable) -> list[str]:
    """Each document's ids as a hash, or "" if it has none."""
    arrays = (np.asarray(ids, "<u4") for ids in documents)
    return [hashlib.sha256(ids.tobytes()).hexdigest()[:32] if len(ids) else "" for ids in arrays]


def reference(folder: Path, texts: list[str]) -> tuple[list[str], list[str]]:
    """The digests, which take minutes and are kept, and the spellings of the special tokens."""
    file = folder / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    key = hashlib.sha256(tokenizers.__version__.encode() + file.read_bytes())
    key.update((CACHE / "corpus/MANIFEST").read_bytes())
    kept = CACHE / "references" / f"{key.hexdigest()[:32]}.json"
    if not kept.exists():
        note(f"Tokenizing the corpus with tokenizers {tokenizers.__version__} for {file}")
        batches = (texts[first : first + BATCH] for first in range(0, len(texts), BATCH))
        encoded = (tokenizer.encode_batch_fast(b, add_special_tokens=False) for b in batches)
        found = digests(one.ids for batch in encoded for one in batch)
        kept.parent.mkdir(exist_ok=True)
        kept.with_suffix(".new").write_text(json.dumps(found))
        kept.with_suffix(".new").rename(kept)
    added = tokenizer.get_added_tokens_decoder().values()
    return json.loads(kept.read_text()), [token.content for token in added if token.special]


def corpus_texts() -> list[str]:
    return [
        json.loads(line)["text"] for path in corpus() for line in path.read_bytes().splitlines()
    ]


def check(out: Path) -> list[Row]:
    rows, texts = [], corpus_texts()
    for label in TOKENIZERS:
        folder = inputs.tokenizer(label)
        expected, special = reference(folder, texts)
        flags = ["--tokenizer", folder, "--bos", "none", "--eos", "none", "--out", out, "--json"]
        run = measure(*SHARDMILL, "ingest", *corpus(), *flags)
        kept = [(text, digest) for text, digest in zip(texts, expected, strict=True) if digest]
        found = zip(kept, digests(shardmill.Dataset(out)), strict=True)
        others = [(text, digest) for (text, digest), ours in found if ours != digest]
        shutil.rmtree(out)
        # The reference turns text that spells a special token into it, and we only on request.
        spelled = [pair for pair in others if any(token in pair[0] for token in special)]
        wrong = len(others) - len(spelled)
        if spelled:
            documents = [{"text": text} for text, _ in spelled]
            shardmill.ingest(
                documents, folder, out, bos="none", eos="none", parse_special_tokens=True
            )
            found = zip(spelled, digests(shardmill.Dataset(out)), strict=True)
            wrong += sum(ours != digest for (_, digest), ours in found)
            shutil.rmtree(out)
        summary = run.json()
        note(f"{label}: {len(kept):,} documents, {len(spelled)} that spell a special token")
        rows.append(Row(f"Ids other than the reference's, {label}", "documents", wrong, limit=1))
        if label not in ("GPT-2", "SmolLM2"):
            rate = summary["text_bytes"] / 1e6 / run.seconds
            rows.append(Row(f"Ingest JSON Lines, {label}", "MB of text/s", rate))
            rows.append(Row(f"Peak memory, {label}", "MiB", run.peak_mib))
    return rows
