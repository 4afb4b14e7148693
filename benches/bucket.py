"""A save and a load on MinIO, beside DCP with AWS's connector and a bare client.

The server shares the cores. All runs in a network namespace that has only loopback.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .checkpoint import STATE, seconds, train_state
from .harness import CACHE, CORES, ROOT, Row, measure, note, peer_python, scratch

CONNECTOR = ("s3torchconnector", "s3torchconnector[dcp]==1.5.0", "safetensors")
ADDRESS = "127.0.0.1:9000"
ROUNDS = 3
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "benchkey",
    "AWS_SECRET_ACCESS_KEY": "benchsecret",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://{ADDRESS}",
    "AWS_REGION": "us-east-1",
    "OMP_NUM_THREADS": "1",
}


@contextmanager
def minio(folder: Path) -> Iterator[None]:
    (folder / "bench").mkdir()
    settings = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    settings["MINIO_ROOT_USER"] = ENVIRONMENT["AWS_ACCESS_KEY_ID"]
    settings["MINIO_ROOT_PASSWORD"] = ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]
    command = [CACHE / "minio/bin/minio", "server", "--quiet", "--address", ADDRESS, folder]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(OSError):
                urllib.request.urlopen(f"http://{ADDRESS}/minio/health/cluster").close()
                break
            time.sleep(0.1)
        yield
    finally:
        server.kill()
        server.wait()


def in_turns(connector: str) -> dict[str, float]:
    """The median seconds of each side's save and load."""
    script, times = ROOT / "benches/bucket_cases.py", defaultdict(list)
    sides = {"ours": [sys.executable, script, "ours"], "bare": [sys.executable, script, "bare"]}
    for threads in sorted({1, CORES, 4 * CORES}):
        sides[f"connector {threads}"] = [connector, script, "connector", threads]
    for _ in range(ROUNDS):
        for side, command in sides.items():
            with scratch("bucket") as folder, minio(folder):
                figures = measure(*command, STATE, env=ENVIRONMENT).json()
            note(f"{side}: {figures}")
            for call, taken in figures.items():
                times[f"{call} {side}"].append(taken)
    return {name: statistics.median(taken) for name, taken in times.items()}


def run() -> list[Row]:
    train_state()
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    command = [*isolated, sys.executable, "-m", "benches.bucket", peer_python(*CONNECTOR)]
    took, rows = json.loads(subprocess.check_output(command, cwd=ROOT)), []
    for call in "save", "load":
        ours, name = took[f"{call} ours"], f"{call.title()} on MinIO"
        connector = min(s for side, s in took.items() if side.startswith(f"{call} connector"))
        rows.append(seconds(name, ours, "DCP with s3torchconnector", connector, 2))
        rows.append(seconds(name, ours, "a bare client", took[f"{call} bare"], 0.9))
    return rows


if __name__ == "__main__":
    print(json.dumps(in_turns(sys.argv[1])))
