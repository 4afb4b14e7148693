"""What a run must know of Lightning's `Trainer`: its settings, its counters and its own state."""

import dataclasses
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import strategies

from .. import _native
from .._checkpoint import Checkpointer
from .._cuda import ON_HOST
from .._errors import InvalidError
from .._loader import Loader
from .._run import signals
from . import _steps
from ._settings import refusal
from ._state import FromFirstRank, numbered

# The run's state has the optimizers and schedulers themselves, and the loops follow from its step.
_ELSEWHERE = ("optimizer_states", "lr_schedulers", "loops")


def check(trainer: Any, callback: type) -> None:
    """Refuses the settings under which a run could not resume."""
    for name, why in _conflicts(trainer, callback):
        raise refusal(name, why)


def batch_to_device(
    strategy: Any, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
) -> Any:
    """Moves a batch as the strategy does. A loader's goes to a GPU as the loader would send it, so
    that neither the copy nor the batch helpers wait for the device."""
    device, on_host = device or strategy.root_device, {}
    is_ours = isinstance(batch, dict) and {"step", "loss_tokens"} <= batch.keys()
    if is_ours and device.type == "cuda" and all(map(torch.is_tensor, batch.values())):
        batch = _steps.to_device(batch, device)
        on_host = {name: batch[name] for name in batch.keys() & ON_HOST}
    moved = type(strategy).batch_to_device(strategy, batch, device, dataloader_idx)
    if on_host and isinstance(moved, dict):
        moved = moved | {name: on_host[name] for name in on_host.keys() & moved.keys()}
    return moved


def _conflicts(trainer: Any, callback: type) -> Iterator[tuple[str, str]]:
    strategy = trainer.strategy
    known = (
        strategies.SingleDeviceStrategy,
        strategies.DDPStrategy,
        strategies.ModelParallelStrategy,
    )
    if not isinstance(strategy, known) or isinstance(strategy, strategies.DeepSpeedStrategy):
        yield f"strategy={type(strategy).__name__}", "use DDP or ModelParallelStrategy"
    if sum(isinstance(it, callback) for it in trainer.callbacks) > 1:
        yield "a second ModelCheckpoint", "one keeps both the best and the last checkpoint"
    if trainer.overfit_batches:
        yield "overfit_batches", "a Loader never repeats a step"
    if trainer.reload_dataloaders_every_n_epochs:
        yield "reload_dataloaders_every_n_epochs", "give the Loader a schedule of weights"


class Requeue:
    """Slurm's `auto_requeue`, where the signal stops the run and the job is requeued after that.

    It is made once the run has its own handlers. `undo` is closed when the run has ended.
    """

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer = trainer
        self._received: int | None = None
        cluster = trainer._accelerator_connector.cluster_environment
        is_on = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue
        if is_on and threading.current_thread() is threading.main_thread():
            number = cluster.requeue_signal
            before = signals.install(number, self._stop)
            # The run puts back what it has found for its own signals.
            if number not in (signal.SIGTERM, signal.SIGUSR1):
                undo.callback(signal.signal, number, before or signal.SIG_DFL)

    def _stop(self, number: int, _frame: object) -> None:
        self._received = number
        _native.request_stop(signal.Signals(number).name)

    def submit_if_asked(self) -> None:
        """Lightning's own handler does it, but must leave no file from which it would resume."""
        if self._received is not None:
            with _replaced(self._trainer, save_checkpoint=lambda _: None):
                self._trainer._signal_connector._slurm_sigusr_handler_fn(self._received, None)


def steps_per_epoch(trainer: Any) -> int:
    steps, rest = divmod(int(trainer.num_training_batches), int(trainer.accumulate_grad_batches))
    if rest:
        raise InvalidError(
            "limit_train_batches cannot be honoured: it ends an epoch in the middle of an "
            "optimizer step; make it a multiple of accumulate_grad_batches"
        )
    return steps


def move_to(trainer: Any, step: int, *, is_in_epoch: bool) -> None:
    """Sets Lightning's counters to what they are after `step` steps.

    Its own saved ones count micro-batches, of which a step has more on fewer ranks.
    """
    fit, parts = trainer.fit_loop, trainer.accumulate_grad_batches
    loop = fit.epoch_loop
    epoch, within = divmod(step, steps_per_epoch(trainer))
    for tracker in fit.epoch_progress.total, fit.epoch_progress.current:
        _set(tracker, epoch)
        tracker.ready = tracker.started = epoch + is_in_epoch
    _set(loop.batch_progress.total, step * parts)
    _set(loop.automatic_optimization.optim_progress.optimizer.step.total, step)
    loop._batches_that_stepped = step
    if is_in_epoch:
        _set(loop.batch_progress.current, within * parts)
        fit._data_fetcher.fetched = within * parts


def _set(tracker: Any, count: int) -> None:
    for field in dataclasses.fields(tracker):
        setattr(tracker, field.name, count)


def training_state(trainer: Any, loader: Loader) -> dict[str, Any]:
    """The state of the run."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return {
        "model": trainer.strategy.model,
        **numbered("optimizer", trainer.optimizers),
        **numbered("schedule", (config.scheduler for config in trainer.lr_scheduler_configs)),
        **({"scaler": scaler} if scaler else {}),
        "loader": loader,
        "lightning": FromFirstRank(lambda: _dump(trainer), lambda it: _restore(trainer, it)),
    }


@contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes.keys() & vars(owner).keys()}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(owner, name)
        vars(owner).update(before)


def _dump(trainer: Any) -> dict[str, Any]:
    """What Lightning, its callbacks and the modules' hooks put into a checkpoint of their own."""
    weights = trainer.lightning_module.state_dict()
    # A strategy would gather these, or copy them to the host.
    cheap = {"lightning_module_state_dict": weights.copy, "optimizer_state": lambda _: {}}
    with _replaced(trainer.strategy, **cheap):
        whole = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    # Hyperparameters may be any objects, and come from the script when it resumes.
    checkpoint = {
        name: value
        for name, value in whole.items()
        if name not in _ELSEWHERE and "hyper_parameters" not in name and "hparams" not in name
    }
    # Only a hook that has changed the weights' entry needs it back.
    left = checkpoint.get("state_dict", {})
    if left.keys() == weights.keys() and all(left[name] is weights[name] for name in left):
        del checkpoint["state_dict"]
    return checkpoint


def _restore(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Hands back what `_dump` has taken."""
    module, connector = trainer.lightning_module, trainer._checkpoint_connector
    checkpoint.setdefault("state_dict", module.state_dict())
    module.on_load_checkpoint(checkpoint)
    with _replaced(connector, _loaded_checkpoint=checkpoint):
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
    if not module.automatic_optimization:
        progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        _set(progress.total, checkpoint["global_step"])


def load_weights(trainer: Any, checkpoints: Checkpointer, step: int) -> dict[str, Any]:
    """Loads the module, and gives a checkpoint from which Lightning restores the rest."""
    module, checkpoint = trainer.lightning_module, dict[str, Any]()
    state = {"model": module, "lightning": FromFirstRank(dict, checkpoint.update)}
    checkpoints.load(state, step, prefix=list(state))
    # A hook may have left some weights out, or put others in their place, such as averaged ones.
    return checkpoint | {"state_dict": module.state_dict() | checkpoint.get("state_dict", {})}
