"""A dataset on a stub of the Hugging Face Hub, with a second server for its large files.

It answers as the Hub's documentation and `huggingface_hub` describe, and a test shows that
`huggingface_hub` reads it.
"""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "mill/web"
TOKEN = "hf_dummy_token_of_the_tests"
SIGNATURE = "dummy-signature"
PAGE_ENTRIES = 2
# Larger files are served by the second server, as those in LFS or Xet are.
LARGE_BYTES = 1000


class Hub:
    def __init__(self):
        self.commits, self.revisions = {}, {}
        # Each request as its server, its method, its path and its headers.
        self.requests = []
        # Each is a pattern of a path, a status and headers, and is used for one request.
        self.faults = []
        self.is_gated, self.link_uses = False, None
        self.links = {}

    def commit(self, files, revision="main"):
        sha = hashlib.sha1(repr((files, len(self.commits))).encode()).hexdigest()
        self.commits[sha], self.revisions[revision] = dict(files), sha
        return sha

    def answer(self, server, method, url, headers):
        self.requests.append((server, method, url, headers))
        for fault in self.faults:
            if re.search(fault[0], url):
                self.faults.remove(fault)
                return fault[1], fault[2], b"<html>No</html>"
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        if server == "files":
            link = self.links[path]
            link["uses"] += 1
            if self.link_uses is not None and link["uses"] > self.link_uses:
                return 403, {}, b"expired"
            return ranged(link["data"], headers)
        if "/mill/renamed/" in path:
            return 307, {"Location": url.replace("/mill/renamed/", f"/{REPOSITORY}/")}, b""
        route = rf"(?:/api)?/datasets/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (found := re.fullmatch(route, path)):
            return 401, {"X-Error-Message": "Invalid username or password."}, b"{}"
        kind, revision, name = found[1], unquote(found[2] or "main"), unquote(found[3] or "")
        sha = self.revisions.get(revision, revision)
        if sha not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        if kind == "tree":
            return self.tree(sha, name, path, query)
        if kind == "resolve":
            return self.resolve(sha, name, headers)
        return 200, {}, json.dumps({"id": REPOSITORY, "sha": sha}).encode()

    def tree(self, sha, folder, path, query):
        prefix, recursive = f"{folder}/" if folder else "", query["recursive"][0].lower()
        entries = {}
        for name, data in self.commits[sha].items():
            for slash in re.finditer("/", name):
                entries[name[: slash.start()]] = {"type": "directory", "size": 0}
            entries[name] = {"type": "file", "size": len(data)}
        listed = [
            {"path": name, "oid": "0" * 40, **entry}
            for name, entry in sorted(entries.items())
            if name.startswith(prefix) and (recursive == "true" or "/" not in name[len(prefix) :])
        ]
        if not listed:
            return 404, {"X-Error-Code": "EntryNotFound"}, b"{}"
        end = int(query.get("cursor", [0])[0]) + PAGE_ENTRIES
        link = f'<{self.urls["hub"]}{path}?recursive={recursive}&cursor={end}>; rel="next"'
        page = json.dumps(listed[end - PAGE_ENTRIES : end]).encode()
        return 200, {"Link": link} if end < len(listed) else {}, page

    def resolve(self, sha, name, headers):
        if self.is_gated and headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, b"{}"
        if (data := self.commits[sha].get(name)) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b"{}"
        if len(data) <= LARGE_BYTES:
            return ranged(data, headers)
        link = f"/{len(self.links)}/{quote(name)}"
        self.links[link] = {"data": data, "uses": 0}
        location = f"{self.urls['files']}{link}?Signature={SIGNATURE}"
        return 302, {"Location": location, "X-Linked-Size": len(data), "X-Repo-Commit": sha}, b""


def ranged(data, headers):
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", ""))):
        return 200, {}, data
    first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
    if first >= len(data):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    return 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server.hub, self.server.name
        with self.server.lock:
            status, headers, body = hub.answer(name, self.command, self.path, self.headers)
        self.send_response(status)
        for header, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    hub, lock = Hub(), threading.Lock()
    hub.urls = {}
    with contextlib.ExitStack() as stack:
        for name in ["hub", "files"]:
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.hub, server.name, server.lock = hub, name, lock
            hub.urls[name] = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
        yield hub
