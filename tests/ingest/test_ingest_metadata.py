"""Kept fields, splits, dry runs and dropped documents, from the command and from Python."""

import gzip
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from shardmill import Dataset, Loader, ingest
from support.commands import shardmill, shardmill_json
from support.crawl import GERMAN, english
from support.ingest import save_byte_tokenizer

RECORDS = [
    {"text": "a b", "meta": {"lang": "en", "score": 1.5}, "url": "x.org"},
    {"text": "b b", "meta": {"lang": "zh", "score": None}, "url": "y.org"},
    {"text": "a a a", "meta": {"lang": "en", "score": 2.0}, "url": "spam.com"},
    {"text": "a b", "meta": {"lang": "zh", "score": 3.0}, "url": "z.org"},
]
FLAGS = ["--tokenizer", "tokenizer.json", "--out", "out"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({"<|endoftext|>": 0, "a": 1, "b": 2}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    Path("in.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    pq.write_table(pa.Table.from_pylist(RECORDS), "in.parquet")


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_fields_are_read_back_and_a_split_is_a_mixture(name):
    options = {"keep_field": ["meta.score"], "split_by": "meta.lang", "shuffle": True}
    splits = ingest(name, "tokenizer.json", "out", **options)["splits"]
    assert [(it["value"], it["tokens"]) for it in splits] == [("en", 7), ("zh", 6)]
    next(Loader({it["dataset"]: it["tokens"] for it in splits}, 2, 2, framework="numpy"))
    chinese = Dataset("out/zh")
    assert chinese.field_names == ["meta.score", "meta.lang"]
    scores = {chinese.origin(n).row: chinese.fields(n)["meta.score"] for n in range(2)}
    assert scores == {2: None, 4: 3.0}
    [file] = Path("out/en").rglob("*.parquet")
    columns = pq.read_table(file).to_pylist()
    assert {it["row"]: json.loads(it["fields"]["meta.score"]) for it in columns} == {1: 1.5, 3: 2}
    assert shardmill_json("data", "cat", "out/en")[0]["fields"]["meta.lang"] == "en"
    assert 'meta.lang "en" <==' in shardmill("data", "cat", "out/en", "--origin").stdout
    error = shardmill("ingest", name, *FLAGS[:-1], "no", "--split-by", "lang", status=1).stderr
    assert 'no record has a value for the field "lang"' in error and '"url"' in error


def test_the_commands_show_what_went(tmp_path, monkeypatch):
    command = ["ingest", "in.jsonl", *FLAGS, "--filter", "url != *spam*", "--dedup", "exact"]
    tried = shardmill(*command, "--dry-run").stdout
    assert "Expected of the whole input" in tried and not Path("out").exists()
    rules = shardmill(*command).stdout.split("\n\n")[1].strip()
    assert rules.splitlines()[2].split() == ["filter:url", "!=", '"*spam*"', "1", "25.0%"]
    assert rules in tried and rules in shardmill("data", "info", "out").stdout
    # The input's path was relative to another folder.
    monkeypatch.chdir("out")
    assert shardmill("data", "dropped", ".").stdout.split("\n\n")[:2] == [
        '==> in.jsonl:3 <== filter: url != "*spam*" fails: it is "spam.com"\na a a',
        "==> in.jsonl:4 <== duplicate: it repeats in.jsonl:1\na b",
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, RECORDS[:3])))
    changed = shardmill("data", "dropped", ".", "--rule", "duplicate", "--json")
    assert json.loads(changed.stdout)["text"] is None and "have changed" in changed.stderr


def test_a_dry_run_reads_only_the_start_of_a_large_archive():
    rng = random.Random(0)
    lines = [json.dumps({"text": "a b", "pad": rng.randbytes(20_000).hex()}) for _ in range(100)]
    Path("big.jsonl.gz").write_bytes(gzip.compress("\n".join([*lines, ""]).encode(), 1) * 32)
    summary = ingest("big.jsonl.gz", "tokenizer.json", "out", dry_run=True, threads=2)
    assert summary["records"] < 400
    assert summary["estimate"]["documents"] == pytest.approx(3200, rel=0.05)


def test_the_detected_language_is_kept_and_split_by():
    texts = [
        "The weather was fine this morning, so we walked to the market and bought some bread.",
        "今天早上天气很好，所以我们走到市场去买了一些面包。",  # noqa: RUF001
        "12345",
    ]
    options = {"split_by": "detected_language"}
    splits = ingest(None, "tokenizer.json", "out", documents=texts, **options)["splits"]
    assert [(it["value"], it["documents"]) for it in splits] == [(None, 1), ("en", 1), ("zh", 1)]
    assert Dataset("out/zh").fields(0) == {"detected_language": "zh"}


def test_a_dataset_keeps_the_language_that_its_page_had():
    # The rules remove the menu, which is all that made this page German.
    page = "\n".join(GERMAN.split() * 40) + "\n" + english(random.Random(0), 5)
    by_language = {"split_by": "detected_language"}
    save_byte_tokenizer("tokenizer")
    ingest(documents=[page], tokenizer="tokenizer", out="first", quality="c4", **by_language)
    assert Dataset("first/de").decode(Dataset("first/de")[0]).startswith("The ")
    ingest("first", "tokenizer", "second", language="de", **by_language)
    assert Dataset("second/de").content_hash == Dataset("first/de").content_hash
