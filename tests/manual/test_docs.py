"""The manual's examples run, and its links and messages are real.

A guide's blocks run as they stand, in order and in one folder, and must print the lines of its
`text` blocks. A block of any other page runs alone, with smaller sizes. Each block of code runs
unless `NOT_RUN` names it, and even then its commands must parse and its calls must bind.
"""

import ast
import inspect
import json
import re
import shlex
import sys
from itertools import groupby
from typing import NamedTuple

import pytest

import shardmill
from support.commands import run
from support.manual import prepare, relocate, run_python, run_shell, supply
from support.paths import ROOT

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# `pyi` is a signature, and `pycon` a docstring's example, which test_docstrings.py runs.
NOT_CODE = {"", "json", "mermaid", "pycon", "pyi", "text", "toml", "yaml"}
RUNNERS = {"sh": run_shell, "python": run_python}

# Each names one block, by its page and some of its text, and says why it is not run.
NOT_RUN = {
    ("README.md", "make test"): "builds, and runs these tests",
    ("docs/convert.md", "set_state_dict"): "is what jobs/stock_dcp.py does, in its own test",
    ("docs/corpus.md", "--executor ray"): "installs Ray, and joins a cluster",
    ("docs/doctor.md", "shardmill doctor"): "measures for a minute",
    ("docs/faults.md", "tests.support.faulty"): "needs FUSE, and the checkout as its folder",
    ("docs/faults.md", "make soak"): "builds",
    ("docs/faults.md", "make fuzz"): "builds",
    ("docs/gpu.md", 'device="cuda"'): "needs a GPU",
    ("docs/gpu.md", "make gpu-check"): "needs a GPU",
    ("docs/guides/slow-storage.md", "shardmill doctor"): "measures for a minute",
    ("docs/integrations/deepspeed.md", "checkpoints.save"): "runs in test_deepspeed.py",
    ("docs/integrations/deepspeed.md", "shardmill.Run"): "runs in test_deepspeed.py",
    ("docs/integrations/jax.md", "checkpoints.save"): "runs in test_jax.py, without torch",
    ("docs/integrations/jax.md", "shardmill.Run"): "runs in test_jax.py, without torch",
    ("docs/integrations/megatron.md", "checkpoints.save"): "runs in test_megatron.py",
    ("docs/integrations/megatron.md", "shardmill.Run"): "runs in test_megatron.py",
    ("docs/integrations/torchtitan.md", "DataLoader.Config"): "runs in test_torchtitan.py",
    ("docs/integrations/torchtitan.md", "import export"): "runs in test_torchtitan.py",
    ("docs/reports.md", "$ shardmill blame"): "is a transcript",
    ("docs/reports.md", "shardmill replay"): "needs a run of the trainer, and eight ranks",
    ("docs/runs.md", "SummaryWriter"): "needs TensorBoard",
    ("docs/runs.md", "$ shardmill status"): "is a transcript",
    ("docs/storage.md", "open_with_timeout"): "is Rust",
    ("docs/train.md", "--nproc-per-node 8"): "trains SmolLM2 on eight ranks",
    ("docs/train.md", "google-t5/t5-small"): "trains T5",
    ("docs/train.md", "runs/base@18000"): "needs a run of 18,000 steps",
}
SMALLER = {
    r"(seq_len=|global_batch_size=|steps=|--steps )[\d_]+": r"\g<1>4",
    r"in loader:": "in [next(loader)]:",
}
# The classes of the objects that the manual calls by these names.
OBJECTS = {
    "checkpoints": shardmill.Checkpointer,
    "dataset": shardmill.Dataset,
    "loader": shardmill.Loader,
    "run": shardmill.Run,
    "saving": shardmill.Saving,
}


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    def is_named(self, page, text):
        return page == self.page and text in self.code

    @property
    def runs(self):
        return self.language not in NOT_CODE and not any(self.is_named(*key) for key in NOT_RUN)


def read(page):
    return (ROOT / page).read_text()


def prose(page):
    return FENCE.sub("", read(page))


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def blocks(page):
    text = read(page)
    lines = ((text.count("\n", 0, found.start()) + 1, found) for found in FENCE.finditer(text))
    return [Block(page, line, *found.groups()) for line, found in lines]


BLOCKS = [block for page in PAGES for block in blocks(page)]
GUIDES = [page for page in PAGES if "/guides/" in page and any(b.runs for b in blocks(page))]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, words):
    return prepare(tmp_path_factory.mktemp("inputs"), words)


@pytest.fixture
def follow(inputs, bucket, tmp_path, monkeypatch):
    """Runs blocks in order, in a new folder and a new part of the bucket, and gives the output."""
    monkeypatch.chdir(tmp_path)
    # A tokenizer that `INPUTS` lacks is then an error, and not a download.
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    place = f"{bucket}/docs/{tmp_path.name}"

    def follow(blocks):
        supply("".join(block.code for block in blocks), inputs, place)
        return "".join(
            RUNNERS[language](relocate("".join(block.code for block in group), place), inputs)
            for language, group in groupby(blocks, lambda block: block.language)
        )

    return follow


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_can_be_followed(follow, page):
    printed = follow([block for block in blocks(page) if block.runs])
    shown = "".join(block.code for block in blocks(page) if block.language == "text")
    assert [line for line in shown.splitlines() if line not in printed] == [], printed


