"""An ingest that is killed, appended to, or spread over a job array or Ray ends as a plain one."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from shardmill import Dataset, Loader, ingest
from support.commands import run, shardmill, shardmill_json
from support.paths import JOBS

pytestmark = pytest.mark.slow

# The last few make a text pass for English sentences.
WORDS = [*(f"w{number}" for number in range(500)), "the", "and", "of", "that", "with", "end."]
WEIGHTS = [1] * 500 + [15] * 5 + [30]
CURATED = ["--on-error", "skip", "--dedup", "near", "--shuffle", "--split-by", "part"]
CURATED += ["--keep-field", "score", "--filter", "score > 0"]
TASKS = ["--task-bytes", "200KB"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The arguments for 6,000 records, among them bad and poor ones, copies and near copies."""
    folder, rng, texts = tmp_path_factory.mktemp("corpus"), random.Random(0), []
    vocabulary = {word: number for number, word in enumerate(["<|endoftext|>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "in").mkdir()
    for name in "abc":
        lines = []
        for number in range(2000):
            fresh = "Home\n" * (number % 2) + " ".join(
                [*rng.choices(WORDS, WEIGHTS, k=150), "end."]
            )
            fresh = {5: "мельница " * 20, 6: fresh[:100]}.get(number % 199, fresh)
            texts.append(rng.choice(texts) + " end." * (number % 2) if number % 9 == 8 else fresh)
            record = {"text": None if number % 500 == 7 else texts[-1], "score": number % 50}
            lines.append(json.dumps(record | {"part": number % 5}) + "\n")
        (folder / f"in/{name}.jsonl").write_text("".join(lines))
    (folder / "eval.txt").write_text("\n".join(text[200:400] for text in texts[1::100]))
    return ["ingest", folder / "in", "--tokenizer", folder / "tokenizer.json"]


def curation(corpus):
    """The flags of every stage."""
    evaluation_set = corpus[1].with_name("eval.txt")
    return [*CURATED, "--language", "en", "--quality", "fineweb", "--decontaminate", evaluation_set]


def outcome(summary):
    """All that must not depend on how the work was done."""
    files = [Path(summary[name]).read_text() for name in ("rejects_file", "dropped_file")]
    dataset = Dataset(summary["dataset"])
    origins = [(dataset.origin(n), dataset.fields(n)) for n in range(0, len(dataset), 97)]
    splits = {it["value"]: Dataset(it["dataset"]).content_hash for it in summary["splits"]}
    return result(summary), files, origins, splits


def result(summary):
    fates = ["documents", "empty", "rejected", "filtered", "duplicates", "near_duplicates"]
    assert sum(summary[fate] for fate in fates) == summary["records"] == 6000
    others = ["content_hash", "tokens", "text_bytes", "dropped_by_rule", "contaminated"]
    return {key: summary.get(key) for key in [*fates, *others]}


@pytest.fixture(scope="module")
def plain(corpus, tmp_path_factory):
    [summary] = shardmill_json(
        *corpus, *curation(corpus), "--out", tmp_path_factory.mktemp("plain")
    )
    assert min(summary[fate] for fate in ("rejected", "filtered", "duplicates")) >= 12
    assert summary["near_duplicates"] > 200
    rules = ["language", "gopher:word_count", f"decontaminate:{curation(corpus)[-1]}"]
    assert min(summary["dropped_by_rule"][rule] for rule in rules) >= 12
    return outcome(summary)


def assert_tidy(out):
    """Whole, with no file that the log does not name."""
    shardmill("data", "verify", out)
    commit = json.loads((out / "log/000000000001.json").read_text())["body"]["action"]["commit"]
    named = {out / file["path"] for file in [commit["root"], *commit["files"]]}
    found = [*out.glob("data/**/*"), *out.glob("*/data/split-*/*")]
    assert {path for path in found if path.is_file()} == named


def start(*arguments):
    command = [sys.executable, "-m", "shardmill", *map(str, arguments), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def receipts(out):
    try:
        return len(os.listdir(out / "data/v1-work"))
    except FileNotFoundError:
        return 0


@pytest.mark.parametrize("curated", [False, True])
def test_twenty_kills_at_random_points_end_in_the_same_dataset(corpus, plain, tmp_path, curated):
    flags = curation(corpus) if curated else CURATED[:2] + CURATED[-2:]
    if not curated:
        plain = outcome(shardmill_json(*corpus, *flags, "--out", tmp_path / "plain")[0])
    out, rng, kills, resumed = tmp_path / "out", random.Random(curated), 0, 0
    command = [*corpus, *flags, *TASKS, "--out", out]
    while kills < 20:
        # A point in the work and not in time, so that the kills are spread on any machine.
        goal = receipts(out) + rng.randint(1, 6 if curated else 3)
        with start(*command) as process:
            while process.poll() is None and receipts(out) < goal and not (out / "log").exists():
                time.sleep(0.001)
            time.sleep(rng.random() * 0.005)
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
        kills += process.returncode != 0
        if (out / "log").exists() or kills == 20:
            [summary] = shardmill_json(*command)
            resumed += summary["resumed_tasks"] + summary["already_done"]
            assert outcome(summary) == plain
            assert_tidy(out)
            shutil.rmtree(out)
    assert resumed > 0


@pytest.mark.parametrize("remote", [False, True])
def test_a_job_array_and_its_finishing_step(corpus, plain, tmp_path, request, remote):
    out = f"{request.getfixturevalue('bucket')}/array" if remote else tmp_path / "out"
    command = [*corpus, *curation(corpus), *TASKS, "--out", out]
    # Element 0 runs twice at once, as after a requeue, and element 1 is lost.
    for process in [start(*command, "--task", f"{index}/3") for index in (0, 0, 2)]:
        assert json.loads(process.communicate()[0])["step"] == "tokenizing"
    assert "--task I/3 for I in 1, and" in shardmill(*command, "--finish", status=1).stderr
    assert "with --finish" in shardmill(*command, "--task", "1/3").stdout
    [summary] = shardmill_json(*command, "--finish")
    assert result(summary) == plain[0]
    assert shardmill_json(*command, "--task", "1/3")[0]["already_done"]
    if remote:
        shardmill("data", "verify", out)
        assert Dataset(f"{out}/4").content_hash == plain[3]["4"]
    else:
        assert outcome(summary) == plain
        assert_tidy(out)
        assert "from 0 to N-1" in shardmill(*command, "--task", "3/3", status=2).stderr


def test_a_run_resumes_on_its_version_after_an_append_and_in_a_copy(corpus, tmp_path):
    def ingest(name, *flags):
        command = ["ingest", corpus[1] / name, *corpus[2:], "--on-error", "skip", *flags]
        return shardmill(*command, "--out", tmp_path / "out").stdout

    def loader(name):
        return Loader(tmp_path / name, seq_len=32, global_batch_size=4, framework="numpy")

    assert "1,996 documents, 0 empty, 4 rejected\n" in ingest("a.jsonl")
    before = loader("out")
    next(before)
    state = before.state_dict()
    text = ingest("b.jsonl", "--append", "--dedup", "exact")
    assert "Wrote version 2 of" in text and " duplicates\n" in text and "dropped.jsonl" in text
    assert "nothing to do" in ingest("b.jsonl", "--append", "--dedup", "exact")
    shardmill("copy", tmp_path / "out", tmp_path / "copy")
    assert len(Dataset(tmp_path / "copy")) > 3800
    after = loader("copy")
    after.load_state_dict(state)
    assert (next(after)["input_ids"] == next(before)["input_ids"]).all()


@pytest.mark.server
def test_a_ray_run_that_loses_a_worker_gives_the_same_dataset(corpus, plain, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("Ray probes outside addresses, and `unshare -n` is refused here")
    out, job = tmp_path / "out", JOBS / "ray_ingest.py"
    flags = ["--task-bytes", 700_000, "--executor", "ray", "--json"]
    command = [*corpus, *curation(corpus), *flags, "--out", out]
    done = run(["unshare", "-n", "env", f"HOME={tmp_path}", sys.executable, job, *command])
    assert (tmp_path / "killed").exists()
    assert outcome(json.loads(done.stdout)) == plain
    assert_tidy(out)


@pytest.mark.parametrize("way", ["killed", pytest.param("ray", marks=pytest.mark.server)])
def test_datasets_as_inputs_end_the_same_after_kills_and_on_ray(corpus, tmp_path, way):
    files, tokenizer = sorted(corpus[1].iterdir()), corpus[3]
    skip, datasets = {"on_error": "skip", "shard_tokens": 30_000}, [tmp_path / x for x in "abc"]
    for file, dataset in zip(files, datasets, strict=True):
        ingest(file, tokenizer, dataset, keep_field=["score"], **skip)
    flags = ["--dedup-against", datasets[0], "--exclude", f"{files[1]}:2"]
    flags += ["--dedup", "near", "--shuffle", "--filter", "score > 0"]
    [expected] = shardmill_json(
        "ingest", *corpus[2:], *files[1:], *CURATED[:2], *flags, "--out", tmp_path / "text"
    )
    out = tmp_path / "out"
    command = ["ingest", *datasets[1:], *flags, "--out", out]
    if way == "ray":
        if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"]).returncode:
            pytest.skip("Ray probes outside addresses, and `unshare -n` is refused here")
        ray = [sys.executable, JOBS / "ray_ingest.py", *command, "--executor", "ray", "--json"]
        summary = json.loads(run(["unshare", "-n", "env", f"HOME={tmp_path}", *ray, *TASKS]).stdout)
    else:
        for goal in (3, 12, 24):
            with start(*command, "--task-bytes", "50KB") as process:
                while process.poll() is None and receipts(out) < goal:
                    time.sleep(0.001)
                process.kill()
        [summary] = shardmill_json(*command, "--task-bytes", "50KB")
        assert summary["resumed_tasks"] or summary["already_done"]
    assert summary["dropped_by_rule"] == expected["dropped_by_rule"]
    assert summary["dropped_by_rule"][f"dedup_against:{datasets[0]}"] > 50
    assert summary["content_hash"] == expected["content_hash"]
    assert_tidy(out)


def test_without_ray_the_command_says_what_to_install(corpus, tmp_path):
    script = "import sys, shardmill.__main__ as command; sys.modules['ray'] = None; command.main()"
    command = [*corpus, "--out", tmp_path, "--executor", "ray"]
    assert "pip install 'shardmill[ray]'" in run([sys.executable, "-c", script, *command], 1).stderr
