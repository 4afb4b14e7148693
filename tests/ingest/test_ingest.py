"""`shardmill ingest`, run as a user runs it."""

import gzip
import http.server
import json
import os
import pty
import random
import signal
import subprocess
import sys
import threading
import time

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import zstandard
from huggingface_hub import snapshot_download

from shardmill import Dataset, InvalidError, Loader, NotFoundError
from support.commands import run, shardmill, shardmill_json

pytestmark = pytest.mark.download

END = 50256
TEXTS = ["Hello world", "naïve 漢字 🙂\r\n\ttwo lines", "x" * 5000]


@pytest.fixture(scope="module")
def gpt2():
    return snapshot_download("openai-community/gpt2", allow_patterns=["token*.json", "config.json"])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ingest(gpt2):
    """Gives the summary, or with `status` the one error."""

    def ingest(*arguments, out="out", tokenizer=gpt2, status=0):
        command = ["ingest", *arguments, "--tokenizer", tokenizer, "--out", out]
        if status == 0:
            return shardmill_json(*command)[0]
        done = shardmill(*command, status=status)
        assert done.stdout == ""
        assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    return ingest


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def save(name, data):
    with open(name, "wb") as file:
        file.write(data)
    return name


def documents(location="out"):
    return [ids.tolist() for ids in Dataset(location)]


def texts(location="out"):
    dataset = Dataset(location)
    return [dataset.decode(ids[:-1]) for ids in dataset]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_format_is_read_in_the_order_given(ingest):
    pq.write_table(pa.table({"id": [7, None, 9], "text": TEXTS}), "c.parquet", row_group_size=2)
    save("b.jsonl.gz", gzip.compress(jsonl(TEXTS[:1])) + gzip.compress(jsonl(TEXTS[1:])))
    save("a.jsonl.zst", zstandard.compress(jsonl(TEXTS)))
    summary = ingest("c.parquet", "*.jsonl.*", save("a.txt", b"The end\n"))
    assert texts() == [*TEXTS * 3, "The end\n"]
    assert documents()[0] == [15496, 995, END]
    assert (summary["files"], summary["tokens"]) == (4, Dataset("out").num_tokens)
    origins = [Dataset("out").origin(n) for n in (1, 2, 3, 8)]
    assert origins == [
        ("c.parquet", 2, None),
        ("c.parquet", 3, "9"),
        ("a.jsonl.zst", 1, None),
        ("b.jsonl.gz", 3, None),
    ]


def test_parquet_is_read_however_it_was_written(ingest):
    plain, other = pa.array(TEXTS), [{"a": [1, 2]}] * 3
    delta = {"use_dictionary": False, "column_encoding": {"body": "DELTA_BYTE_ARRAY"}}
    ways = [
        *((plain, {"compression": name}) for name in ["none", "gzip", "brotli", "lz4", "zstd"]),
        (plain.cast(pa.large_string()), {"data_page_version": "2.0"}),
        (plain.dictionary_encode(), {"write_page_checksum": True}),
        (plain.cast(pa.binary()), delta),
    ]
    for number, (column, options) in enumerate(ways):
        pq.write_table(pa.table({"meta": other, "body": column}), f"{number}.parquet", **options)
    pq.write_table(pa.table({"body": plain[:0]}), "empty.parquet")
    ingest("*.parquet", "--text-field", "body")
    assert texts() == TEXTS * len(ways)


def test_bad_parquet_is_named(ingest, tmp_path):
    pq.write_table(pa.table({"text": ["a", None, "b"], "n": [1, 2, 3]}), "in.parquet")
    assert 'in.parquet, row 2: its column "text" is null' in ingest("in.parquet", status=1)
    assert 'no column "x", only "text", "n"' in ingest("in.parquet", "--text-field", "x", status=1)
    assert '"n" is not text' in ingest("in.parquet", "--text-field", "n", status=1)
    save("cut.parquet", (tmp_path / "in.parquet").read_bytes()[:-9])
    assert "cut.parquet: it is not a whole" in ingest("cut.parquet", "--on-error=skip", status=1)
    pq.write_table(
        pa.table({"text": ["whole"]}), "sum.parquet", compression="none", write_page_checksum=True
    )
    save("sum.parquet", (tmp_path / "sum.parquet").read_bytes().replace(b"whole", b"whale", 1))
    assert "checksum" in ingest("sum.parquet", status=1)
    pq.write_table(pa.table({"text": ["whole"]}), "many.parquet", compression="none")
    one, many = b"\x4c\x15\x02\x15", b"\x4c\x15\x7e\x15"  # A dictionary page's count of values.
    save("many.parquet", (tmp_path / "many.parquet").read_bytes().replace(one, many, 1))
    assert "more values than bytes" in ingest("many.parquet", status=1)
    assert ingest("in.parquet", "--on-error", "skip")["rejected"] == 1
    assert texts() == ["a", "b"]


