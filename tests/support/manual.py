"""Runs the manual's examples as a reader would, on small inputs."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from . import crawl
from .paths import JOBS, ROOT
from .train_jobs import Job

PRELUDE = JOBS / "manual_prelude.py"

# Each name in the manual, and the prepared input that it stands for. A model's name on the Hub
# becomes a folder, which Shardmill prefers.
INPUTS = {
    "corpus": ["corpus/", "/corpus", "/shared/corpus", "s3://bucket/crawl"],
    "books": ["books/", "s3://bucket/books"],
    "more": ["more/"],
    "crawl": ["crawl/"],
    "evals": ["evals/"],
    "blocked.txt": ["blocked.txt"],
    "large": ["Qwen/Qwen2.5-0.5B"],
    "model": [
        *("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "MODEL", "gpt2/"),
        *("llama/", "/models/gpt2", "/shared/gpt2"),
    ],
    "web": ["data/web", "/nfs/web"],
    "code": ["data/books", "s3://bucket/code"],
    "store": ["store", "run/checkpoints"],
    "run": ["RUN", "OTHER"],
    "dcp": ["outputs/step-1000"],
    "megatron": ["old/"],
    "chats.jsonl": ["chats.jsonl"],
    "chats.parquet": ["chats.parquet"],
    "pairs.csv": ["pairs.csv"],
    ROOT / "examples": ["examples/"],
}
# Examples find no other programs, so that none can install, build or fetch anything.
PROGRAMS = ["bash", "cat", "head", "mkdir", "rm", "touch"]

# Jobs that need torch are handed to `run_shell`, which forks them. Slurm's commands run at once.
SHELL = r"""
set -eo pipefail
exec 3>&1 4<&0 >&2 </dev/null
torchrun() { echo "${@@Q}" >&3; read -r <&4; }
shardmill() {
    case $1 in
        train | replay) torchrun --nproc-per-node 1 -m shardmill "$@" ;;
        *) "$PYTHON" -m shardmill "$@" ;;
    esac
}
sbatch() {
    local array=0-0 wrap element
    while [[ $1 == -* ]]; do
        case $1 in --array=*) array=${1#*=} ;; --wrap) shift; wrap=$1 ;; -c) shift ;; esac
        shift
    done
    # tests/slurm runs the training script itself, under a real Slurm.
    [[ $wrap ]] || { [[ -f $1 ]] && shardmill train --config "$2" --run-dir "$3"; return; }
    for ((element = ${array%-*}; element <= ${array#*-}; element++)); do
        SLURM_ARRAY_TASK_ID=$element bash -c "$wrap" >&2 || return
    done
    echo 7
}
export -f torchrun shardmill
"""


def prepare(folder, words):
    """Writes the inputs. `manual_prelude.py` adds those that need torch."""
    texts = {
        name: [json.loads(line)["text"] for line in (words / name).read_text().splitlines()]
        for name in ("first.jsonl", "second.jsonl")
    }
    for name, part in [
        ("corpus/part-0.jsonl", texts["first.jsonl"]),
        ("books/part-0.jsonl", texts["second.jsonl"][:200]),
        ("more/new/part-0.jsonl.gz", texts["second.jsonl"][200:]),
    ]:
        (folder / name).parent.mkdir(parents=True)
        with (gzip.open if name.endswith(".gz") else open)(folder / name, "wt") as file:
            for number, text in enumerate(part):
                meta = {"score": number % 10 / 5}
                print(json.dumps({"text": text, "doc": {"body": text}, "meta": meta}), file=file)

    turns = [{"role": "user", "content": "w2 w3"}, {"role": "assistant", "content": "w4 w5"}]
    (folder / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    pq.write_table(pa.table({"messages": [turns]}), folder / "chats.parquet")
    (folder / "pairs.csv").write_text("question,answer\nw2 w3,w4 w5\n")
    (folder / "model").mkdir()
    shutil.copy(words / "tokenizer.json", folder / "model")
    (folder / "model/tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    template = "{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}"
    (folder / "model/chat_template.jinja").write_text(template)
    shutil.copytree(words / "data", folder / "web")

    crawl.write(folder)

    (folder / "bin").mkdir()
    for program in PROGRAMS:
        (folder / "bin" / program).symlink_to(shutil.which(program))
    run_python(f"write_inputs(Path({str(folder)!r}))", folder)
    return folder


def relocate(text, bucket):
    """Moves absolute paths into the working folder, and `s3://bucket` to `bucket`."""
    assert not re.search(r"\b(?!s3://bucket\b)\w+://", text), "only s3://bucket can be reached"
    return re.sub(r"""(?<=[\s"'=])/(?=\w)""", "root/", text).replace("s3://bucket", bucket)


def supply(text, inputs, bucket):
    """Copies in the inputs that `text` names, unless it ingests into them."""
    for source, names in INPUTS.items():
        for name in names:
            word = rf"(?<![\w/.-]){re.escape(name)}"
            made = rf'--out {word}|ingest\([^,]+, [^,]+, "{word}'
            if not re.search(word, text) or re.search(made, text):
                continue
            path, place = inputs / source, relocate(f" {name}", bucket).strip()
            if place.startswith("s3://"):
                upload(path, place.removeprefix("s3://"))
            else:
                (shutil.copytree if path.is_dir() else shutil.copy)(path, place)


def upload(folder, prefix):
    server = os.environ["AWS_ENDPOINT_URL"]
    s3 = pyarrow.fs.S3FileSystem(endpoint_override=server, region="us-east-1")
    for file in filter(Path.is_file, folder.rglob("*")):
        with s3.open_output_stream(f"{prefix}/{file.relative_to(folder)}", None) as stream:
            stream.write(file.read_bytes())


def run_job(program, flags=(), ranks=1):
    with Job(flags, ranks, program) as job:
        return job.stdout.read() + job.wait(0)


def run_python(code, inputs):
    """Runs `code` after the prelude, and gives what it printed."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(PRELUDE.read_text(), code, sep="\n", file=script, flush=True)
        return run_job(Path(script.name), [inputs])


def run_shell(code, inputs):
    """Runs `code` in bash, up to the first command that fails, and gives what it printed."""
    variables = os.environ | {"PATH": str(inputs / "bin"), "PYTHON": sys.executable}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("a+") as log:
        with subprocess.Popen(
            ["bash", "-c", SHELL + code], env=variables, stderr=log, **pipes
        ) as sh:
            for line in sh.stdout:
                words = shlex.split(line)
                ranks = words[words.index("--nproc-per-node") + 1].replace("gpu", "1")
                module, *flags = words[words.index("-m") + 1 :]
                program = {"shardmill.train": ["train"], "shardmill": []}[module] + flags
                print(run_job(program[0], program[1:], int(ranks)), file=log, flush=True)
                print(file=sh.stdin, flush=True)
        log.seek(0)
        printed = log.read()
    assert sh.returncode == 0, printed
    return printed
