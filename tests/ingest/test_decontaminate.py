"""Evaluation sets in the formats that they are published in, from Python and from the command."""

import csv
import gzip
import json
import random

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import shardmill
from support.commands import shardmill as command
from support.crawl import english

QUESTION = "If a train covers 60 miles in an hour, how far does it go by noon?"
CHOICE = "它在中午之前一共行驶了一百二十英里"
ROWS = [
    {"n": 1, "question": QUESTION, "choices": {"text": ["A", "B"]}},
    {"n": 2, "question": None, "choices": {"text": ["A", CHOICE]}},
]
CELLS = [[1, QUESTION, "A"], [2, "", CHOICE]]
DOCUMENTS = [
    f"Homework. {QUESTION.upper()}",
    f"答案 {CHOICE}。",
    "The train is late, and so are we.",
]


def write_csv(path, rows, **dialect):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def write_stream(path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write(table)


WRITERS = {
    "set.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
    "set.feather": lambda path: pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), path),
    "set.arrow": write_stream,
    "set.jsonl.gz": lambda path: path.write_bytes(
        gzip.compress("\r\n".join(json.dumps(row | {"x": float("nan")}) for row in ROWS).encode())
    ),
    "nested.json": lambda path: path.write_text(json.dumps({"data": ROWS}, indent=2)),
    "set.csv": lambda path: write_csv(path, [["n", "question", "choice"], *CELLS], delimiter=";"),
    "headless.csv": lambda path: write_csv(path, CELLS),
    "headless-zh.csv": lambda path: write_csv(
        path, [["A", CHOICE, "A", "A"], [1, "?", QUESTION, "B"]]
    ),
    "set.tsv": lambda path: write_csv(path, [["n", "q", "c"], *CELLS], delimiter="\t"),
    "set.txt": lambda path: path.write_text(f"{QUESTION}\r\n\r\n{CHOICE}\r\n", "utf-8-sig"),
}


@pytest.fixture
def ingest(words, tmp_path):
    tokenizer, out = words / "tokenizer.json", tmp_path / "out"
    return lambda **options: shardmill.ingest(None, tokenizer, out, documents=DOCUMENTS, **options)


@pytest.mark.parametrize("name", WRITERS)
def test_every_text_of_a_set_is_looked_for_in_any_format(ingest, tmp_path, name):
    WRITERS[name](tmp_path / name)
    summary = ingest(decontaminate=tmp_path / name)
    assert (summary["documents"], summary["contaminated"]) == (1, {str(tmp_path / name): 2})


def test_a_nested_column_can_be_chosen(ingest, tmp_path):
    WRITERS["set.parquet"](tmp_path / "set.parquet")
    summary = ingest(decontaminate=[tmp_path / "set.parquet"], decontaminate_field="choices.text")
    assert summary["documents"] == 2


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 7\n"
WEB_PAGE = f"\n<!DOCTYPE html>\n<html>\n<p>{QUESTION}</p>\n</html>\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("set.csv", LFS_POINTER, "only a pointer of Git LFS"),
        ("set.txt", LFS_POINTER, "only a pointer of Git LFS"),
        ("set.tsv", WEB_PAGE, "a web page"),
        ("set.txt", json.dumps(ROWS[0]), "JSON"),
        ("set", json.dumps(ROWS, indent=2), "JSON"),
    ],
    ids=["csv", "txt", "page", "line", "array"],
)
def test_a_file_that_only_passes_for_a_set_is_refused(ingest, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(shardmill.InvalidError, match=f"{name} is {message}"):
        ingest(decontaminate=tmp_path / name)
    assert not (tmp_path / "out/log").exists()


def test_a_passage_is_found_whether_quality_rules_break_it_up_or_join_it(words, tmp_path):
    passage = "Take the first item, a[0], of the list.\nA. yes\nWhat is then left of that list?"
    (tmp_path / "set.json").write_text(json.dumps({"passage": passage, "question": QUESTION}))
    page = english(random.Random(0))
    texts = [f"{page} {passage}", f"{page} {QUESTION.replace(',', ',[12]')}", page]
    options = {"documents": texts, "quality": "c4", "decontaminate": tmp_path / "set.json"}
    summary = shardmill.ingest(None, words / "tokenizer.json", tmp_path / "out", **options)
    assert summary["dropped_by_rule"] == {f"decontaminate:{tmp_path / 'set.json'}": 2}


def test_languages_are_given_as_a_text_or_a_list(ingest):
    with pytest.raises(shardmill.InvalidError, match='"elvish" cannot be detected'):
        ingest(language=["en", "elvish"])
    assert ingest(language="de,zh", quality="fineweb")["documents"] == 1


def test_the_command_shows_the_hits_of_each_set(words, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": it}) for it in DOCUMENTS))
    (tmp_path / "hit.txt").write_text(QUESTION)
    (tmp_path / "clean.txt").write_text(QUESTION[::-1])
    flags = ["--tokenizer", words / "tokenizer.json", "--out", tmp_path / "out", "--decontaminate"]
    sets = [tmp_path / "hit.txt", tmp_path / "clean.txt"]
    printed = command("ingest", tmp_path / "in.jsonl", *flags, *sets).stdout
    assert f"0 in {sets[1]}, 1 in {sets[0]}" in printed
