"""Lightning's `Trainer`, against a plain loop and unbroken runs."""

import os
import signal

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

import shardmill
from shardmill._inputs.styles import Style
from shardmill.integrations import _steps
from shardmill.integrations.lightning import ModelCheckpoint
from support import in_trainers as job
from support.device_waits import DeviceWaits
from support.lightning_module import Module
from support.paths import JOBS
from support.training import status

pytestmark = [pytest.mark.slow, pytest.mark.full]


@pytest.fixture
def data(words):
    return words / "data"


def trainer(*callbacks, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {"accelerator": "cpu", "accumulate_grad_batches": 2} | quiet | settings
    return L.Trainer(callbacks=list(callbacks), **settings)


class Plain(Module):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class AtBatch(L.Callback):
    def __init__(self, count, action):
        self.count, self.action = count, action

    def on_train_batch_end(self, trainer, *_):
        self.count -= 1
        if self.count == 0:
            self.action(trainer)


@pytest.mark.parametrize("variant", ["ddp", "fsdp", "tp"])
def test_two_ranks_are_killed_and_resume(data, tmp_path, variant):
    job.assert_resumes(JOBS / "in_lightning.py", data, tmp_path, variant)
    assert status(tmp_path / "one")["state"] == "finished"


def test_a_lost_node_costs_one_step(data, tmp_path):
    job.assert_recovers(JOBS / "in_lightning.py", data, tmp_path, "fsdp")


def test_accumulation_gives_the_loss_of_the_whole_batch(data, tmp_path):
    loader, module, reference, lines = job.held_out(data), Plain(), job.llama(), []
    callback = ModelCheckpoint(tmp_path, run_options={"callback": lines.append})
    trainer(callback, accumulate_grad_batches=4).fit(module, loader, job.held_out(data))
    assert 4 < lines[-1]["validation/val_loss"] < 6
    losses = job.plain_loop(reference, loader, len(loader))
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
    job.assert_same_weights(module.model, reference)
    assert (module.estimate, callback.run.state) == (len(loader), "finished")


def test_every_way_to_stop_resumes_as_if_unbroken(data, tmp_path):
    def fit(name, *callbacks, max_epochs=3):
        module, averaging = Module(), L.pytorch.callbacks.WeightAveraging()
        saving = ModelCheckpoint(tmp_path / name, every_n_train_steps=1)
        ours = trainer(*callbacks, averaging, saving, max_epochs=max_epochs, limit_train_batches=6)
        ours.fit(module, job.uneven_loader(data), job.held_out(data))
        return module, ours.global_step, ours.current_epoch

    before = signal.getsignal(signal.SIGTERM)
    # The third batch is in the middle of the second step.
    assert fit("broken", AtBatch(3, lambda it: setattr(it, "should_stop", True)))[1] == 2
    for batches, step in (2, 3), (1, 4):
        with pytest.raises(SystemExit):
            fit("broken", AtBatch(batches, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
        found = status(tmp_path / "broken")
        assert (found["state"], found["step"]) == ("stopped", step)
    assert fit("broken", max_epochs=2)[1:] == (6, 2)
    (resumed, *counts), (whole, *expected) = fit("broken"), fit("whole")
    assert counts == expected == [9, 3] and resumed.steps_seen == 9
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert fit("broken")[1] == 9
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("number", [None, signal.SIGHUP])
def test_slurm_requeues_the_job_once_it_is_saved(data, tmp_path, monkeypatch, number):
    def fit(*callbacks):
        cluster = {"plugins": [SLURMEnvironment(requeue_signal=number)], "default_root_dir": root}
        ours = trainer(*callbacks, ModelCheckpoint(tmp_path / "run"), max_steps=4, **cluster)
        ours.fit(Module(), job.uneven_loader(data))
        return ours.global_step

    def scontrol(command):
        calls.append((command, job.steps_in(tmp_path / "run/checkpoints")))
        return 0

    calls, root, asking = [], tmp_path / "root", number or signal.SIGUSR1
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", scontrol)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    before = signal.getsignal(asking)
    # SIGTERM is what `scancel` sends, so it requeues nothing.
    for sent in signal.SIGTERM, asking:
        with pytest.raises(SystemExit):
            fit(AtBatch(1, lambda _, sent=sent: os.kill(os.getpid(), sent)))
    assert fit() == 4
    assert calls == [(["scontrol", "requeue", "7"], [2])]
    assert signal.getsignal(asking) == before and not list(root.glob("hpc*"))


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_half_precision_leaves_the_count_of_targets_exact(data, tmp_path, precision):
    class Counting(Plain):
        def training_step(self, batch, index):
            counts.append(batch["mean_loss_tokens"].item())
            return self.model.lm_head.weight.mean()

    counts, loader = [], shardmill.Loader(data, 1023, 130)
    ours = trainer(ModelCheckpoint(tmp_path), max_steps=1, precision=precision)
    ours.fit(Counting(), loader)
    assert counts == [loader.batch_at(1)["loss_tokens"].item() / 2] * 2 and counts[0] > 2**16


class Scored(Module):
    def validation_step(self, batch, index):
        self.log("score", -abs(self.global_step - 3.5), batch_size=1)
        WEIGHTS[self.global_step] = self.model.lm_head.weight.clone()

    def test_step(self, batch, index):
        pass


WEIGHTS = {}


@pytest.mark.parametrize("when", [{"val_check_interval": 4}, {"limit_train_batches": 4}])
def test_the_best_checkpoints_are_kept_and_can_be_tested(data, tmp_path, when):
    for steps in 4, 9:
        module, callback = (
            Scored(),
            ModelCheckpoint(tmp_path, monitor="score", mode="max", save_top_k=2),
        )
        ours = trainer(callback, max_steps=steps, **when)
        ours.fit(module, job.uneven_loader(data), job.held_out(data))
    assert job.steps_in(tmp_path / "checkpoints") == [2, 4, 9]
    assert callback.best_model_path == f"{tmp_path}/checkpoints@4"
    ours.test(module, job.held_out(data), ckpt_path="best")
    assert torch.equal(module.model.lm_head.weight, WEIGHTS[4]) and module.steps_seen == 4


def test_the_best_checkpoint_goes_by_the_first_rank(data, tmp_path):
    module, callback = Scored(), ModelCheckpoint(tmp_path, monitor="score", mode="max")
    ours = trainer(callback, max_steps=6, val_check_interval=4)
    # This plays a rank whose own figure is best at step 4, while rank 0's is at step 2.
    ours.strategy.broadcast = lambda it, src=0: -ours.global_step if isinstance(it, float) else it
    ours.fit(module, job.uneven_loader(data), job.held_out(data))
    assert callback.best_model_path == f"{tmp_path}/checkpoints@2"
    assert job.steps_in(tmp_path / "checkpoints") == [2, 6]


class Manual(Module):
    """It has two optimizers, each of whose steps Lightning counts, and makes its own loader."""

    def __init__(self, data):
        super().__init__()
        self.data, self.automatic_optimization = data, False

    def train_dataloader(self):
        return job.uneven_loader(self.data)

    def configure_optimizers(self):
        parts = self.model.model, self.model.lm_head
        return [torch.optim.AdamW(part.parameters(), 0.01) for part in parts]

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


def test_manual_optimization_resumes(data, tmp_path):
    def fit(name, steps, **settings):
        module = Manual(data)
        settings |= {"max_steps": steps, "accumulate_grad_batches": 1, "limit_val_batches": 0}
        trainer(ModelCheckpoint(tmp_path / name), **settings).fit(module)
        return module.state_dict()

    fit("broken", 4)
    torch.testing.assert_close(fit("broken", 10), fit("whole", 10), atol=0, rtol=0)
    assert job.steps_in(tmp_path / "broken/checkpoints") == [5]


def test_a_callback_that_keeps_no_checkpoint_saves_none(data, tmp_path):
    callback = ModelCheckpoint(tmp_path, save_top_k=0)
    trainer(callback, max_steps=2).fit(Module(), job.uneven_loader(data))
    assert (callback.run.state, job.steps_in(tmp_path / "checkpoints")) == ("finished", [])


def test_a_rewind_takes_lightning_back_too(data, tmp_path):
    module = Module()
    spoil = AtBatch(10, lambda _: module.model.lm_head.weight.data.fill_(float("nan")))
    options = {"max_rewinds": 1, "skip_around": 1}
    callback = ModelCheckpoint(tmp_path, every_n_train_steps=2, save_top_k=-1, run_options=options)
    ours = trainer(spoil, callback, max_steps=12, limit_train_batches=8)
    ours.fit(module, job.uneven_loader(data))
    assert (ours.global_step, ours.current_epoch, module.steps_seen) == (12, 3, 9)
    assert callback.run.state == "finished" and module.model.lm_head.weight.isfinite().all()


def test_what_cannot_be_honoured_is_refused_by_name(data, tmp_path):
    def fit(*callbacks, loader=None, ckpt_path=None, **settings):
        ours = trainer(ModelCheckpoint(tmp_path), *callbacks, **{"max_steps": 4} | settings)
        ours.fit(Module(), loader or job.uneven_loader(data), ckpt_path=ckpt_path)

    growing = L.pytorch.callbacks.GradientAccumulationScheduler({0: 2})
    calls = {
        "filename": lambda: ModelCheckpoint(tmp_path, filename="{step}"),
        "save_weights_only": lambda: ModelCheckpoint(tmp_path, save_weights_only=True),
        "overfit_batches": lambda: fit(overfit_batches=2),
        "reload_dataloaders_every_n_epochs": lambda: fit(reload_dataloaders_every_n_epochs=1),
        "limit_train_batches": lambda: fit(limit_train_batches=3),
        "accumulate_grad_batches=3": lambda: fit(accumulate_grad_batches=3),
        "cannot change": lambda: fit(growing, accumulate_grad_batches=1),
        "max_steps": lambda: fit(loader=job.held_out(data), max_steps=1000),
        "max_epochs": lambda: fit(loader=job.held_out(data), max_steps=-1, max_epochs=2),
        "ckpt_path": lambda: fit(ckpt_path="other.ckpt"),
        "one shardmill.Loader": lambda: fit(loader=torch.utils.data.DataLoader(range(4))),
    }
    for message, call in calls.items():
        with pytest.raises(shardmill.InvalidError, match=message):
            call()
    fit(fast_dev_run=2)
    assert job.steps_in(tmp_path / "checkpoints") == []


def test_a_batch_that_lightning_has_moved_is_not_read_back(data, tmp_path, monkeypatch):
    waits, gpu = DeviceWaits(), torch.device("cuda")

    def upload(tensor, _device):
        if not waits.holds(tensor):
            waits.place(tensor := tensor.clone())
        return tensor

    class OnDevice(Plain):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            # Lightning would copy the others from memory that is not pinned.
            assert {name for name in batch if not waits.holds(batch[name])} == {
                "step",
                "max_seqlen",
            }
            return {name: upload(tensor, device) for name, tensor in batch.items()}

    monkeypatch.setattr(_steps, "upload", upload)
    fitting, module = trainer(callback := ModelCheckpoint(tmp_path)), OnDevice()
    fitting.strategy.connect(module)
    callback.setup(fitting, module, "validate")
    batch = next(shardmill.Loader(data, 32, 4, document_masks=True))
    moved = fitting.strategy.batch_to_device(batch, gpu)
    with waits:
        shardmill.attention_mask(moved)
        inputs = Style("bounds").inputs(moved)
    assert waits.seen == [] and not waits.holds(moved["step"], moved["max_seqlen"])
    assert inputs["max_length_q"] == batch["max_seqlen"]