def test_odd_text_gives_the_ids_of_ordinary_text_and_is_counted(ingest):
    summary = ingest(save("in.jsonl", jsonl(["", "a <|endoftext|> b", "x \ud83d y"])))
    assert documents() == [
        [64, 1279, 91, 437, 1659, 5239, 91, 29, 275, END],
        [87, 20543, 331, END],
    ]
    assert [summary[count] for count in ("records", "empty", "repaired")] == [3, 1, 1]


def test_one_byte_that_is_not_utf8_costs_one_line_of_2001(ingest):
    good = jsonl(f"line {n}" for n in range(1000))
    save("in.jsonl", good + b'{"text": "\xff"}\n' + good)
    assert "in.jsonl, line 1001: byte 11 (0xFF)" in ingest("in.jsonl", status=1)
    assert ingest("in.jsonl", "--on-error", "skip")["rejected"] == 1
    assert len(Dataset("out")) == 2000


def test_flags_choose_the_special_tokens_and_the_codec(ingest):
    save("in.jsonl", jsonl(["a<|endoftext|>" * 50_000]))
    flags = ["--bos", "<|endoftext|>", "--eos", "none", "--parse-special-tokens"]
    packed, plain = ingest("in.jsonl", *flags), ingest("in.jsonl", *flags, "--codec=none", out="b")
    assert documents() == [[END] + [64, END] * 50_000]
    assert packed["content_hash"] == plain["content_hash"]
    assert plain["stored_bytes"] - packed["stored_bytes"] > 190_000


def test_bad_input_gives_one_error_and_leaves_stored_data_untouched(ingest, tmp_path):
    save("in.jsonl", jsonl(TEXTS))
    save("bad.jsonl", jsonl(TEXTS) + b'{"text":null}\n')
    save("wrong.jsonl", b'{"content": "a", "url": "b"}\n')
    first = ingest("in.jsonl")
    before = snapshot(tmp_path)
    for arguments, message in [
        (["in.jsonl", "absent.jsonl"], "there is no file or folder absent.jsonl"),
        (["bad.jsonl"], 'bad.jsonl, line 4: its field "text" is null'),
        (["wrong.jsonl"], 'no field "text", only "content", "url"; choose one with --text-field'),
    ]:
        assert message in ingest(*arguments, out="new", status=1)
    assert "out already holds another dataset" in ingest("bad.jsonl", status=1)
    assert "absent.json: there is no such" in ingest("in.jsonl", tokenizer="absent.json", status=1)
    assert "in.jsonl is a file; give --out" in ingest("in.jsonl", out="in.jsonl", status=1)
    assert ingest("in.jsonl") | {"seconds": 0} == first | {"already_done": True, "seconds": 0}
    assert snapshot(tmp_path) == before
    assert "--tokenizer" in shardmill("ingest", "in.jsonl", "--out", "new", status=1).stderr


def test_inputs_that_may_not_be_meant_get_a_warning_that_names_them(gpt2, tmp_path_factory):
    def check(arguments, *endings, documents=1):
        out = tmp_path_factory.mktemp("out")
        stderr = shardmill("ingest", *arguments.split(), "--tokenizer", gpt2, "--out", out).stderr
        lines = [line for line in stderr.splitlines() if line.startswith("warning: ")]
        assert len(lines) == len(endings) and all(map(str.endswith, lines, endings)), lines
        assert len(Dataset(out)) == documents

    os.mkdir("in")
    record = b'{"text": "a", "url": "b"}\n'
    save("in/v.jsonl", record)
    check("in --id-field url")
    check("in --id-field uid", 'the id field "uid", so no document has an id')
    check("in/v.jsonl ./in/v.jsonl", ": ./in/v.jsonl after in/v.jsonl")
    save("in/README.md", b"About")
    save("in/SHA256SUMS", b"abc123  v.jsonl")
    check("in", "notes about the data: in/README.md, in/SHA256SUMS")
    save("in/story.txt", b"Once")
    check("in", "in/README.md, in/SHA256SUMS", "as one text: in/story.txt", documents=2)
    save("in/v.jsonl.gz", gzip.compress(record))
    check("in/v.*", ": in/v.jsonl.gz after in/v.jsonl")
    os.symlink("unmounted", "in/more")
    check("in/**/*.jsonl", "folders with matching files: in/more")


def test_a_file_given_as_a_dataset_points_to_ingest():
    for read in (Dataset, lambda name: Loader(name, 16, 4, framework="numpy")):
        with pytest.raises(InvalidError, match=r"a\.jsonl is a file, .*`shardmill ingest`"):
            read(save("a.jsonl", jsonl(TEXTS)))


