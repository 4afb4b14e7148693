"""Checks Shardmill's GPU paths on this machine, and measures them beside the peers."""

import argparse
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

try:
    import torch
except ImportError:
    sys.exit('torch is missing: pip install "shardmill[train]"')

from . import _checks as checks
from . import _speed as speed
from . import _training as training
from ._bench import Bench, make_datasets


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m shardmill.gpu_check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries only the check itself")
    parser.add_argument("--dir", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for compute-sanitizer")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    options = parser.parse_args(arguments)
    try:
        device = torch.empty(0, device=options.device).device
        scratch = tempfile.TemporaryDirectory(prefix="gpu-check-", dir=options.dir)
    except (RuntimeError, AssertionError, OSError) as error:
        print(f"error: cannot check {options.device} in {options.dir}: {error}", file=sys.stderr)
        return 1
    name = "the CPU"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        name = torch.cuda.get_device_name(device)
    with scratch as folder:
        bench = Bench(device, Path(folder).absolute(), options.small)
        checked = [make_datasets, checks.batches, checks.streams, checks.state, training.resumes]
        measured = [speed.batches, speed.snapshot, speed.overlap, speed.load]
        results = {
            "device": name,
            "torch": str(torch.__version__),
            "checks": [_run(part, bench) for part in checked],
            "figures": [_run(part, bench) for part in measured],
        }
    print(json.dumps(results) if options.json else _table(results))
    return int(any("error" in part for part in [*results["checks"], *results["figures"]]))


def _run(part: Callable[[Bench], dict[str, Any]], bench: Bench) -> dict[str, Any]:
    """One part's failure must not hide what the others find."""
    what, start = str(part.__doc__).splitlines()[0], time.perf_counter()
    print(what, file=sys.stderr, flush=True)
    try:
        found = part(bench)
    except Exception as error:
        traceback.print_exc()
        found = {"error": f"{type(error).__name__}: {error}"}
    bench.clean()
    return {"what": what, "seconds": round(time.perf_counter() - start, 1), **found}


def _table(results: dict[str, Any]) -> str:
    lines = [f"On {results['device']}, with torch {results['torch']}:", ""]
    for check in results["checks"]:
        verdict = "FAILED" if "error" in check else "ok"
        lines.append(f"{verdict:7}{check['what']} {check.get('error') or check['found']}")
    lines += ["", "| | Shardmill | Beside it | Target | Met |", "|---|---|---|---|---|"]
    for row in results["figures"]:
        cells = [f"FAILED: {row.get('error')}", "", "", ""]
        if "error" not in row:
            cells = [row["ours"], row["peers"], row["target"], "yes" if row["met"] else "no"]
        lines.append(f"| {row['what'].rstrip('.')} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