@pytest.mark.parametrize(
    "block",
    [block for block in BLOCKS if block.runs and block.page not in GUIDES],
    ids=lambda block: f"{block.page}:{block.line}",
)
def test_an_example_runs(follow, block):
    code = block.code
    for large, small in SMALLER.items():
        code = re.sub(large, small, code)
    follow([block._replace(code=code)])


def test_no_block_is_skipped_by_accident():
    named = {key: sum(block.is_named(*key) for block in BLOCKS) for key in NOT_RUN}
    assert named == dict.fromkeys(NOT_RUN, 1)
    assert [block for block in BLOCKS if block.runs and block.language not in RUNNERS] == []
    assert [page for page in PAGES if "```" in prose(page)] == []


def command_lines():
    """The arguments of each `shardmill` command that is in the prose, or in a block not run."""
    texts = [block.code for block in BLOCKS if not block.runs and block.language != "python"]
    texts += [" ".join(span.split()) for page in PAGES for span in spans(page)]
    start = r"(?:^[ $-]*|^\w+=\w+ |-m )shardmill(?:\.(?=train)| (?=[a-z]))"
    for text in texts:
        joined = re.sub(r"\$\w+", "0", re.sub(r"\\\n|\n +(?=--)", " ", text))
        for line in re.findall(rf"{start}(.*)", joined, re.MULTILINE):
            yield shlex.split(line, comments=True)


def test_commands_that_are_not_run_parse():
    # The command checks each flag and value before it comes to --help. Prose may name a last flag
    # without its value, and so leave out the "1".
    script = """
import json, sys
from shardmill._native import run_command
parses = lambda *words: run_command(["shardmill", *words, "--help"]) == 0
wrong = [it for it in json.loads(sys.argv[1]) if not (parses(*it) or parses(*it, "1"))]
print(json.dumps(wrong))
"""
    lines, misspelled = list(command_lines()), ["ckpt", "ls", "store", "--jsno"]
    assert {"train", "ingest", "doctor", "replay", "status"} <= {line[0] for line in lines}
    done = run([sys.executable, "-c", script, json.dumps([*lines, misspelled])])
    assert json.loads(done.stdout.splitlines()[-1]) == [misspelled], done.stderr


def signature_of(function):
    """Its signature, with each key of an unpacked TypedDict as a keyword of its own."""
    signature = inspect.signature(function)
    *parameters, last = [*signature.parameters.values()] or [None]
    unpacked = last and re.fullmatch(r"Unpack\[(\w+)\]", str(last.annotation))
    if not unpacked:
        return signature
    declared = getattr(sys.modules[function.__module__], unpacked[1])
    options = [
        inspect.Parameter(name, last.KEYWORD_ONLY, default=None)
        for name in declared.__annotations__
    ]
    return signature.replace(parameters=parameters + options)


def bind_calls(code, whole):
    """Binds each call of Shardmill's to its signature, and gives their number."""
    public = {name: getattr(shardmill, name) for name in shardmill.__all__}
    known, count = public | OBJECTS | {"shardmill": shardmill}, 0
    for call in ast.walk(ast.parse(code)):
        if not isinstance(call, ast.Call):
            continue
        first, *rest = ast.unparse(call.func).split(".")
        if first not in known or not all(map(str.isidentifier, rest)):
            continue
        function = known[first]
        for name in rest:
            function = getattr(function, name)
        signature = signature_of(function)
        arguments = ["self"] * (first in OBJECTS) + call.args
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        (signature.bind if whole else signature.bind_partial)(*arguments, **keywords)
        count += 1
    return count


def test_calls_bind_to_their_signatures():
    with pytest.raises(TypeError, match="keep_lats"):
        bind_calls('shardmill.Checkpointer("store", keep_lats=3)', whole=True)
    assert sum(bind_calls(b.code, whole=True) for b in BLOCKS if b.language == "python")
    calls = [span for page in PAGES for span in spans(page) if re.fullmatch(r"[\w.]+\(.*\)", span)]
    ours = [call for call in calls if re.split(r"\W", call)[0] in {"shardmill", *OBJECTS}]
    assert sum(bind_calls(call, whole=False) for call in ours)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    broken = []
    for page in [*PAGES, "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]+`", "", prose(page))):
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {link}")
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", prose("README.md")))
    assert set(PAGES) - linked == {"README.md"}


def test_the_guide_to_errors_has_every_exception_and_only_real_messages():
    guide = read("docs/guides/errors.md")
    classes = {error.__name__ for error in shardmill.Error.__subclasses__()}
    assert set(re.findall(r"^\| `(\w+Error)`", guide, re.MULTILINE)) == classes

    files = [*ROOT.glob("*/src/**/*.rs"), *ROOT.glob("python/shardmill/**/*.py")]
    # Joins the lines of a long string, as Rust and Python do.
    sources = [re.sub(r'\\\n\s*|"\n\s*f?"', "", file.read_text()) for file in files]
    cells = re.findall(r"^\| (`.*?`) \|", guide[guide.index("\n## ") :], re.MULTILINE)
    messages = [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]
    patterns = [".*".join(map(re.escape, message.strip("…").split("…"))) for message in messages]
    assert patterns
    assert [it for it in patterns if not any(re.search(it, text) for text in sources)] == []
