"""`hf://` locations, on a stub of the Hub."""

import gzip
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from shardmill import Dataset, InvalidError, NotFoundError, StorageError, ingest
from support.commands import run, shardmill, shardmill_json
from support.hub import SIGNATURE, TOKEN, serving
from support.ingest import byte_tokenizer, save_byte_tokenizer, texts
from support.paths import JOBS

WEB = "hf://datasets/mill/web"
LONG = [f"Page {number} " + "grain " * 30 for number in range(40)]


def lines(*documents, **fields):
    return "".join(json.dumps({"text": text, **fields}) + "\n" for text in documents).encode()


def parquet(documents):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": documents}), file, compression="none")
    return file.getvalue()


FILES = {
    ".gitattributes": b"*.parquet filter=lfs",
    "README.md": b"# A dataset",
    "data/de/0.jsonl.gz": gzip.compress(lines("Korn")),
    "data/en/0.jsonl": lines("one"),
    "data/en/1 #%é?.jsonl": lines("two"),
    "data/en/2.parquet": parquet(LONG),
    "data/english.jsonl": lines("three"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_tokenizer("tokenizer")
    with serving() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.urls["hub"])
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"]:
            monkeypatch.delenv(name, raising=False)
        hub.first = hub.commit(FILES)
        yield hub


def ingested(location, out="out", **options):
    ingest(location, "tokenizer", out, **options)
    return texts(out)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", ["Korn", "one", "two", *LONG, "three"]),
        ("/data/en", ["one", "two", *LONG]),
        ("/data/en/", ["one", "two", *LONG]),
        ("/data/*/*.jsonl*", ["Korn", "one", "two"]),
        ("/**/*.parquet", LONG),
        ("/data/en/2.parquet", LONG),
    ],
)
def test_folders_globs_and_files_are_read_across_pages(hub, path, expected):
    assert ingested(WEB + path) == expected
    assert Dataset("out").origin(0).file.startswith(f"{WEB}@{hub.first}/data/")


def test_revisions_mean_what_they_mean_to_huggingface_hub(hub):
    from huggingface_hub import HfFileSystem

    library = HfFileSystem(endpoint=hub.urls["hub"], token=False, skip_instance_cache=True)
    spellings = {"v1.0": "v1.0", "refs/pr/7": "refs/pr/7", "a/b": "a%2Fb", "c": None}
    spellings |= {"refs/convert/parquet": "refs%2Fconvert%2Fparquet"}
    spellings |= {"refs/convert/v2": "refs/convert/v2"}
    for number, (revision, spelling) in enumerate(spellings.items()):
        files = {f"data/{part}.jsonl": lines(revision + part * 600) for part in ["a", "bb", "c"]}
        sha = hub.commit(files, revision)
        folder = f"{WEB}@{spelling or sha}/data"
        theirs = [json.loads(library.cat_file(file))["text"] for file in library.find(folder)]
        assert ingested(folder, f"out{number}") == theirs
        assert len(theirs) == 3 and theirs[0].startswith(revision)


def test_a_renamed_repository_is_followed(hub):
    assert ingested("hf://datasets/mill/renamed/data/en") == ["one", "two", *LONG]


def test_a_job_array_stays_at_its_first_commit(hub):
    old = {f"{part}.jsonl": lines(*(part + text for text in LONG)) for part in "ab"}
    first = hub.commit(old)
    command = ["ingest", WEB, "--tokenizer", "tokenizer", "--out", "out", "--task-bytes", 8000]
    shardmill(*command, "--task", "0/2")
    hub.commit({"b.jsonl": lines("changed")})
    assert f"is read at commit {first}" in shardmill(*command, "--task", "1/2").stderr
    shardmill(*command, "--finish")
    assert texts("out") == [part + text for part in "ab" for text in LONG]
    assert not list(Path("out").rglob("commit-*"))
    assert ingested(WEB, append=True)[-1] == "changed"


def test_a_resumed_ingest_stays_at_its_commit_and_a_repeated_one_does_not(hub):
    hub.commit({"a.jsonl": lines("old"), "b.jsonl": b"bad\n"})
    with pytest.raises(InvalidError, match=r"b\.jsonl, line 1"):
        ingested(WEB)
    hub.commit({"a.jsonl": lines("new")})
    assert ingested(WEB, on_error="skip", max_rejected=1) == ["old"]

    assert ingested(WEB, "again") == ["new"]
    assert ingest(WEB, "tokenizer", "again")["already_done"]
    hub.commit({"a.jsonl": lines("new"), "b.jsonl": lines("newer")})
    with pytest.raises(InvalidError, match="would store it and others again"):
        ingested(WEB, "again", append=True)
    assert ingested(WEB, "again", append=True, dedup="exact") == ["new", "newer"]


