"""Lightning's `Trainer` on a `Loader` and under a `Run`, through one callback.

`docs/integrations/lightning.md` is the manual.
"""

# ruff: noqa: E402

from .._versions import require

require("lightning", least="2.6", tested="2.6", extra="lightning")

import functools
import os
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.exceptions import SIGTERMException

from .._batch import Batch
from .._checkpoint import Checkpointer
from .._errors import InvalidError
from .._loader import Loader
from .._locations import Location, as_text
from .._run import Run
from . import _lightning_trainer as bridge
from . import _steps
from ._feed import Feed
from ._settings import merge_options, reading_options, refusal, split_reference

__all__ = ["ModelCheckpoint"]

_TRIGGERS = ("every_n_train_steps", "every_n_epochs", "train_time_interval")
_UNSUPPORTED = {
    "filename": "a checkpoint is named by its step",
    "save_weights_only": "a run always saves what it needs to resume",
    "save_on_exception": "a step that has failed is never saved",
}


class ModelCheckpoint(pl.callbacks.ModelCheckpoint):
    """Lightning's callback of this name, which here puts the whole `fit` under a `Run`.

    The training data must be a `Loader`, each of whose steps is one optimizer step. `fit` resumes
    by itself.

    An epoch has the steps that read a source once, or `limit_train_batches`, and the data goes
    on from one epoch to the next. A finite loader ends the training, and must last for
    `max_steps` or `max_epochs`. A resume calls `on_train_epoch_start` again. A stop by a
    callback waits for the end of its step. Python's, numpy's and torch's generators are seeded
    at each step from `seed_everything`, the step and the rank.

    Beside the weights, optimizers and schedulers, a checkpoint holds rank 0's state of the
    callbacks and the data module, and what `on_save_checkpoint` adds, which must be tensors and
    plain values. It holds no hyperparameters. `trainer.save_checkpoint(path)` still writes one
    of Lightning's own files.

    Args:
        dirpath: The run's folder or URL.
        run_options: Further arguments of the `Run`, such as `mirrors` or `local_dir`.
        options: As for Lightning's own: `monitor`, `mode`, `save_top_k`, `every_n_train_steps`,
            `every_n_epochs`, `train_time_interval` and the rest.

    Settings that are honoured:
        every_n_train_steps, every_n_epochs, train_time_interval: With none of them, each epoch is
            saved, and the run also saves by the clock. The last step is saved too, unless
            `save_top_k=0` and there is no `save_last`.
        monitor, mode, save_top_k: Rank 0's figure counts. The newest checkpoint is kept besides the
            best. `save_top_k=-1` keeps all.
        save_last: With `monitor`, a step that is due is saved even if it is not among the best.
        auto_requeue, requeue_signal: Under Slurm, the signal makes the run save and stop, and the
            job is then requeued. SIGTERM and `time_limit` do not requeue it.
        fast_dev_run: It has no run, and saves nothing.

    These are errors: `filename`, `save_weights_only`, `save_on_exception`, a second such
    callback, `ckpt_path` for `fit`, `overfit_batches`, `reload_dataloaders_every_n_epochs`, a
    changing `accumulate_grad_batches`, an epoch or a monitored validation that ends within a
    step, and any strategy but one device, DDP and `ModelParallelStrategy`.
    """

    #: The run, from the start of `fit` on.
    run: Run | None = None

    def __init__(
        self, dirpath: Location, *, run_options: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        for name, why in _UNSUPPORTED.items():
            if options.get(name):
                raise refusal(name, why)
        # The newest checkpoint is always kept, so `save_last` has no file of its own.
        self._saves_last = bool(options.pop("save_last", False))
        super().__init__(**options)
        self.dirpath = as_text(dirpath)
        self._run_options = dict(run_options or {})
        has_own_saves = self._run_options.keys() & {"save_every", "save_minutes"}
        if self.save_top_k == 0 and not (self._saves_last or has_own_saves):
            self._run_options.setdefault("save_last", False)
        # An epoch may take days, so a user who names no interval also gets the run's own.
        if any(options.get(name) is not None for name in _TRIGGERS) or self.save_top_k == 0:
            self._run_options.setdefault("save_minutes", "never")
        self._feed: Feed | None = None
        self._data: _TrainingData | None = None

    # Starting and ending

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        self._data, self._exit = None, ExitStack()
        # These are the only places where Lightning shows a data loader and a checkpoint's path.
        strategy.process_dataloader = functools.partial(self._process, trainer)
        strategy.load_checkpoint = functools.partial(self._load_weights, trainer)
        strategy.batch_to_device = functools.partial(bridge.batch_to_device, strategy)
        if stage == "fit" and not trainer.fast_dev_run:
            bridge.check(trainer, ModelCheckpoint)

    def _process(self, trainer: Any, data: Any) -> Any:
        loader = _steps.unwrap(data)
        if loader is not None:
            ranks = trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
            _steps.place(loader, ranks["num_replicas"], ranks["rank"])
        if not trainer.training:
            if self._data and loader is self._data.loader:
                raise InvalidError("evaluating would move the training Loader; make one of its own")
            return loader or type(trainer.strategy).process_dataloader(trainer.strategy, data)
        if loader is None or self._data is not None:
            raise InvalidError(
                "the training data must be one shardmill.Loader, which can mix several datasets"
            )
        if trainer.fast_dev_run:
            # It must leave nothing behind, so it has no run.
            batches = map(loader.batch_at, range(1, int(trainer.fast_dev_run) + 1))
            parts = trainer.accumulate_grad_batches
            return [part for batch in batches for part in _steps.split(loader, batch, parts)]
        self._data = _TrainingData(self, trainer, loader)
        return self._data

    def on_fit_start(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        if trainer.fast_dev_run:
            return
        loop = trainer.fit_loop
        loop.setup_data()
        loop.on_run_end = functools.partial(self._on_run_end, loop)
        if (data := self._data) is None:
            raise InvalidError("fit has no training batches")
        epoch = bridge.steps_per_epoch(trainer)
        data.check_length(epoch)
        options = self._options(data.total_steps(epoch))
        self.run = run = Run(
            str(self.dirpath), bridge.training_state(trainer, data.loader), **options
        )
        self._exit.enter_context(run)
        self._requeue = bridge.Requeue(trainer, self._exit)
        cut = functools.partial(_steps.split, data.loader, parts=data.parts)
        self._feed = Feed(run, cut, int(os.environ.get("PL_GLOBAL_SEED", 0)))
        bridge.move_to(trainer, run.step, is_in_epoch=False)
        self._last_global_step_saved = trainer.global_step
        if data.total_steps(epoch) != options["steps"]:
            raise InvalidError(
                "max_epochs cannot be honoured, since the Loader has changed in mid-run; give "
                f"max_steps={data.total_steps(epoch)}"
            )

    def _options(self, steps: int | None) -> dict[str, Any]:
        derived: dict[str, tuple[str, Any]] = {"steps": ("max_steps", steps)}
        if self.monitor is not None and self.save_top_k != 0:
            derived["keep_best"] = "save_top_k", max(self.save_top_k, 1)
            derived["best_metric"] = "monitor", f"validation/{self.monitor}"
            derived["best_mode"] = "mode", self.mode
        defaults = {} if self.save_top_k == -1 else {"keep_last": 1}
        return defaults | merge_options(self._run_options, derived)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self._feed:
            # Lightning's handler of SIGTERM ends the job unsaved. This puts the run's back.
            trainer._signal_connector.teardown()

    def _on_run_end(self, loop: Any) -> None:
        """The last save comes before any `on_train_end`, which may change the weights for use."""
        self._end(None)
        type(loop).on_run_end(loop)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end(None)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if self._feed:
            trainer._signal_connector.teardown()
        self._end(exception)

    def _end(self, error: BaseException | None) -> None:
        if self._feed is None:
            return
        run, self._feed, self._data = self._feed.run, None, None
        self._exit.__exit__(None if error is None else type(error), error, None)
        if error is None and run.step:
            self.last_model_path = f"{run.checkpoints}@{run.step}"
            if self.monitor is None:
                self.best_model_path = self.last_model_path

    # A step

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """A precision such as "16-true" has cast the count, which rounds it or overflows."""
        count = batch.get("mean_loss_tokens") if isinstance(batch, dict) else None
        if self._feed and count is not None and count.itemsize < 4:
            exact = self._feed.micro_batches[0]["mean_loss_tokens"]
            batch["mean_loss_tokens"] = exact.to(count.device, non_blocking=not count.is_cpu)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if self._feed and self._data:
            self._feed.add(outputs.get("loss") if isinstance(outputs, Mapping) else None)
            if not self._data.end_micro_batch():
                return
            self._feed.record(None, self._data.lr)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._feed:
            self._validation = ExitStack()
            self._figures = self._validation.enter_context(self._feed.validation())

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._feed:
            # The run ranks steps by the monitored figure, so it gets that only when one is due.
            logged = trainer._results.metrics(False)["callback"] if trainer._results else {}
            self._figures.update({name: it for name, it in logged.items() if name != self.monitor})
            self._validation.close()
        super().on_validation_end(trainer, pl_module)

    # Checkpoints

    def _save_topk_checkpoint(self, trainer: pl.Trainer, monitor_candidates: Any) -> None:
        """Lightning calls this whenever a checkpoint is due."""
        if self._feed is None or self._data is None:
            return
        if self.monitor is not None and self.monitor in monitor_candidates:
            if self._data.pending:
                raise InvalidError(
                    f"{self.monitor} was measured in the middle of an optimizer step; make "
                    "val_check_interval a multiple of accumulate_grad_batches"
                )
            # Without `sync_dist` the ranks differ. The run goes by rank 0, and would otherwise
            # prune a checkpoint that Lightning still takes for the best.
            own = monitor_candidates[self.monitor]
            figure = own.new_tensor(trainer.strategy.broadcast(own.item()))
            monitor_candidates[self.monitor] = figure
            with self._feed.validation() as figures:
                figures[self.monitor] = figure
        super()._save_topk_checkpoint(trainer, monitor_candidates)
        if self._saves_last:
            self._save_checkpoint(trainer, "")

    def _get_metric_interpolated_filepath_name(self, *others: Any, **keywords: Any) -> str:
        assert self.run is not None
        return f"{self.run.checkpoints}@{self.run.step}"

    def _save_checkpoint(self, trainer: pl.Trainer, filepath: str) -> None:
        assert self._feed is not None
        self._feed.save()
        self._last_global_step_saved = trainer.global_step
        self.last_model_path = self._get_metric_interpolated_filepath_name()

    def _should_remove_checkpoint(self, *others: Any, **keywords: Any) -> bool:
        """The run prunes its store, once a newer checkpoint is durable."""
        return False

    def _find_last_checkpoints(self, trainer: pl.Trainer) -> set[str]:
        """`fit` needs no path to resume."""
        if trainer.state.fn != "fit":
            raise InvalidError(
                'ckpt_path="last" needs a file; pass the callback\'s last_model_path'
            )
        return set()

    def _load_weights(self, trainer: Any, path: Any, *others: Any, **keywords: Any) -> Any:
        """Lets `validate`, `test` and `predict` take `ckpt_path="best"`, or any `STORE@STEP`."""
        if trainer.state.fn == "fit":
            raise InvalidError(
                "ckpt_path cannot be honoured: a run resumes by itself; to start from another, "
                "give init_from in run_options, or load the weights before fit"
            )
        store, step = split_reference(path)
        if step is None:
            strategy = trainer.strategy
            return type(strategy).load_checkpoint(strategy, path, *others, **keywords)
        with Checkpointer(store, **reading_options(self._run_options)) as checkpoints:
            return bridge.load_weights(trainer, checkpoints, step)


class _TrainingData:
    """The micro-batches of a run's steps. Lightning ends an epoch after `len` of them."""

    def __init__(self, callback: ModelCheckpoint, trainer: Any, loader: Loader) -> None:
        self._callback, self._trainer, self.loader = callback, trainer, loader
        self.parts: int = trainer.accumulate_grad_batches
        _steps.check_parts(loader, self.parts, "accumulate_grad_batches")
        self._length: int = _steps.steps_per_epoch(loader) * self.parts
        #: What is left of the step under way, and that step's learning rate.
        self.pending: deque[Batch] = deque()
        self.lr: Any = None
        self._should_stop = False
        self._max_steps = trainer.max_steps
        last, is_automatic = loader.last_step, trainer.lightning_module.automatic_optimization
        if last is not None and is_automatic and not 0 <= trainer.max_steps <= last:
            # A schedule may take its length from `estimated_stepping_batches`.
            trainer.fit_loop.epoch_loop.max_steps = last

    def total_steps(self, steps_per_epoch: int) -> int | None:
        """The step at which the run ends, if that is known."""
        trainer = self._trainer
        limits = [
            self.loader.last_step,
            # Under manual optimization, Lightning counts each optimizer's steps.
            self._max_steps if trainer.lightning_module.automatic_optimization else None,
            trainer.max_epochs * steps_per_epoch,
        ]
        return min((it for it in limits if it is not None and it >= 0), default=None)

    def check_length(self, steps_per_epoch: int) -> None:
        """Refuses a loader that ends before the trainer's limits. Lightning would repeat it."""
        last, epochs = self.loader.last_step, self._trainer.max_epochs
        if last is None or not self._trainer.lightning_module.automatic_optimization:
            return
        why = f"the Loader ends at step {last}; give it no epochs"
        # Lightning puts in 1000 epochs where there is no limit at all.
        has_epochs = epochs >= 0 and (epochs != 1000 or self._max_steps >= 0)
        covered = max(self.loader._options["epochs"], -(-last // steps_per_epoch))
        if not (0 <= self._max_steps <= last or (has_epochs and epochs <= covered)):
            if self._max_steps >= 0:
                raise refusal("max_steps", why)
            if has_epochs:
                raise refusal("max_epochs", why)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> "_TrainingData":
        return self

    def __next__(self) -> Batch:
        trainer, feed = self._trainer, self._callback._feed
        if feed is None:
            raise InvalidError("only fit can take a run's batches; give a Tuner its own Trainer")
        if trainer.accumulate_grad_batches != self.parts:
            raise InvalidError(
                "accumulate_grad_batches cannot change during a run; to grow the batch, give the "
                "Loader a ramp as global_batch_size"
            )
        if not self.pending:
            if not feed.begin():
                if feed.run.state == "stopped":
                    self._callback._requeue.submit_if_asked()
                    raise SIGTERMException
                trainer.fit_loop.epoch_loop.max_steps = trainer.global_step
                raise StopIteration
            self.pending.extend(feed.micro_batches)
            self.lr = (
                trainer.optimizers[0].param_groups[0].get("lr") if trainer.optimizers else None
            )
            bridge.move_to(trainer, feed.run.step - 1, is_in_epoch=True)
        return self.pending.popleft()

    def end_micro_batch(self) -> bool:
        """Whether it was the step's last. A stop is put off until then, so that it can save."""
        self._should_stop |= self._trainer.should_stop
        self._trainer.should_stop = self._should_stop and not self.pending
        self._should_stop &= bool(self.pending)
        return not self.pending
