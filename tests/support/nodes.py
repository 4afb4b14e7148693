"""Emulated nodes on one machine, for tests and benchmarks. It needs util-linux and iproute2.

Each node has a host name, a network namespace and a memory disk of its own. They share a bridge,
which leads nowhere else, and all other files. A node sees only mounts that were made before it.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

# A job must work without these, and a value meant for loopback would keep the nodes apart.
UNSET = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "SHARDMILL_NODE")
FIRST_PORT = 29500


class Unavailable(Exception):
    """This machine does not let us make namespaces."""


class Node:
    """One machine. `disk` is the same path on all nodes, and `disk_from_outside` is this one's."""

    def __init__(self, name, address, disk, holder):
        self.name, self.address, self.disk = name, address, disk
        self.disk_from_outside = Path(f"/proc/{holder}/root{disk}")
        self._holder = holder

    def popen(self, argv, env=None, **options):
        """Starts a command here, with `env` added to the environment."""
        inherited = {name: value for name, value in os.environ.items() if name not in UNSET}
        folder = os.path.abspath(options.pop("cwd", "."))
        command = [*_enter(self._holder), "--mount", "--uts", f"--wd={folder}", *map(str, argv)]
        return subprocess.Popen(command, env=inherited | dict(env or {}), **options)

    def processes(self):
        """The ids of all that were started here, and of their descendants."""
        return _neighbours(self._holder)

    def kill(self):
        """Ends all its processes with SIGKILL, and keeps its disk."""
        _kill_neighbours(self._holder)

    def unplug(self):
        """Cuts it off, so that the others hear nothing more of it, not even that it has ended."""
        _run(_enter(self._holder), "ip link set dev eth0 down")

    def lose(self):
        """Ends all its processes and wipes its disk. It can then stand for a spare node."""
        self.kill()
        subprocess.run(
            ["find", f"{self.disk_from_outside}/", "-mindepth", "1", "-delete"], check=True
        )

    def disk_used(self):
        """In bytes."""
        disk = os.statvfs(self.disk_from_outside)
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize


class Nodes:
    """So many nodes. They end with `close`, with their `with` block, or with this process.

    With `loopback_names`, each node resolves its own name to loopback, as Debian's and Ubuntu's do.
    """

    def __init__(self, count, disk_bytes=1 << 30, loopback_names=False):
        self._port = FIRST_PORT
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nodes-")))
            disk = folder / "disk"
            disk.mkdir()
            names = {f"node{number}": f"10.77.0.{number + 1}" for number in range(count)}
            hub = _hold(stack, ["unshare", "--map-root-user", "--net"])
            _run(_enter(hub), "ip link add name hub up type bridge")
            self._nodes = []
            for name, address in names.items():
                known = names | {name: "127.0.1.1"} if loopback_names else names
                lines = [f"{address} {name}\n" for name, address in known.items()]
                # torch's store looks its clients up in this form.
                lines += [f"::ffff:{line}" for line in lines]
                hosts = folder / f"{name}.hosts"
                hosts.write_text("127.0.0.1 localhost\n" + "".join(lines))
                own = ["unshare", "--net", "--uts", "--mount", "--propagation", "slave"]
                holder = _hold(stack, [*_enter(hub), *own])
                cable = f"type veth peer name eth0 netns {holder}"
                _run(_enter(hub), f"ip link add name {name} up master hub {cable}")
                _run(
                    [*_enter(holder), "--mount", "--uts"],
                    f"hostname {name}",
                    f"ip address add {address}/24 dev eth0",
                    "ip link set dev eth0 up",
                    "ip link set dev lo up",
                    f"mount --bind {shlex.quote(str(hosts))} /etc/hosts",
                    f"mount -t tmpfs -o size={disk_bytes} disk {shlex.quote(str(disk))}",
                )
                self._nodes.append(node := Node(name, address, disk, holder))
                # The id of a holder that has ended may go to any process.
                stack.callback(delattr, node, "_holder")
            self.close = stack.pop_all().close

    def torchrun(self, members, argv, env=None, log=None, ranks=1, **options):
        """Starts one job on the nodes with these numbers, in that order, with `ranks` on each.

        All output is appended to the file `log`, if there is one. Gives each node's torchrun.
        """
        self._port += 1
        launcher = [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks),
            *("--nnodes", len(members), "--master-port", self._port),
            *("--master-addr", self[members[0]].address),
        ]
        with ExitStack() as stack:
            if log:
                options |= {
                    "stdout": stack.enter_context(open(log, "ab")),
                    "stderr": subprocess.STDOUT,
                }
            return [
                self[member].popen([*launcher, "--node-rank", place, *argv], env, **options)
                for place, member in enumerate(members)
            ]

    def __getitem__(self, number):
        return self._nodes[number]

    def __len__(self):
        return len(self._nodes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _enter(holder):
    return ["nsenter", f"--target={holder}", "--user", "--preserve-credentials", "--net"]


def _run(prefix, *commands):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    done = subprocess.run(
        [*prefix, "sh", "-ec", "\n".join(commands)],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Unavailable(done.stderr)


def _hold(stack, unshare):
    """Starts a process that keeps new namespaces alive until its stdin ends, and gives its id."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    try:
        command = [*unshare, sys.executable, "-I", "-S", __file__, os.readlink("/proc/self/ns/net")]
        holder = stack.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
    except FileNotFoundError as error:
        raise Unavailable(str(error)) from None
    if not holder.stdout.readline():
        raise Unavailable(holder.stderr.read().decode())
    return holder.pid


def _neighbours(holder):
    """The other living processes in a holder's network namespace."""
    namespace, found = os.readlink(f"/proc/{holder}/ns/net"), []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if pid != holder and os.readlink(f"/proc/{pid}/ns/net") == namespace:
                found.append(pid)
    return found


def _kill_neighbours(holder):
    killed = set()
    while pids := _neighbours(holder):
        killed.update(pids)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)
    # A process holds its files and their locks until the last of its threads has ended.
    for pid in killed:
        with suppress(OSError):
            while len(os.listdir(f"/proc/{pid}/task")) > 1:
                time.sleep(0.002)


if __name__ == "__main__":
    # Only in a namespace of its own are all its neighbours the node's.
    assert os.readlink("/proc/self/ns/net") != sys.argv[1]
    print("ready", flush=True)
    sys.stdin.read()
    _kill_neighbours(os.getpid())