def test_a_dry_run_pins_nothing_and_dropped_texts_come_from_the_pinned_commit(hub):
    ingest(WEB, "tokenizer", "out", dry_run=True)
    assert not Path("out").exists()
    passage = "the miller weighed each sack of grain twice before he let the cart go down the hill"
    hub.commit({"a.jsonl": lines("kept", passage), "eval/b.jsonl": lines(passage)})
    assert ingested(f"{WEB}/a.jsonl", decontaminate=[f"{WEB}/eval"]) == ["kept"]
    hub.commit({"a.jsonl": lines("kept", "changed")})
    assert shardmill_json("data", "dropped", "out")[0]["text"] == passage


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, source):
    hub.is_gated = True
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    else:
        Path("home").mkdir()
        Path("home/token").write_text(f"{TOKEN}\r\n")
    hub.faults = [("Signature", 503, {})] * 3
    said = shardmill("ingest", WEB, "--tokenizer", "tokenizer", "--out", "out")
    assert "HTTP 503" in said.stderr and len(texts("out")) == 44
    sent = {(server, headers["Authorization"]) for server, _, _, headers in hub.requests}
    assert sent == {("hub", f"Bearer {TOKEN}"), ("files", None)}
    stored = b"".join(file.read_bytes() for file in Path("out").rglob("*") if file.is_file())
    for secret in [TOKEN, SIGNATURE]:
        assert secret not in said.stdout + said.stderr and secret.encode() not in stored
    # This comes last, as some of its requests may arrive after its error.
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    with pytest.raises(StorageError, match=r"gated .*set HF_TOKEN"):
        ingested(WEB, "refused")


def test_the_reads_of_a_file_share_a_link_until_it_expires(hub):
    documents = [str(number) for number in range(7)]
    hub.commit({"large.jsonl": lines(*documents, padding="x" * (1 << 20))})
    assert ingested(WEB) == documents
    assert len(hub.links) == 1 and next(iter(hub.links.values()))["uses"] >= 4
    hub.link_uses = 1
    assert ingested(WEB, "expiring") == documents


def test_a_rate_limit_is_waited_out_and_failures_are_retried(hub):
    limit = {"RateLimit": '"api";r=0;t=1'}
    hub.faults = [("/revision/", 500, {}), ("cursor=2", 429, limit), ("/resolve/", 502, {})]
    [summary] = shardmill_json("ingest", WEB, "--tokenizer", "tokenizer", "--out", "out")
    assert summary["documents"] == 44 and not hub.faults
    # The listing goes on from the page that was refused.
    pages = [url for _, _, url, _ in hub.requests if "recursive=true" in url]
    assert len(pages) == len(set(pages)) + 1


def test_a_page_that_is_lost_is_an_error(hub):
    hub.faults = [("recursive=true&cursor=4", 404, {"X-Error-Code": "EntryNotFound"})]
    with pytest.raises(NotFoundError, match="cannot list"):
        ingested(WEB)


@pytest.mark.parametrize(
    ("location", "error", "message"),
    [
        ("hf://datasets/mill/absent", StorageError, "no such repository.*HF_TOKEN"),
        ("hf://mill/web", StorageError, "hf://models/mill/web.*no such repository"),
        (f"{WEB}@absent/data", InvalidError, "no such branch, tag or commit"),
        (f"{WEB}/absent", NotFoundError, "no file or folder"),
        (f"{WEB}/data/*.csv", NotFoundError, "no file matches"),
        (f"{WEB}/../other", InvalidError, "not a path inside"),
        (f"{WEB}@/data", InvalidError, "no valid revision"),
        ("hf://datasets/mill", InvalidError, "OWNER/NAME"),
        ("hf://dataset/mill/web", InvalidError, "plural"),
        (f"hf://datasets/me:{TOKEN}@mill/web", InvalidError, "a token goes in HF_TOKEN"),
    ],
)
def test_a_wrong_location_gives_one_clear_error(hub, location, error, message):
    with pytest.raises(error, match=message) as raised:
        ingested(location)
    assert TOKEN not in str(raised.value) and not Path("out/log").exists()


def test_the_hub_is_only_read_and_never_when_offline(hub, monkeypatch):
    with pytest.raises(InvalidError, match="only read"):
        ingested(WEB, f"{WEB}/tokens")
    assert {method for _, method, _, _ in hub.requests} <= {"GET", "HEAD"}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(InvalidError, match="HF_HUB_OFFLINE"):
        ingested(WEB)


def test_a_tokenizer_and_an_uploaded_dataset_are_read_too(hub):
    expected = ingested(f"{WEB}/data/en")
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    uploaded = {file.as_posix(): file.read_bytes() for file in files}
    hub.commit(uploaded | {"own/tokenizer.json": byte_tokenizer().to_str().encode()})
    assert texts(f"{WEB}/out") == expected
    ingest(documents=["flour"], tokenizer=f"{WEB}/own", out="own")
    assert texts("own") == ["flour"]


@pytest.mark.slow
@pytest.mark.server
def test_ray_reads_the_hub_with_a_tokenizer_object(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("Ray probes outside addresses, and `unshare -n` is refused here")
    job = [sys.executable, JOBS / "ray_hub.py", tmp_path / "out"]
    done = run(["unshare", "-n", "env", f"HOME={tmp_path}", *job])
    expected = json.loads(done.stdout.splitlines()[-1])
    assert [ids.tolist() for ids in Dataset(tmp_path / "out")] == expected
