"""Checks Shardmill's GPU paths on this machine, and measures them beside the peers.

It uses the first GPU of CUDA_VISIBLE_DEVICES. It exits 1 if a part fails or falls back to plain
copies. A missed speed target is no failure.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import _worker
from ._parts import PARTS, SET_UP, Part
from ._report import Report, Result

# A launcher's variables would make each part wait for ranks that never come.
_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "MASTER_")
_LOG_LINES = 120
_EXIT_SECONDS = 20


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m shardmill.gpu_check", description=__doc__)
    add, names = parser.add_argument, [part.name for part in PARTS]
    add("--dir", type=Path, default=Path(), help="a folder on the disk to measure")
    add("--out", type=Path, default=Path("gpu-check.json"), help="the report (gpu-check.json)")
    add("--only", nargs="+", choices=names, metavar="PART", help=f"of: {', '.join(names)}")
    add("--timeout", type=float, default=540, help="the seconds that one part may take (540)")
    add("--small", action="store_true", help="tiny sizes, for compute-sanitizer")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries only the check itself")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    if importlib.util.find_spec("torch") is None:
        sys.exit('error: torch is missing: pip install "shardmill[train]"')
    try:
        scratch = tempfile.TemporaryDirectory(prefix="gpu-check-", dir=options.dir)
        report = Report(options.out, on_gpu=options.device == "cuda", small=options.small)
    except OSError as error:
        sys.exit(f"error: cannot write to --dir or --out: {error}")
    chosen = [part for part in PARTS if not options.only or part.name in options.only]
    with scratch as folder:
        for part in SET_UP + chosen:
            report.add(_run(part, Path(folder).absolute(), options))
            if part in SET_UP and report.named("failed"):
                break
    print(f"\n{report.verdict()} The report is in {options.out}.")
    return int(bool(report.named("failed")))


def _run(part: Part, folder: Path, options: argparse.Namespace) -> Result:
    result: Result = {"name": part.name, "what": part.what, "seconds": 0}
    if part.needs and importlib.util.find_spec(part.needs) is None:
        return result | {"status": "skipped", "found": f"{part.needs} is not installed"}
    environment = {name: it for name, it in os.environ.items() if not name.startswith(_LAUNCHER)}
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **part.environment}
    if options.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    work, start = folder / part.name, time.perf_counter()
    work.mkdir()
    bench = {"kind": options.device, "folder": folder, "work": work, "small": options.small}
    command = _worker.command(part.function, bench, work / "result.json")
    status = _call(command, environment, work / "log", options.timeout)
    if status is None:
        result["error"] = f"it took more than {options.timeout:g} s, which --timeout sets"
    else:
        result |= _worker.read_result(work / "result.json", status)
    if "error" in result:
        lines = (work / "log").read_text(errors="replace").splitlines()[-_LOG_LINES:]
        result["log"] = "\n".join(lines)
        print(result["log"], file=sys.stderr, flush=True)
    shutil.rmtree(work, ignore_errors=True)
    seconds = round(time.perf_counter() - start, 1)
    return result | {"status": "failed" if "error" in result else "ok", "seconds": seconds}


def _call(command: list[str], environment: dict[str, str], log: Path, limit: float) -> int | None:
    """The exit status, or None after `limit` seconds. What the command started ends with it."""
    with log.open("wb") as file:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # SIGTERM comes first, since torchrun must pass it on to workers in sessions of their own.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            deadline = time.monotonic() + _EXIT_SECONDS
            while time.monotonic() < deadline:
                process.poll()
                os.killpg(process.pid, 0)
                time.sleep(0.1)
            os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
