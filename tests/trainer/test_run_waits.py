"""A `Run` waits for a GPU only to save, and what it saves is as sound as if it always waited."""

import math

import pytest
import torch

import shardmill
from shardmill._run.timing import OwnWorkTimer
from shardmill.integrations import _steps
from shardmill.integrations._feed import Feed
from support.late_gpu import LateGpu
from support.training import saved_steps

LAG = 3


def new_state(words):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    loader = shardmill.Loader(words / "data", seq_len=8, global_batch_size=2)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "loader": loader}


def train(state, location, factor=lambda step: 1.0, validate=None, lag=LAG, **options):
    """The run, the losses that its callback got, and the steps after which the host waited."""
    model, optimizer, losses, waited = state["model"], state["optimizer"], {}, set()

    def hear(figures):
        losses[figures["step"]] = figures.get("loss")

    def note_waits():
        waited.update([step] if gpu.seen else [])
        gpu.seen.clear()

    # A CUDA graph writes each step's loss to the same memory.
    loss = torch.zeros(())
    with (
        LateGpu(lag, model.parameters(), [loss]) as gpu,
        shardmill.Run(location, state, callback=hear, **options) as run,
    ):
        step = 0
        for batch in run:
            note_waits()
            gpu.begin_step()
            step = run.step
            rows = (model(batch["input_ids"] / 100)[:, 0] ** 2 + 9) * factor(step)
            rows.mean().backward()
            norm = torch.nn.utils.get_total_norm([it.grad for it in model.parameters()])
            if factor(step) == 1:
                optimizer.step()
            optimizer.zero_grad()
            run.record(loss.copy_(rows.mean().detach()), norm, row_losses=rows)
            if validate and step in validate:
                with run.validation() as figures:
                    figures["loss"] = validate[step]
        note_waits()
    return run, losses, sorted(waited)


def test_the_host_waits_only_after_the_first_step_and_for_a_save(words, tmp_path):
    _, losses, waited = train(new_state(words), tmp_path / "late", steps=25, save_every=10)
    assert waited == [1, 10, 20, 25]
    assert losses == train(new_state(words), tmp_path / "now", steps=25, lag=0)[1]
    assert list(losses) == list(range(1, 26)) and all(9 < it < 10 for it in losses.values())


def nan_at(bad):
    """The weights stay finite, so only the late loss can tell."""
    return lambda step: math.nan if step == bad else 1.0


@pytest.mark.parametrize("bad", [6, 7, 8])
@pytest.mark.parametrize("keeps", ["save_every", "snapshot_every"])
def test_a_late_nan_is_neither_saved_nor_snapshotted_nor_resumed(words, tmp_path, bad, keeps):
    options = {keeps: 4, "steps": 20, "local_dir": tmp_path / "local"}
    with pytest.raises(shardmill.InvalidError, match=f"step {bad} has diverged"):
        train(new_state(words), tmp_path / "run", nan_at(bad), **options)
    with shardmill.Run(tmp_path / "run", new_state(words), **options) as run:
        assert 4 <= run.step < bad


def test_a_late_nan_is_rewound_and_one_at_the_last_step_is_not_saved(words, tmp_path):
    options = {"steps": 16, "save_every": 5, "max_rewinds": 1, "skip_around": 1}
    run, losses, _ = train(new_state(words), tmp_path / "rewound", nan_at(9), **options)
    assert run.state == "finished" and not losses.keys() & {9, 10} and max(losses) == 16
    with pytest.raises(shardmill.InvalidError, match="step 7 has diverged"):
        train(new_state(words), tmp_path / "last", nan_at(7), steps=7, save_every=5)
    assert saved_steps(tmp_path / "last") == [5]


def test_a_late_overflow_that_a_scaler_has_skipped_is_left_out(words, tmp_path):
    state = new_state(words) | {"scaler": torch.amp.GradScaler("cpu")}
    run, losses, _ = train(state, tmp_path, nan_at(4), steps=12)
    assert run.state == "finished" and [step for step in losses if not losses[step]] == [4]


def test_the_step_that_validates_best_is_the_one_that_is_saved(words, tmp_path):
    options = {"steps": 14, "keep_best": 1, "validate": {5: 2.0, 9: 1.0, 12: 3.0}}
    run, _, waited = train(new_state(words), tmp_path, **options)
    assert (run.best, saved_steps(tmp_path)) == ([(9, 1.0)], [5, 9, 14])
    assert waited == [1, 5, 9, 12, 14]


def test_the_last_record_of_a_step_counts(words, tmp_path):
    losses, state = [], new_state(words)
    options = {"steps": 6, "callback": lambda figures: losses.append(figures["loss"])}
    with LateGpu(LAG) as gpu, shardmill.Run(tmp_path, state, **options) as run:
        for _ in run:
            gpu.begin_step()
            gpu.place(late := torch.tensor(2.0))
            for loss in [late, 1.0] if run.step % 2 else [1.0, late]:
                run.record(loss)
    assert losses == [1.0, 2.0] * 3


def test_an_integration_records_its_micro_batches_without_a_wait(words, tmp_path):
    losses, state = [], new_state(words)

    def cut(batch):
        return _steps.split(state["loader"], gpu.place_batch(batch), 2)

    options = {"steps": 9, "callback": lambda figures: losses.append(figures["loss"])}
    with LateGpu(LAG) as gpu, shardmill.Run(tmp_path, state, **options) as run:
        feed = Feed(run, cut, seed=0)
        while feed.begin():
            assert run.step == 2 or gpu.seen == []
            gpu.seen.clear()
            gpu.begin_step()
            for part in feed.micro_batches:
                feed.add(run.step * part["loss_tokens"] / part["mean_loss_tokens"] / 2)
            feed.record(None, None)
    assert losses == list(range(1, 10))


def test_an_integration_uploads_a_batch_and_keeps_its_counts_on_the_host(words, monkeypatch):
    batch = next(shardmill.Loader(words / "data", 8, 2, document_masks=True))
    monkeypatch.setattr(_steps, "upload", lambda tensor, _device: tensor.to("meta"))
    moved = _steps.to_device(batch, torch.device("cuda"))
    assert {name for name, tensor in moved.items() if tensor.is_cpu} == {"step", "max_seqlen"}
    # Reading a tensor of the meta device would raise.
    assert len(shardmill.micro_batches(moved, 1)) == 2


def test_the_timer_reads_its_events_late_and_records_none_into_a_graph(words):
    model, optimizer, _ = new_state(words).values()
    with LateGpu(1, model.parameters()) as gpu:
        timer = OwnWorkTimer([model], [optimizer])
        for gpu.is_capturing in False, True:
            timer.begin()
            optimizer.step()
            is_capture, gpu.is_capturing = gpu.is_capturing, False
            seconds = timer.end()
            if is_capture:
                assert seconds is None
                continue
            assert not seconds.is_ready()
            gpu.begin_step()
            assert seconds.is_ready() and seconds.read() == 0.001
    assert gpu.seen == []
