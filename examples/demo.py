"""Text in, a trained and resumable model out: `make demo`, or `make demo INPUT=my.jsonl`.

It ingests text, trains a tiny Llama, kills the job, and lets two ranks finish the run.
"""

import argparse
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

STEPS, SAVE_EVERY, KILL_AFTER = 60, 20, 5


def standard_library():
    """Python's own sources, without its tests and installed packages."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = sorted(path.parent for path in root.glob("*/__init__.py"))
    folders = [root, *(package for package in packages if package.name != "test")]
    return [file for folder in folders for file in sorted(folder.glob("*.py"))]


def show(title, command):
    words = [str(word) for word in command]
    if len(words) > 30:
        words[3:-8] = ["..."]
    print(f"\n== {title}\n$ {shlex.join(words)}", flush=True)


def shardmill(title, *arguments):
    show(title, ["shardmill", *arguments])
    if subprocess.run([sys.executable, "-m", "shardmill", *arguments]).returncode:
        sys.exit("The demo has failed.")


def train(launcher, flags, kill=False):
    """Gives the loss of each step. With `kill`, the job dies a few steps after a durable save."""
    command = [sys.executable, "-m", *launcher, *flags, "--json"]
    losses = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        for step in map(json.loads, job.stdout):
            number, losses[step["step"]] = step["step"], step["loss"]
            if number % 5 == 0 or len(losses) == 1:
                print(
                    f"step {number:2}  loss {step['loss']:7.4f}  "
                    f"{step['tokens_per_second']:6,.0f} tokens/s  "
                    f"data wait {step['data_wait_seconds'] * 1e3:.1f} ms",
                    flush=True,
                )
            if kill and step["saved_step"] and number >= step["saved_step"] + KILL_AFTER:
                job.kill()
                print(f"Killed with SIGKILL after step {number}.")
                return losses
    if job.returncode or kill:
        sys.exit("The demo has failed." if job.returncode else "The job ended before its kill.")
    return losses


def two_ranks():
    """torchrun on loopback, which needs no host name."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(4, (os.cpu_count() or 2) // 2))))
    addresses = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}".split()
    return ["torch.distributed.run", "--nproc-per-node", "2", *addresses, "-m", "shardmill.train"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", help="default: the standard library's sources")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--folder", type=Path, default=".cache", help="its demo/ is replaced")
    arguments = parser.parse_args()
    folder = arguments.folder / "demo"
    shutil.rmtree(folder, ignore_errors=True)
    data, run = str(folder / "data"), str(folder / "run")

    inputs = arguments.inputs or [*standard_library(), "--format", "text", "--on-error", "skip"]
    flags = ["--tokenizer", arguments.tokenizer, "--out", data]
    shardmill("Ingest text", "ingest", *inputs, *flags)

    flags = ["--data", data, "--model", "tiny", "--run-dir", run, "--seq-len", "64"]
    flags += f"--global-batch-size 4 --steps {STEPS} --save-every {SAVE_EVERY}".split()
    show("Train, and be killed", ["shardmill", "train", *flags])
    before = train(["shardmill.train"], flags, kill=True)

    flags.append("--fsdp")
    torchrun = ["torchrun", "--nproc-per-node", 2, "-m", "shardmill.train"]
    show("Resume on two ranks, with the model sharded", [*torchrun, *flags])
    after = train(two_ranks(), flags)

    shardmill("List the checkpoints", "ckpt", "ls", f"{run}/checkpoints")

    twice = sorted(before.keys() & after.keys())
    gap = max(abs(after[step] / before[step] - 1) for step in twice)
    print(
        f"\n== What happened\n"
        f"The loss went from {before[1]:.2f} to {after[STEPS]:.2f} in {STEPS} steps.\n"
        f"One process was killed after step {max(before)}, and two ranks went on from its "
        f"checkpoint of step {min(after) - 1}.\n"
        f"Both computed steps {twice[0]} to {twice[-1]}; their losses differ by at most "
        f"{gap:.1e}, relatively.\n"
        f"The dataset and the run are in {folder}."
    )
    if gap > 1e-4 or after[STEPS] >= before[1]:
        sys.exit("The demo has failed: the loss should fall, and both jobs should agree on it.")


if __name__ == "__main__":
    main()
