"""`python -m shardmill.gpu_check`, whose parts all run on the CPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from shardmill.gpu_check import __main__ as gpu_check
from shardmill.gpu_check import _bench, _copies, _models, _worker
from shardmill.gpu_check._parts import PARTS, SET_UP

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")

NAMES = [part.name for part in PARTS]
# Each part starts torch at least once, so all of them together take minutes.
GROUPS = [NAMES[:7], NAMES[7:11], NAMES[11:15], NAMES[15:]]


def check(folder, *flags, **environment):
    command = [sys.executable, "-m", "shardmill.gpu_check", "--small", *flags]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert os.listdir(folder) == ["gpu-check.json"], done.stderr
    return done, json.loads((folder / "gpu-check.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [["state"], *(pytest.param(it, marks=pytest.mark.full) for it in GROUPS)], ids="+".join
)
def test_every_part_runs_on_the_cpu_and_says_nothing_of_a_gpu(tmp_path, names):
    # It may be started from within a job, whose ranks are none of its own.
    done, report = check(tmp_path, "--device", "cpu", "--only", *names, RANK="3", WORLD_SIZE="8")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(it["name"], it["status"]) for it in report["parts"][2:]] == [(n, "ok") for n in names]
    assert not report["gpu_passed"] and "No GPU was checked" in done.stdout
    assert "did not run" not in done.stdout and "target, met" not in done.stdout


@pytest.mark.slow
def test_without_a_gpu_it_fails_at_once(tmp_path):
    done, report = check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "PyTorch finds no NVIDIA GPU" in done.stdout
    assert not report["gpu_passed"] and len(report["parts"]) == 1


def test_the_race_notices_a_save_that_copies_after_the_next_step(tmp_path, monkeypatch):
    save = _copies.Checkpointer.save

    def late(self, step, state):
        state["optimizer"].step()
        return save(self, step, state)

    monkeypatch.setattr(_copies.Checkpointer, "save", late)
    with pytest.raises(_bench.WrongError, match="save 1 has other values"):
        _copies.race(_bench.Bench("cpu", tmp_path, tmp_path, small=True))


@pytest.mark.slow
def test_the_models_part_notices_attention_across_documents(tmp_path, monkeypatch):
    bench = _bench.Bench("cpu", tmp_path, tmp_path, small=True)
    monkeypatch.setattr(_bench, "DATASETS", {"zstd": _bench.DATASETS["zstd"]})
    _bench.make_datasets(bench)
    monkeypatch.setattr(_models, "model_inputs", lambda it, model: {"input_ids": it["input_ids"]})
    with pytest.raises(_bench.WrongError) as failure:
        _models.inputs(bench)
    assert str(failure.value).count("logits differ") == 3


@pytest.fixture
def with_stand_ins(tmp_path, monkeypatch):
    """Runs the check with shell commands, by function, in place of its workers."""

    def run(scripts, *flags):
        def command(function, _bench, result):
            script = scripts.get(function, "succeed")
            return [
                "sh",
                "-c",
                f"""succeed() {{ echo '{{"found": "it"}}' >{result}; }}; {script}""",
            ]

        monkeypatch.setattr(_worker, "command", command)
        monkeypatch.chdir(tmp_path)
        status = gpu_check.main(flags)
        return status, json.loads(Path("gpu-check.json").read_text())

    return run


def test_a_crash_or_a_hang_hides_no_other_part_and_leaves_no_process(with_stand_ins, tmp_path):
    scripts = {
        "_copies.batches": "kill -SEGV $$",
        "_copies.streams": "sleep 600 & echo $! >hung; wait",
        "_copies.state": "succeed; exit 3",
        "_copies.race": "cp gpu-check.json so-far.json",
    }
    status, report = with_stand_ins(scripts, "--timeout", "3")
    errors = [part.get("error") for part in report["parts"][len(SET_UP) :]]
    assert status == 1 and not report["gpu_passed"] and not any(errors[4:])
    assert len(errors) == len(PARTS)
    for error, cause in zip(errors, ["signal 11", "3 s", "status 3", "status 0"], strict=False):
        assert cause in error
    assert len(json.loads((tmp_path / "so-far.json").read_text())["parts"]) == len(SET_UP) + 3
    stat = Path("/proc", (tmp_path / "hung").read_text().strip(), "stat")
    assert not stat.exists() or stat.read_text().split()[2] == "Z"


def test_the_gpu_passes_only_if_every_part_has_run_on_it(with_stand_ins, monkeypatch):
    assert with_stand_ins({})[1]["gpu_passed"]
    assert not with_stand_ins({}, "--device", "cpu")[1]["gpu_passed"]
    assert not with_stand_ins({}, "--only", "race")[1]["gpu_passed"]
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, report = with_stand_ins({})
    assert status == 0 and not report["gpu_passed"]
    assert "Not run: inputs, train, attention, torchrun" in report["verdict"]


def test_the_report_has_no_secrets(with_stand_ins, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy-token")
    monkeypatch.setenv("HOME", "/home/someone")
    words = f"$HF_TOKEN $HOME/x https://user:dummy@example.invalid {socket.gethostname()}:1"
    _, report = with_stand_ins({"_copies.race": f"echo {words}"}, "--only", "race")
    assert report["parts"][-1]["log"] == "$HF_TOKEN ~/x https://example.invalid HOST:1"
