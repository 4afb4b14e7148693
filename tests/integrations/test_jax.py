"""JAX on real processes, without torch. `tests/jobs/jax_states.py` holds the cases."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest

from support.commands import free_port
from support.frameworks import python_of
from support.paths import JOBS

pytestmark = [pytest.mark.slow, pytest.mark.full]


@pytest.fixture
def job(tmp_path, words):
    def job(size, *cases, status=0):
        command = [python_of("jax"), JOBS / "jax_states.py", tmp_path, *cases]
        env = os.environ | {"JAX_PLATFORMS": "cpu", "DATA": str(words / "data")}
        env |= {"PROCESSES": str(size), "COORDINATOR": f"127.0.0.1:{free_port()}"}
        with ExitStack() as stack:
            processes = []
            for rank in range(size):
                processes.append(subprocess.Popen(command, env=env | {"RANK": str(rank)}))
                stack.callback(processes[-1].kill)
            statuses = {process.wait(600) for process in processes}
        # JAX aborts a process that outlives another.
        assert statuses - ({-signal.SIGABRT} if status else set()) == {status}

    return job


def test_arrays_pytrees_and_batches_move_between_meshes(job):
    job(
        2,
        "messages_of_any_lengths_reach_all",
        "arrays_move_to_another_mesh",
        "donation_is_safe",
        "flax_and_optax_keep_their_types",
        "snapshots_hold_the_arrays_of_their_step",
        "explicit_meshes_and_host_memory",
        "batches_are_global_on_any_mesh",
        "a_run_notices_a_state_that_is_stale_or_not_finite",
        "a_mask_is_no_divergence_and_only_it_makes_a_snapshot_wait",
        "optax_states_that_were_saved_as_tuples_still_load",
        "the_manual_runs",
    )


def test_a_killed_run_resumes_bit_for_bit_and_in_one_process_to_rounding(job, tmp_path):
    def steps(name):
        return json.loads((tmp_path / f"{name}.json").read_text())

    job(2, "unbroken", "killed", status=-signal.SIGKILL)
    shutil.copytree(tmp_path / "killed", tmp_path / "moved")
    job(2, "resumed")
    job(1, "moved")
    rest = {step: figures for step, figures in steps("unbroken").items() if int(step) > 4}
    assert len(rest) == 4
    assert steps("killed") == rest
    assert steps("moved") == {
        step: [pytest.approx(loss, rel=1e-4), tokens] for step, (loss, tokens) in rest.items()
    }


LATE = """
import jax
from shardmill._run import readback

step = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, it: jax.numpy.tanh(it @ it), x).mean())
loss = step(jax.numpy.ones((600, 600)))
figure = readback.number(loss)
assert not figure.is_ready()
loss.delete()
assert figure.read() == 1.0
"""


def test_a_loss_is_recorded_before_it_is_computed_and_may_then_be_donated():
    subprocess.run(
        [python_of("jax"), "-c", LATE], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True
    )
