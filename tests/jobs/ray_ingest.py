"""Runs a command on a local Ray, and kills the first worker that tokenizes, as it writes.

Ray probes outside addresses, so this starts only in a network namespace that has no way out.
"""

import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def die_once_writing(out):
    while True:
        # Files come and go meanwhile.
        with contextlib.suppress(OSError):
            if any(out in os.readlink(file) for file in Path("/proc/self/fd").iterdir()):
                os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.001)


def fatal_once(out):
    def task(folder, common, order):
        from shardmill._ray import ingest_task

        if "Tokenize" in json.loads(order):
            with contextlib.suppress(FileExistsError):
                Path.home().joinpath("killed").touch(exist_ok=False)
                threading.Thread(target=die_once_writing, args=[f"{out}/data/"]).start()
                ingest_task(folder, common, order)
                os.kill(os.getpid(), signal.SIGKILL)
        return ingest_task(folder, common, order)

    return task


def start_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def start_ray():
    start_loopback()
    Path.home().joinpath("ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

    import ray

    ray.init(address="local", include_dashboard=False)


def main(*arguments):
    start_ray()

    from shardmill import _ray
    from shardmill.__main__ import main as command

    _ray.ingest_task = fatal_once(os.path.abspath(arguments[arguments.index("--out") + 1]))
    command(list(arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
