"""Runs a command on a local Ray, and kills the first worker that is seen writing a shard.

Ray probes outside addresses, so this starts only in a network namespace that has no way out.
"""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            yield child
            yield from descendants(child)


def kill_a_writer(out):
    while True:
        # Processes and their files come and go meanwhile.
        with contextlib.suppress(OSError):
            for pid in descendants(os.getpid()):
                if any(out in os.readlink(file) for file in Path(f"/proc/{pid}/fd").iterdir()):
                    os.kill(pid, signal.SIGKILL)
                    return print(f"killed worker {pid}", file=sys.stderr)
        time.sleep(0.005)


def main(*arguments):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    Path.home().joinpath("ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

    import ray

    from shardmill.__main__ import main as command

    ray.init(address="local", include_dashboard=False)
    out = os.path.abspath(arguments[arguments.index("--out") + 1])
    threading.Thread(target=kill_a_writer, args=[f"{out}/data/"], daemon=True).start()
    command(list(arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
