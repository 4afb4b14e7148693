"""What a terminal is sent: users' text escaped, and a progress bar that is true."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardmill import ingest
from support.commands import shardmill
from support.ingest import save_byte_tokenizer

# A window's title, a colour by the one-byte form of CSI, and a return to the line's start.
EVIL = "\x1b]0;owned\x07\x9b31m\rx"
SHOWN = r"\u001b]0;owned\u0007\u009b31m\u000dx"
TEXT = f"one\ttwo\r\n{EVIL}\n"


def on_a_terminal(*arguments, stdin=b""):
    """All that a Python process writes when its stdout and stderr are a terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHON_COLORS": "0"}
    Path("stdin").write_bytes(stdin)
    with open("stdin") as given, open(ours, "rb", buffering=0) as screen:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdin=given, stdout=theirs, stderr=theirs, env=environment
        )
        os.close(theirs)
        shown = b""
        try:
            while more := screen.read(1 << 16):
                shown += more
        except OSError:  # Linux reports the other end's closing so.
            pass
    process.wait()
    return shown.decode()


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_tokenizer("bytes")
    Path(f"{EVIL}.jsonl").write_text(json.dumps({"text": TEXT}) + "\nbad\n")
    ingest(f"{EVIL}.jsonl", "bytes", "data", on_error="skip")


INGEST = ["ingest", f"{EVIL}.jsonl", "--tokenizer=bytes"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["data", "cat", "data"], 0),
        (["data", "cat", "data", "--ids", "--origin"], 0),
        (["data", "info", "data"], 0),
        (["data", "info", EVIL], 1),
        (["copy", EVIL, "copy"], 1),
        ([*INGEST, "--out=out"], 1),
        ([*INGEST, f"--out={EVIL}", "--on-error=skip"], 0),
    ],
)
def test_a_command_escapes_on_a_terminal_and_is_exact_in_a_pipe(arguments, status):
    shown = on_a_terminal("-m", "shardmill", *arguments)
    assert SHOWN in shown and not re.search("[\x07\x9b]", shown)
    piped = subprocess.run([sys.executable, "-m", "shardmill", *arguments], capture_output=True)
    assert piped.returncode == status and EVIL.encode() in piped.stdout + piped.stderr


def test_line_ends_and_tabs_stay_and_json_keeps_its_meaning():
    assert "one\ttwo\r\r\n" in on_a_terminal("-m", "shardmill", "data", "cat", "data")
    shown = on_a_terminal("-m", "shardmill", "data", "cat", "data", "--json")
    assert "\x9b" not in shown and json.loads(shown)["text"].startswith(TEXT)


def test_a_wrong_argument_is_not_echoed_as_it_is():
    shown = on_a_terminal("-m", "shardmill", "data", EVIL)
    assert "unrecognized subcommand" in shown and not re.search("[\x07\x9b]", shown)


def test_pythons_warnings_and_tracebacks_are_escaped_too():
    script = (
        "import glob, shardmill; files = glob.glob('*.jsonl');"
        "shardmill.ingest(files, 'bytes', 'skipped', on_error='skip', append=True);"
        "shardmill.ingest(files, 'bytes', 'failed')"
    )
    shown = on_a_terminal("-c", script)
    assert f"skipped {SHOWN}" in shown and f"InvalidError: {SHOWN}" in shown
    piped = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert f"InvalidError: {EVIL}".encode() in piped.stderr


def test_a_warning_names_its_source_unless_the_program_formats_its_own():
    warn = "import logging, shardmill._terminal; logging.getLogger('shardmill').warning('a')"
    for setup, shown in (
        ("", "shardmill: a\n"),
        ("import logging; logging.basicConfig();", "WARNING:shardmill:a\n"),
    ):
        assert (
            subprocess.run(
                [sys.executable, "-c", setup + warn], capture_output=True, text=True
            ).stderr
            == shown
        )


RECORDS = b"".join(b'{"text": "document %d %s"}\n' % (n, b"word " * 50) for n in range(20_000))


def test_the_bar_of_a_stream_claims_no_share():
    flags = ["--tokenizer=bytes", "--out=out"]
    shown = on_a_terminal("-m", "shardmill", "ingest", "-", *flags, stdin=RECORDS)
    assert "[1/1] tokenizing" in shown and "%" not in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        (["--out=out", "--shuffle"], "tokenizing rewriting shuffling"),
        (["--out=out", "--shuffle", "--dedup=near"], "tokenizing matching rewriting shuffling"),
        (["--out=data", "--append", "--dedup=exact"], "tokenizing indexing matching rewriting"),
    ],
)
def test_the_bar_counts_its_stages_and_is_never_full(flags, stages):
    Path("in.jsonl").write_bytes(RECORDS)
    shown = on_a_terminal("-m", "shardmill", "ingest", "in.jsonl", "--tokenizer=bytes", *flags)
    stages = stages.split()
    expected = [f"[{n}/{len(stages)}] {stage}" for n, stage in enumerate(stages, 1)]
    assert list(dict.fromkeys(re.findall(r"\[\d/\d\] \w+", shown))) == expected
    assert "100%" not in shown and "Wrote" in shown
    shardmill("data", "verify", flags[0].removeprefix("--out="))
