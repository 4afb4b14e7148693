"""The transformers `Trainer` and TRL's `SFTTrainer`, on a `Loader` and under a `Run`.

`docs/integrations/transformers.md` is the manual.
"""

# ruff: noqa: E402

from .._versions import require

require("transformers", least="5.27", tested="5.27", extra="transformers")
require("accelerate", least="1.16", tested="1.16", extra="transformers")

import functools
import json
import logging
import numbers
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_callback import ExportableState

from .._batch import NO_LOSS, Batch
from .._checkpoint import Checkpointer
from .._errors import InvalidError
from .._loader import Loader
from .._run import Run
from . import _steps, _trainer_inputs
from . import _training_arguments as arguments
from ._feed import Feed
from ._settings import reading_options, refusal
from ._state import FromFirstRank
from ._trainer_inputs import Batches, Evaluation

__all__ = ["Trainer", "TrainerMixin"]

# The fields of a `TrainerState` that come from training, and not from this job's arguments.
_PROGRESS = ("num_input_tokens_seen", "log_history", "best_metric", "best_global_step")
_TIMINGS = ("epoch", "_runtime", "_per_second", "_preparation_time")

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Makes a subclass of the transformers `Trainer` train on a `Loader`, under a `Run`.

    It comes first among the bases: `class SFTTrainer(TrainerMixin, trl.SFTTrainer)`.
    `args.output_dir` is the run's folder or URL, and `train` resumes from it by itself.

    The loss is the mean over the whole step's targets. The model, or `compute_loss`, gives a
    micro-batch's mean, and `num_items_in_batch` is None. With `compute_loss_func` or
    `loss_is_scaled_for_ga = True`, divide by that count, as in the stock trainer.

    The inputs are those of `model_inputs`, with `labels` and `shift_labels`. Label smoothing,
    `compute_loss_func` and prompt tuning can use only `labels`, which lack each row's last
    target. A model that does not shift its labels, such as T5, gets the targets as `labels`.
    Python's, numpy's and torch's generators are seeded at each step from `seed`, the step and
    the rank.

    `document_masks` is turned on where `packing="auto"` packs data with loss masks. `SFTTrainer`
    also turns it on for "whole" and "best_fit", and under `packing=True` unless
    `packing_strategy` is "wrapped".

    Args:
        train_dataset: A `Loader`. Each of its steps is one optimizer step.
        eval_dataset: What the trainer takes anyway, or a finite `Loader`, or a dict of either.
        run_options: Further arguments of the `Run`, such as `mirrors` or `local_dir`.

    Settings that are honoured:
        max_steps, num_train_epochs: An epoch has the steps that read a source once. A loader with
            `epochs` decides the end itself.
        save_strategy, save_steps: The last step is saved too, except under "no", with which a
            restart trains again. A signal, a `STOP` file or `time_limit` saves even then.
        save_total_limit: It is the run's `keep_last`. The best checkpoint is kept besides.
        load_best_model_at_end, metric_for_best_model, greater_is_better: Each new best is saved at
            once. The metric alone does that only with `save_total_limit`, or where each evaluation
            is saved anyway. `state.best_model_checkpoint` is `STORE@STEP`.
        restore_callback_states_from_checkpoint, average_tokens_across_devices: These work as in the
            stock trainer, and so do the settings for logging and evaluation.
        enable_jit_checkpoint: It is always in effect.
        dataloader_num_workers, remove_unused_columns, dataset_num_proc: These and a `DataLoader`'s
            other settings apply only to an evaluation dataset that is not a `Loader`.

    Settings that are errors:
        If they contradict the loader: the batch size, `max_steps`, `num_train_epochs`, `data_seed`,
            `train_sampling_strategy`, `dataloader_drop_last`, `max_length`, `pad_to_multiple_of`,
            `packing`, `shuffle_dataset`, `assistant_only_loss` and `completion_only_loss`.
        Because they belong to `ingest`: `chat_template_path`, `dataset_text_field`, `eos_token` and
            `formatting_func`.
        Because the loader makes the batches: a `data_collator` that changes rows,
            `auto_find_batch_size`, `ignore_data_skip`, `label_names`, `padding_free`,
            `truncation_mode`, `split_batches`, `dispatch_batches` and
            `include_num_input_tokens_seen="non_padding"`.
        Because the run makes the checkpoints: `save_only_model`, `save_on_each_node`,
            `resume_from_checkpoint` as a path or as False on a run that has begun,
            `hyperparameter_search` and `push_to_hub`.
        Because they are not supported: context and sequence parallelism, several GPUs in one
            process, and under TRL a model that needs a full mask for packed rows.
    """

    #: The run, from the start of `train` on. Its `state` tells whether it has finished.
    run: Run | None = None
    current_gradient_accumulation_steps: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        run_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        if args is None:
            raise InvalidError("give the trainer `args`, whose output_dir is the run's folder")
        self._location, self._run_options = args.output_dir, dict(run_options or {})
        self._feed: Feed | None = None
        self._evaluated: torch.Tensor | None = None
        loader = _steps.unwrap(train_dataset)
        if loader is None and train_dataset is not None:
            kind = type(train_dataset).__name__
            raise InvalidError(f"train_dataset must be a shardmill.Loader, not a {kind}")
        if loader is not None:
            arguments.check_collator(data_collator)
            if keywords.get("formatting_func"):
                raise refusal("formatting_func", "the Loader's data is tokenized already")
            args, train_dataset = arguments.adapt(args, loader), loader
            if hasattr(super(), "_prepare_dataset"):
                require("trl", least="1.21", tested="1.21", extra="trl")
                train_dataset = self._stand_in = _stand_in(loader)
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, *others, **keywords
        )
        self.train_dataset: Any = loader
        if loader is not None:
            self._take(loader)
        self.callback_handler.callbacks.insert(0, _StepEnd(self))

    def _take(self, loader: Loader) -> None:
        """Fits a loader for training or evaluation to the trainer."""
        if self.get_cp_size() * self.get_sp_size() * loader._options["context_size"] > 1:
            why = "context and sequence parallelism have not been fitted to the Loader"
            raise refusal("parallelism_config", why)
        _steps.check_joined(loader, self.args.world_size, "use_cpu=True")
        _steps.place(loader, self.args.world_size // self.get_tp_size())
        arguments.keep_documents_apart(self.args, loader)

    # TRL tokenizes and inspects each dataset that it is given.

    def _prepare_dataset(self, dataset: Any, *others: Any, **keywords: Any) -> Any:
        if isinstance(dataset, Loader) or dataset is self._stand_in:
            return dataset
        return super()._prepare_dataset(dataset, *others, **keywords)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], collator: Any) -> None:
        ordinary = {name: it for name, it in datasets.items() if not isinstance(it, Loader)}
        super()._reject_skip_prepare_without_labels(ordinary, collator)

    # Starting and ending

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **keywords: Any
    ) -> Any:
        """Trains from the run's latest checkpoint, or from the start if it has none.

        Raises:
            SystemExit: A signal, a `STOP` file or `time_limit` has stopped the run, which is saved.
        """
        if self.train_dataset is None:
            raise InvalidError("training needs a shardmill.Loader as train_dataset")
        if trial is not None:
            raise refusal("hyperparameter_search", "each trial needs a run of its own")
        if not isinstance(resume_from_checkpoint, bool | None):
            why = "a run resumes by itself; to start from another, give init_from in run_options"
            raise refusal("resume_from_checkpoint", why)
        self._resume = resume_from_checkpoint
        with ExitStack() as self._exit:
            return super().train(None, None, *others, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The run ends the training and `_StepEnd` each epoch, so the trainer's loops never do."""
        steps = arguments.total_steps(args, self.train_dataset)
        self._steps_per_epoch = _steps.steps_per_epoch(self.train_dataset)
        size, endless = self.get_total_train_batch_size(args), sys.maxsize
        batches = endless * args.gradient_accumulation_steps
        return endless, endless, self._steps_per_epoch * size, steps * size, size, batches, steps

    def _prepare_for_training(self, max_steps: int, *others: Any, **keywords: Any) -> Any:
        prepared = super()._prepare_for_training(max_steps, *others, **keywords)
        self.state.num_train_epochs = -(-max_steps // self._steps_per_epoch)
        self._unlogged: tuple[float, int] | None = None
        self._is_interrupted = False
        self._saved_recipe: dict[str, Any] = {}
        options = arguments.run_options(self.args, max_steps, self._run_options)
        self.run = run = Run(self._location, self._training_state(), **options)
        self._exit.enter_context(run)
        self._feed = Feed(run, self._cut, self.args.seed)
        self._check_resume(run, max_steps)
        if run.step and self.is_world_process_zero():
            logging.getLogger("shardmill").warning("%s resumes at step %d", run.location, run.step)
        self._move_to(run.step)
        return prepared

    def _check_resume(self, run: Run, max_steps: int) -> None:
        if self._resume is False and run.step:
            why = f"{run.location} is at step {run.step}; to start over, give another output_dir"
            raise refusal("resume_from_checkpoint=False", why)
        if self._resume is None:
            arguments.check_recipe(self.args, self._saved_recipe, run.location)
        folder = self.args.output_dir
        if self._resume and not run.step and transformers.trainer_utils.sort_checkpoints(folder):
            why = f"{folder} has only the stock Trainer's checkpoints; use from_pretrained on one"
            raise refusal("resume_from_checkpoint", why)
        if (steps := arguments.total_steps(self.args, self.train_dataset)) != max_steps:
            why = f"the Loader has changed in mid-run; give max_steps={steps}"
            raise refusal("num_train_epochs", why)

    def _finalize_training(self, *others: Any, **keywords: Any) -> Any:
        self._exit.close()
        self._note_best()
        if self._is_interrupted:
            self._exit_unfinished()
        return super()._finalize_training(*others, **keywords)

    def _exit_unfinished(self) -> None:
        """Neither `on_train_end` nor the rest of the script may take the model for trained."""
        self.is_in_train = False
        if self.neftune_noise_alpha is not None:
            self.neftune_hook_handle.remove()
        if self.run and self.is_world_process_zero():
            message = "%s has stopped at step %d of %d; start the job again to go on"
            logging.getLogger("shardmill").warning(
                message, self.run.location, self.run.step, self.state.max_steps
            )
        raise SystemExit

    # A step

    def get_train_dataloader(self) -> Any:
        """The inputs to come, to look at. Iterating over them does not move the loader."""
        loader, args = self.train_dataset, self.args

        def preview() -> Iterator[dict[str, Any]]:
            for step in range(loader.step + 1, len(loader) + 1):
                batch = _trainer_inputs.trim(self, loader.batch_at(step))
                parts = args.gradient_accumulation_steps
                for part in _steps.split(loader, batch, parts, across_ranks=False):
                    yield _trainer_inputs.inputs(self, part)

        return Batches(_steps.steps_per_epoch(loader) * args.gradient_accumulation_steps, preview)

    def _cut(self, batch: Batch) -> list[Batch]:
        return _steps.split(
            self.train_dataset,
            _trainer_inputs.trim(self, batch),
            self.args.gradient_accumulation_steps,
            across_ranks=self.args.average_tokens_across_devices,
        )

    def _begin_step(self) -> bool:
        """Ends the last step and begins the next, or else stops the trainer."""
        assert self._feed is not None
        run, has_step = self._feed.run, self._feed.begin()
        self._note_best()
        if self._unlogged:
            (loss, self._globalstep_last_logged), self._unlogged = self._unlogged, None
            self._tr_loss.fill_(loss)
            # The mean loss that `train` returns is that of this call's steps.
            self._total_loss_scalar -= loss
        if has_step:
            # Steps that a rewind has skipped keep their numbers, and have no loss to log.
            self._globalstep_last_logged += run.step - 1 - self.state.global_step
            self._move_to(run.step - 1)
        self._is_interrupted = run.state == "stopped"
        self.control.should_training_stop = not has_step
        return has_step

    def _move_to(self, step: int) -> None:
        self.state.global_step, self.state.epoch = step, step / self._steps_per_epoch

    def _run_epoch(self, *others: Any, **keywords: Any) -> None:
        if self._begin_step():
            super()._run_epoch(*others, **keywords)
            # A callback may have stopped the trainer early. Otherwise that is for the run to say,
            # which may yet rewind the last step.
            is_last = self.state.global_step >= self.state.max_steps
            if is_last or not self.control.should_training_stop:
                self._begin_step()

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """The micro-batches of the run's next step."""
        if not self._begin_step():
            return [], None
        assert self._feed is not None
        parts = self._feed.micro_batches
        if self._scales_own_loss():
            labels = [_trainer_inputs.labels(self, part) for part in parts]
            make = functools.partial(_trainer_inputs.inputs, self)
            count = self._get_num_items_in_batch(labels, device)
            return Batches(len(parts), lambda: map(make, parts)), count
        return Batches(len(parts), lambda: self._weighted(parts)), None

    @functools.cached_property
    def _leaves_labels_unshifted(self) -> bool:
        return _trainer_inputs.leaves_labels_unshifted(self)

    def _scales_own_loss(self) -> bool:
        """Whether the user's loss wants `num_items_in_batch`, to divide by that."""
        return bool(self.loss_is_scaled_for_ga) or self.compute_loss_func is not None

    def _weighted(self, parts: list[Batch]) -> Iterator[dict[str, Any]]:
        """Weighs each micro-batch's mean loss by its share of the step's targets.

        The trainer's own way, `num_items_in_batch`, is wrong for a model or a `compute_loss` that
        ignores it, and counts a router's auxiliary loss once for each micro-batch and rank.
        """
        for part in parts:
            # The counts stay tensors, since reading one from a GPU would wait for the last step.
            count, step = part["loss_tokens"], part["mean_loss_tokens"] * len(parts)
            # `training_step` divides the loss by this, which is infinite without targets.
            self.current_gradient_accumulation_steps = step / count
            # A mean over nothing is NaN, even at a weight of 0.
            targets = part["targets"].clone()
            targets[0, 0] = torch.where(count > 0, targets[0, 0], part["input_ids"][0, 0])
            part = part | {"targets": targets}
            yield _trainer_inputs.inputs(self, part)

    def training_step(self, *others: Any, **keywords: Any) -> Any:
        loss = super().training_step(*others, **keywords)
        if self._feed:
            self._feed.add(loss)
        return loss

    def _end_step(self) -> None:
        """Comes before any other callback hears of the step's end."""
        self._move_to(self.state.global_step)
        if self.state.global_step % self._steps_per_epoch == 0:
            self.control.should_epoch_stop = True
        if self.args.world_size > 1:
            # Any step may be saved, and a checkpoint holds one sum of the losses not yet logged.
            self._tr_loss.copy_(self.accelerator.reduce(self._tr_loss, "mean"))

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, *others: Any, **keywords: Any
    ) -> None:
        assert self._feed is not None
        if self._feed.run.state == "running":
            self._feed.record(grad_norm, keywords.get("learning_rate"))
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, *others, **keywords)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self._evaluation(data) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._evaluation(test_dataset) or super().get_test_dataloader(test_dataset)

    def _evaluation(self, data: Any) -> Evaluation | None:
        if (loader := _steps.unwrap(data)) is None:
            return None
        if loader is self.train_dataset:
            raise InvalidError("evaluating would move the training Loader; make one of its own")
        self._take(loader)
        return Evaluation(self, loader)

    def _evaluate(self, *others: Any, **keywords: Any) -> Any:
        assert self._feed is not None
        with self._feed.validation() as figures:
            metrics = super()._evaluate(*others, **keywords)
            for name, value in metrics.items():
                if isinstance(value, numbers.Real) and not name.endswith(_TIMINGS):
                    figures[name] = value
        return metrics

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """A loader's loss is the mean over its targets, however they fall among the batches."""
        is_weighted = isinstance(dataloader, Evaluation) and not self._scales_own_loss()
        totals = self._evaluated = torch.zeros(2, device=self.args.device) if is_weighted else None
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._evaluated = None
        if totals is not None:
            loss, count = self.accelerator.reduce(totals, "sum")
            output.metrics[f"{metric_key_prefix}_loss"] = float(loss / count)
        return output

    def prediction_step(self, model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
        if self._evaluated is None:
            return super().prediction_step(model, inputs, *others, **keywords)
        count = (inputs.get("shift_labels", inputs["labels"]) != NO_LOSS).sum()
        loss, *rest = super().prediction_step(model, inputs, *others, **keywords)
        self._evaluated += torch.stack([torch.where(count > 0, loss.float() * count, 0), count])
        return loss, *rest

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if self._evaluated is not None:
            return None
        return super()._get_num_items_in_batch(batch_samples, device)

    # Checkpoints

    def _training_state(self) -> dict[str, Any]:
        state = {"model": self.model_wrapped, "optimizer": self.optimizer}
        state |= {"schedule": self.lr_scheduler, "loader": self.train_dataset}
        state |= {"scaler": self.accelerator.scaler} if self.accelerator.scaler else {}
        if self.is_deepspeed_enabled:
            # The engine holds the optimizer.
            del state["optimizer"]
        return state | {"trainer": FromFirstRank(self._progress, self._restore)}

    def _progress(self) -> str:
        """The trainer's own state, as JSON, like its `trainer_state.json`."""
        callbacks: list[Any] = [
            it for it in self.callback_handler.callbacks if isinstance(it, ExportableState)
        ]
        exported = transformers.TrainerState(stateful_callbacks=callbacks).stateful_callbacks
        progress = {name: getattr(self.state, name) for name in _PROGRESS} | {
            "global_step": self.state.global_step,
            "total_flos": self.state.total_flos + self.current_flos * self.args.world_size,
            "stateful_callbacks": exported,
            "unlogged": [float(self._tr_loss), self._globalstep_last_logged],
            "recipe": arguments.recipe(self.args),
            "trl_tokens": getattr(self, "_total_train_tokens", None),
        }
        return json.dumps(progress, default=float)

    def _restore(self, text: str) -> None:
        progress = json.loads(text)
        for name in (*_PROGRESS, "global_step", "total_flos", "stateful_callbacks"):
            setattr(self.state, name, progress[name])
        # The trainer resets its sums between the load and the first step.
        self._unlogged, self.current_flos = tuple(progress["unlogged"]), 0
        self._saved_recipe = progress["recipe"]
        if progress["trl_tokens"] is not None:
            self._total_train_tokens = progress["trl_tokens"]
        self._load_callback_state()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        assert self._feed is not None
        self._feed.save()

    def _get_output_dir(self, trial: Any) -> str:
        """Where the trainer looks for folders of its own to delete. There are none here."""
        return f"{self.args.output_dir}/checkpoints"

    def _note_best(self) -> None:
        if self.run and (best := self.run.best):
            self.state.best_model_checkpoint = f"{self.run.checkpoints}@{best[0][0]}"

    def _load_best_model(self) -> None:
        if self.run:
            options = reading_options(self._run_options)
            with Checkpointer(self.run.checkpoints, **options) as checkpoints:
                checkpoints.load({"model": self.model_wrapped}, self.run.best[0][0], prefix="model")

    def save_model(self, output_dir: Any = None, *others: Any, **keywords: Any) -> None:
        """As the trainer's own, which can write only to a local folder."""
        if arguments.is_url(place := self._location if output_dir is None else output_dir):
            raise InvalidError(
                f"save_model cannot write to {place}; give it a folder, or use `shardmill ckpt "
                "export` on the run's checkpoints"
            )
        super().save_model(output_dir, *others, **keywords)

    def push_to_hub(self, *others: Any, **keywords: Any) -> Any:
        """Refused, since it uploads all of `output_dir`, with each checkpoint and the ledger."""
        raise refusal("push_to_hub", arguments.UNSUPPORTED["push_to_hub"])


class Trainer(TrainerMixin, transformers.Trainer):
    """The transformers `Trainer`, with a `Loader` as its `train_dataset`. See `TrainerMixin`."""


class _StepEnd(transformers.TrainerCallback):
    def __init__(self, trainer: TrainerMixin) -> None:
        self._trainer = trainer

    def on_step_end(self, *others: Any, **keywords: Any) -> None:
        self._trainer._end_step()


def _stand_in(loader: Loader) -> Any:
    """A dataset for TRL's checks. From a conversation it learns to stop at the end of a turn."""
    import datasets

    row: dict[str, Any] = {"input_ids": [0], "labels": [0]}
    if arguments.has_loss_masks(loader):
        row["messages"] = [{"role": "user", "content": ""}]
    return datasets.Dataset.from_list([row])
