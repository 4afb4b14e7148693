"""Checkpoints across real processes. The scripts in ranks/ hold the cases."""

import json
from pathlib import Path

import pytest

from ranks.resume import train
from support import run, torchrun

SCRIPTS = Path(__file__).parent / "ranks"


def test_tensors_move_between_layouts_and_ranks_fail_together(tmp_path):
    output = run(torchrun(4, SCRIPTS / "layouts.py", tmp_path))
    assert "rng was saved for each of 4 ranks and there are now 2" in output.stderr


def test_the_loss_goes_on_from_fsdp_with_tp_to_a_pipeline_to_one_process(tmp_path):
    def on_ranks(ranks, *stages):
        command = torchrun(ranks, SCRIPTS / "resume.py", tmp_path / "moved", *stages)
        return json.loads(run(command).stdout)

    losses = on_ranks(4, "fsdp_tp:3", "hybrid:3", "fsdp_tp:3") + on_ranks(2, "pipeline:3")
    losses += train(tmp_path / "moved", "single", 3)
    unbroken = train(tmp_path / "unbroken", "single", 15)
    assert losses == pytest.approx(unbroken, rel=1e-4)
    assert losses[-1] < 0.7 * losses[0]
