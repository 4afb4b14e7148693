"""The results, as lines for the terminal and as a file that can be shared."""

import json
import os
import re
import socket
from pathlib import Path
from typing import Any

from ._parts import PARTS, SET_UP

Result = dict[str, Any]

_SECRET_NAME = re.compile("TOKEN|SECRET|KEY|PASS|CREDENTIAL|AUTH|PROXY|JWT|COOKIE|SAS", re.I)
# Shorter values, such as "1" or "false", are settings, and would match all over the text.
_SHORTEST_SECRET = 8
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+@")


class Report:
    """The file is written again after each part, so it is of use also if the check is cut short."""

    def __init__(self, path: Path, *, on_gpu: bool, small: bool) -> None:
        self._path, self._on_gpu, self._small = path, on_gpu, small
        self._results: list[Result] = []
        self._write()

    def add(self, result: Result) -> None:
        if "met" in result and (self._small or not self._on_gpu):
            result = result | {"met": None}
        self._results.append(result)
        self._write()
        print(_lines(result, on_gpu=self._on_gpu), flush=True)

    def named(self, status: str) -> list[str]:
        return [result["name"] for result in self._results if result["status"] == status]

    def has_gpu_passed(self) -> bool:
        return self._on_gpu and len(self.named("ok")) == len(SET_UP) + len(PARTS)

    def verdict(self) -> str:
        failed, passed = self.named("failed"), self.named("ok")
        left = [part.name for part in SET_UP + PARTS if part.name not in failed + passed]
        if self.has_gpu_passed():
            return "The GPU passed every part."
        sentences = [] if self._on_gpu else ["No GPU was checked: this ran on the CPU."]
        sentences.append(f"Failed: {', '.join(failed)}." if failed else "No part failed.")
        return " ".join(sentences + [f"Not run: {', '.join(left)}."] * bool(left))

    def _write(self) -> None:
        report = {
            "verdict": self.verdict(),
            "gpu_passed": self.has_gpu_passed(),
            "device": "cuda" if self._on_gpu else "cpu",
            "small": self._small,
            "parts": [
                {name: redacted(it) if isinstance(it, str) else it for name, it in result.items()}
                for result in self._results
            ],
        }
        self._path.write_text(json.dumps(report, indent=1) + "\n")


def redacted(text: str) -> str:
    """Without what the environment's secrets hold, and without names of the user and the host."""
    hidden = {
        value: f"${name}"
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET
    }
    for value in sorted(hidden, key=len, reverse=True):
        text = text.replace(value, hidden[value])
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "~")
    text = re.sub(rf"(?<![\w.-]){re.escape(socket.gethostname())}(?![\w-])", "HOST", text)
    return _URL_PASSWORD.sub("", text)


def _lines(result: Result, *, on_gpu: bool) -> str:
    words = {"ok": "ok" if on_gpu else "CPU ok", "failed": "FAILED", "skipped": "skipped"}
    status = words[result["status"]]
    details = [result[key] for key in ("error", "found") if key in result]
    if "target" in result:
        met = {True: "met", False: "missed", None: "not judged"}[result["met"]]
        details += [f"beside it: {result['peers']}", f"target, {met}: {result['target']}"]
    head = f"{status:8}{result['name']}: {result['what']} ({result['seconds']:.0f} s)"
    return "\n        ".join([head, *"\n".join(details).splitlines()])
