"""A tokenizer's files, from a folder, a bucket and a Hub server on loopback."""

import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from shardmill import NotFoundError, StorageError, ingest
from support.commands import shardmill, shardmill_json
from support.ingest import byte_tokenizer

COMMIT = "c0" * 20
PAGE = b"<html>Service Unavailable</html>"
TOOL_USE = "additional_chat_templates/tool_use.jinja"
FILES = {
    "tokenizer.json": byte_tokenizer().to_str().encode(),
    "tokenizer_config.json": b'{"eos_token": "<|endoftext|>"}',
    "added_tokens.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    TOOL_USE: b"{{ tools }}",
    "additional_chat_templates/rag.jinja": b"{{ documents }}",
}
ETAGS = {
    "git": lambda data: hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(),
    "lfs": lambda data: hashlib.sha256(data).hexdigest(),
    "mirror": lambda data: f"v1-{hashlib.md5(data).hexdigest()}",
}


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers every HEAD well, and a GET of a file in `server.broken` with an error page."""

    def do_GET(self):
        server = self.server
        name = self.path.partition(f"/resolve/{server.revision}/")[2]
        status, body, headers = 404, b"", {"X-Repo-Commit": COMMIT}
        if f"/tree/{server.revision}/" in self.path:
            paths = [path for path in FILES if "/" in path]
            paths += ["additional_chat_templates/../../out.jinja"]
            listing = [{"type": "file", "oid": "", "size": 1, "path": path} for path in paths]
            status, body = server.listing, json.dumps(listing).encode()
        elif name in FILES:
            status, body, headers["ETag"] = 200, FILES[name], f'"{server.etag(FILES[name])}"'
            if self.headers["If-None-Match"] == headers["ETag"]:
                status, body = 304, b""
            elif self.command == "GET" and name in server.broken:
                status, body = server.broken[name], PAGE
        self.send_response(status)
        for header in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("Some text")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.broken, server.etag, server.listing = {}, ETAGS["git"], 200
        server.revision = "main"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ["HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"]:
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()


def stored(dataset):
    [folder] = Path(dataset).glob("data/*/tokenizer")
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def cached():
    return [file.read_bytes() for file in Path("home").rglob("*") if file.is_file()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "status", "etag"),
    [
        ("chat_template.jinja", 403, "git"),
        ("chat_template.jinja", 503, "git"),
        ("chat_template.jinja", 200, "git"),
        ("tokenizer.json", 403, "lfs"),
        (TOOL_USE, 404, "git"),
        ("tokenizer_config.json", 403, "mirror"),
    ],
)
def test_an_error_page_is_neither_stored_nor_cached(hub, name, status, etag):
    hub.broken, hub.etag = {name: status}, ETAGS[etag]
    with pytest.raises(StorageError, match=f"its {name} does not match"):
        ingest("in.txt", "some/model", "out")
    assert PAGE not in cached() and not Path("out/log").exists()
    hub.broken = {}
    ingest("in.txt", "some/model", "out")
    assert stored("out") == FILES


def test_a_cache_that_holds_an_error_page_is_not_trusted(hub, monkeypatch):
    ingest("in.txt", "some/model", "first")
    [link] = Path("home").glob("hub/*/snapshots/*/chat_template.jinja")
    link.write_bytes(PAGE)
    ingest("in.txt", "some/model", "second")
    assert stored("second") == FILES and PAGE not in cached()

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    ingest("in.txt", "some/model", "offline")
    assert stored("offline") == FILES
    link.write_bytes(PAGE)
    # The second time the page is gone, and the template must not pass for absent.
    for _ in range(2):
        with pytest.raises(StorageError, match=r"chat_template\.jinja .* unset HF_HUB_OFFLINE"):
            ingest("in.txt", "some/model", "refused")


def test_a_mirror_that_lists_nothing_still_gives_the_template_for_tools(hub):
    hub.listing = 403
    ingest("in.txt", "some/model", "out")
    assert stored("out")[TOOL_USE] == FILES[TOOL_USE]


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", COMMIT])
def test_a_name_can_carry_a_revision(hub, monkeypatch, revision):
    hub.revision = revision.replace("/", "%2F")
    ingest("in.txt", f"some/model@{revision}", "out")
    assert stored("out") == FILES
    with pytest.raises(NotFoundError, match="any revision"):
        ingest("in.txt", "some/model@typo", "refused")
    with pytest.raises(NotFoundError, match="no such file"):
        ingest("in.txt", "some/model@../../out", "refused")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    ingest("in.txt", f"some/model@{revision}", "offline")
    assert stored("offline") == FILES


def test_a_read_only_cache_gives_what_it_has_and_the_hub_the_rest(hub):
    ingest("in.txt", "some/model", "first")
    [snapshot] = Path("home").glob("hub/*/snapshots/*")
    (snapshot / "added_tokens.json").resolve().unlink()
    (snapshot / "chat_template.jinja").write_bytes(PAGE)
    hub.broken = {"tokenizer.json": 503}
    before = cached()
    subprocess.run(["chmod", "-R", "a-w", "home"], check=True)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = ["-m", "shardmill", "ingest", "in.txt", "--tokenizer", "some/model", "--out", "out"]
    try:
        subprocess.run([*as_a_user, sys.executable, *command], check=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", "home"], check=True)
    assert stored("out") == FILES and cached() == before


def test_a_hub_that_does_not_answer_is_given_up_on(hub, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(StorageError, match=r"did not arrive in 0\.5 s.*storage_timeout"):
            ingest("in.txt", "some/model", "out", storage_timeout=0.5)


def save(folder):
    for name, data in FILES.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


def test_named_templates_of_a_folder_are_stored_unless_another_is_given(hub):
    save("model")
    Path("model/additional_chat_templates/notes.txt").write_text("Not a template")
    ingest("in.txt", "model", "out")
    assert stored("out") == FILES
    shardmill("data", "verify", "out")
    records = [{"prompt": "Why?", "completion": "So."}]
    Path("own.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    ingest(records, "model", "own", prompt_field="prompt", chat_template="own.jinja")
    assert [name for name in stored("own") if name.endswith(".jinja")] == ["chat_template.jinja"]


def test_named_templates_of_a_bucket_are_stored(hub, bucket):
    save("model")
    ingest("in.txt", "model", f"{bucket}/templates")
    [info] = shardmill_json("data", "info", f"{bucket}/templates")
    ingest(
        "in.txt",
        f"{bucket}/templates/{info['tokenizer']['files']['tokenizer.json']['path']}",
        "out",
    )
    assert stored("out") == FILES


def test_a_model_without_a_tokenizer_json_gives_its_sentencepiece_model(hub, monkeypatch):
    model = Path(__file__).parents[1].joinpath("fuzz/seeds/bpe.model").read_bytes()
    monkeypatch.delitem(FILES, "tokenizer.json")
    monkeypatch.setitem(FILES, "tokenizer_config.json", b"{}")
    monkeypatch.setitem(FILES, "tokenizer.model", model)
    assert ingest("in.txt", "some/model", "out")["eos"]["token"] == "</s>"
    assert stored("out")["tokenizer.model"] == model
