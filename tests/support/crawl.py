"""The raw files for the guide to a corpus: a small crawl with a known number of each flaw."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

NOUNS = "river farmer winter market garden bridge letter window harbour teacher engine forest"
VERBS = "follows reaches repairs watches remembers crosses describes avoids"
LINKS = "with from before beside without and"
GERMAN = (
    "Seit dreihundert Jahren bringen die Bauern ihr Getreide zu der Mühle unterhalb des Dorfes."
)
END = "<|endoftext|>"


def english(rng, sentences=12):
    def sentence():
        first, second, third = rng.sample(NOUNS.split(), 3)
        verb, link = rng.choice(VERBS.split()), rng.choice(LINKS.split())
        year = rng.randrange(999)
        return f"The {first} that {verb} the {second} is {link} our {third} of {year}."

    return " ".join(sentence() for _ in range(sentences))


def chinese(rng, characters=200):
    return "".join(chr(0x4E00 + rng.randrange(500)) for _ in range(characters)) + "。"


def warc_record(kind, content, *headers):
    content = content if isinstance(content, bytes) else content.encode()
    lines = ["WARC/1.0", f"WARC-Type: {kind}", *headers, f"Content-Length: {len(content)}", "", ""]
    return "\r\n".join(lines).encode() + content + b"\r\n\r\n"


def write_json_lines(path, pages):
    with gzip.open(path, "wt") as file:
        for url, text in pages:
            print(json.dumps({"text": text, "url": url}), file=file)


def write_wet(path, pages):
    """As Common Crawl does, with a gzip member for each record."""
    records = [warc_record("warcinfo", "isPartOf: CC-MAIN-2024-10\r\n")]
    records += [warc_record("conversion", text, f"WARC-Target-URI: {url}") for url, text in pages]
    path.write_bytes(b"".join(map(gzip.compress, records)))


def write_tokenizer(folder, texts, size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": size, "special_tokens": [END], "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, **options))
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))


def write(folder):
    """Writes `crawl`, `evals`, `blocked.txt`, and the tokenizers `large` and `small`."""
    rng = random.Random(0)
    questions = english(rng, 1), chinese(rng, 20)
    good = [english(rng) for _ in range(90)] + [chinese(rng) for _ in range(40)]
    texts = [
        *(f"Home\n{text}" for text in good),
        *good[:8],
        *(f"{text} Thank you for reading." for text in good[8:12]),
        *[GERMAN] * 20,
        *(english(rng, 2) for _ in range(25)),
        *(f"{english(rng)} {questions[0].upper()}" for _ in range(2)),
        f"{chinese(rng)}{' '.join(questions[1])}",
    ]
    pages = [("news", text) for text in texts] + [("spam", english(rng)) for _ in range(10)]
    pages = [(f"https://{site}.example/{n}", text) for n, (site, text) in enumerate(pages)]
    (folder / "crawl").mkdir()
    write_json_lines(folder / "crawl/0.jsonl.gz", pages[::2])
    write_wet(folder / "crawl/1.warc.wet.gz", pages[1::2])
    (folder / "blocked.txt").write_text("*//spam.example/*\n")
    (folder / "evals").mkdir()
    (folder / "evals/math.jsonl").write_text(json.dumps({"question": questions[0], "answer": 7}))
    pq.write_table(pa.table({"question": [questions[1]]}), folder / "evals/exams-zh.parquet")
    write_tokenizer(folder / "large", good, 600)
    write_tokenizer(folder / "small", good, 300)