def test_a_name_that_the_hub_does_not_know_is_refused(ingest, monkeypatch, tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        error = ingest(save("in.txt", b"a"), tokenizer="nobody/nothing", status=1)
        hub.shutdown()
    assert "tokenizer nobody/nothing: " in error and "check the name" in error


def test_a_terminal_shows_a_bar_and_then_the_summary(gpt2):
    ours, theirs = pty.openpty()
    command = ["ingest", save("in.jsonl", jsonl(TEXTS)), "--tokenizer", gpt2, "--out", "out"]
    summary = subprocess.check_output(
        [sys.executable, "-m", "shardmill", *command],
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        text=True,
    )
    os.close(theirs)
    assert b"%" in os.read(ours, 4096)
    os.close(ours)
    assert "3 documents, 0 empty, 0 rejected" in summary
    assert '"<|endoftext|>" (id 50256), from config.json' in summary


def test_the_summary_gives_the_share_with_loss_and_the_pace_of_the_whole_input(gpt2):
    pairs = [{"q": "one two three", "a": " four five six seven"}] * 2
    flags = ["--prompt-field=q", "--completion-field=a", f"--tokenizer={gpt2}", "--dedup=exact"]
    file = save("in.jsonl", "\n".join(map(json.dumps, pairs)).encode())
    summary = shardmill("ingest", file, "--out=out", *flags).stdout
    # The answer and the end token are five of eight.
    assert "62.5% of the dataset's tokens" in summary and "of input a second" in summary


def test_a_killed_ingest_shows_no_dataset_and_can_be_run_again(ingest, gpt2, tmp_path):
    save("in.jsonl", jsonl(f"document {n} " * 20 for n in range(20_000)))
    arguments = ["in.jsonl", "--shard-tokens", "20000"]
    command = [sys.executable, "-m", "shardmill", "ingest", *arguments, "--tokenizer", gpt2]
    # The last input has no end, so the kill comes before it.
    with subprocess.Popen([*command, "--out", "out", "-"], stdin=subprocess.PIPE) as process:
        while process.poll() is None and not list(tmp_path.glob("out/data/*/000001.shard")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with pytest.raises(NotFoundError):
        Dataset("out")
    assert ingest(*arguments)["documents"] == 20_000
    shardmill("data", "verify", "out")


def test_inputs_tokenizer_and_output_may_be_in_a_bucket(ingest, gpt2, bucket, tmp_path):
    (tmp_path / "in").mkdir()
    save("in/a b.jsonl.gz", gzip.compress(jsonl(TEXTS)))
    pq.write_table(pa.table({"text": TEXTS[::-1]}), "in/é.parquet")
    s3 = pyarrow.fs.S3FileSystem(
        access_key="testkey",
        secret_key="testsecret",
        region="us-east-1",
        endpoint_override=os.environ["AWS_ENDPOINT_URL"],
    )
    base = f"{bucket}/ingest"
    for source, target in [("in", "in"), (gpt2, "gpt2")]:
        for name in os.listdir(source):
            with (
                open(f"{source}/{name}", "rb") as file,
                s3.open_output_stream(f"{base[5:]}/{target}/{name}", compression=None) as stored,
            ):
                stored.write(file.read())
    ways = [[f"{base}/in"], [f"{base}/in/*.gz", f"{base}/in/é.parquet"]]
    for number, inputs in enumerate(ways):
        summary = ingest(*inputs, out=f"{base}/{number}", tokenizer=f"{base}/gpt2")
        assert texts(f"{base}/{number}") == TEXTS + TEXTS[::-1]
    assert summary["content_hash"] == ingest("in")["content_hash"]
    assert ingest(*inputs, out=f"{base}/1", tokenizer=f"{base}/gpt2")["already_done"]
    assert "no file or folder" in ingest(f"{base}/absent.jsonl", out="new", status=1)
    shardmill("data", "verify", f"{base}/1")


def peak_mib(*arguments):
    """Of an ingest on two threads. `ru_maxrss` would start from that of this process."""
    script = (
        "import atexit, shardmill.__main__ as command;"
        "atexit.register(lambda: print(open('/proc/self/status').read()));"
        "command.main()"
    )
    status = run([sys.executable, "-c", script, "ingest", *arguments, "--threads", 2]).stdout
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_books_unique_words_and_short_lines(gpt2):
    rng, letters = random.Random(0), bytes(b"etaoins "[n % 8] for n in range(256))
    for number in range(20):
        save(f"{number:02}.book", rng.randbytes(3_000_000).translate(letters))
    save("lines.txt", b"a\n" * 2_000_000)
    flags = ["--tokenizer", gpt2, "--out"]
    few = peak_mib("0[0-5].book", *flags, "few")
    assert peak_mib("*.book", *flags, "many") < few + 64
    assert peak_mib("lines.txt", "--format", "lines", *flags, "lines") < few + 96
