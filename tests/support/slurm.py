"""A real Slurm on emulated nodes, from the Debian packages that `make slurm` unpacks.

node0 has the controller and the user. Each node resolves its own name to loopback.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from .nodes import Nodes
from .paths import CACHE

SLURM = CACHE / "slurm"
# A requeued job waits for `cred_expire`, which is 120 s by default.
CONFIG = """
ClusterName=test
SlurmctldHost=node0({controller})
SlurmUser=root
PluginDir={plugins}
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdTimeout={node_timeout}
MessageTimeout=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=120
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""


def until(condition, seconds=300):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"it has not come about in {seconds} s"
        time.sleep(0.2)
    return value


class Slurm(ExitStack):
    """A cluster with so many compute nodes, from `nodes[1]` on. Its files and logs go to `folder`.

    It gives a silent node up after `node_timeout` seconds, for which Slurm's default is 300.
    """

    def __init__(self, folder, count, node_timeout):
        assert (SLURM / ".unpacked").exists(), "Slurm is not installed; `make slurm` does that"
        super().__init__()
        self.folder = folder
        with ExitStack() as stack:
            self._daemons = stack.enter_context(ExitStack())
            self.nodes = stack.enter_context(Nodes(count + 1, loopback_names=True))
            self._configure(node_timeout)
            self._start()
            self.push(stack.pop_all())

    def _configure(self, node_timeout):
        folder, [plugins] = self.folder, SLURM.glob("usr/lib/*/slurm-wlm")
        programs = folder / "bin"
        programs.mkdir()
        for program in SLURM.glob("usr/sbin/*"):
            (programs / program.name.removesuffix("-wlm")).symlink_to(program)
        (programs / "shardmill").write_text(f'#!/bin/sh\nexec {sys.executable} -m shardmill "$@"\n')
        (programs / "shardmill").chmod(0o755)
        places = {"controller": self.nodes[0].address, "plugins": plugins, "folder": folder}
        config = CONFIG.format(node_timeout=node_timeout, **places)
        for node in self.nodes[1:]:
            config += f"NodeName={node.name} NodeAddr={node.address} CPUs=16 RealMemory=8000\n"
        (folder / "slurm.conf").write_text(config)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(256))
        # Slurm sets a job's groups, which a user namespace does not allow.
        compiler = ["cc", "-shared", "-x", "c", "-o", folder / "groups.so", "-"]
        subprocess.run(compiler, input=b"int setgroups() { return 0; }", check=True)
        libraries = [plugins, plugins.parent, *SLURM.glob("lib/*-linux-gnu")]
        path = [programs, SLURM / "usr/bin", Path(sys.executable).parent, os.environ["PATH"]]
        self._variables = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": os.pathsep.join(map(str, path)),
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        }

    def _start(self):
        folder, head = self.folder, self.nodes[0]
        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder / name}" for flag, name in files.items()]
        self._daemon(head, "munged", "--foreground", "--force", *flags)
        until((folder / "munge").exists)
        self._daemon(head, "slurmctld", "-D", "-c")
        for node in self.nodes[1:]:
            self._daemon(node, "slurmd", "-D", "-d", folder / "bin/slurmstepd")
        idle = ["sinfo", "--noheader", "--responding", "--states=idle", "--format=%D"]
        until(lambda: self.run(*idle) == str(len(self.nodes) - 1), 60)

    def _daemon(self, node, name, *flags):
        variables = self._variables | {"LD_PRELOAD": str(self.folder / "groups.so")}
        with open(self.folder / f"{node.name}-{name}.log", "w") as log:
            daemon = node.popen([name, *flags], variables, stdout=log, stderr=log)
        self._daemons.enter_context(daemon)

    def run(self, *command, **options):
        """What a user's command prints."""
        options = {"cwd": self.folder, "stdout": subprocess.PIPE, "text": True} | options
        with self.nodes[0].popen(command, self._variables, **options) as process:
            printed = process.communicate()[0]
        assert process.returncode == 0, command
        return printed.strip()

    def show(self, job):
        """What `scontrol` knows of a job, such as its `JobState` and its `Restarts`."""
        words = self.run("scontrol", "--oneliner", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait(self, job):
        """The state in which a job ends."""
        until(lambda: job not in self.run("squeue", "--noheader", "--format=%F").split())
        return self.show(job)["JobState"]

    def nodes_of(self, job):
        names = self.run("scontrol", "show", "hostnames", self.show(job)["NodeList"]).split()
        return [node for node in self.nodes if node.name in names]
