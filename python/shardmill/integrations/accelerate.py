"""An `Accelerator` that prepares a `Loader`, and saves its state with a `Checkpointer`.

`docs/integrations/accelerate.md` is the manual.
"""

# ruff: noqa: E402

from .._versions import require

require("accelerate", least="1.16", tested="1.16", extra="accelerate")

import copy
import math
import os
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import numpy as np
import torch
from accelerate.scheduler import AcceleratedScheduler

from .._batch import Batch
from .._checkpoint import Checkpointer, PerRank, registry
from .._errors import InvalidError
from .._loader import Loader
from .._locations import Location, as_text
from . import _steps
from ._settings import refusal, split_reference
from ._state import FromFirstRank, numbered

__all__ = ["Accelerator", "PreparedLoader"]

# How well a loader is made for training.
_IN_ORDER, _SHUFFLES, _REPEATS, _ENDLESS = range(4)


class PreparedLoader:
    """A loader's batches on the accelerator's device. A loop over it is one epoch.

    For training, each of the loader's steps comes as `gradient_accumulation_steps` micro-batches,
    and a loop goes on from where the last one, or a load, has left off. For evaluation, each loop
    is a whole pass.
    """

    def __init__(self, loader: Loader, accelerator: Any, *, is_training: bool) -> None:
        self.loader, self.is_training, self._accelerator = loader, is_training, accelerator
        self._parts: int = accelerator.gradient_accumulation_steps if is_training else 1
        _steps.check_parts(loader, self._parts, "gradient_accumulation_steps")
        if not is_training:
            _steps.check_finite(loader)
        self._steps = _steps.steps_per_epoch(loader) if is_training else len(loader)
        self._pending: deque[Batch] = deque()

    def __len__(self) -> int:
        return self._steps * self._parts

    @property
    def position(self) -> int:
        """How many of this epoch's micro-batches have been delivered."""
        return (self.loader.step * self._parts - len(self._pending)) % len(self)

    def __iter__(self) -> Iterator[Batch]:
        if not self.is_training:
            self.loader.seek(1)
        # This warns if a loop begins after the loader's last step.
        batches = iter(self.loader)
        epoch = (self.loader.step - bool(self._pending)) // self._steps
        while self._pending or self.loader.step // self._steps == epoch:
            if self.is_training and self._accelerator.gradient_accumulation_steps != self._parts:
                raise InvalidError("gradient_accumulation_steps cannot change after prepare")
            if not self._pending:
                if (batch := next(batches, None)) is None:
                    return
                self._pending.extend(self.split(batch))
            yield self._pending.popleft()

    def split(self, batch: Batch) -> list[Batch]:
        """The micro-batches of one of the loader's batches, such as a `Run` gives."""
        parts = _steps.split(self.loader, batch, self._parts)
        if not self._accelerator.device_placement:
            return parts
        device = self._accelerator.device
        return [_steps.to_device(part, device) for part in parts]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """accelerate's own, but `prepare` takes loaders, and `save_state` is asynchronous.

    Args:
        checkpoint_options: Further arguments of the `Checkpointer`, such as `keep_last`.

    Settings that are honoured:
        automatic_checkpoint_naming, total_limit: The store is `project_dir/checkpoints`, and the
            limit is its `keep_last`.
        split_batches: It applies to schedulers. A loader's batch is always the global one.

    These are errors: `dispatch_batches`, a `data_seed` other than the loader's, a `DataLoader`
    around a loader with a `batch_size` or a `collate_fn`, `save_on_each_node`, hooks on saving
    and loading, context and sequence parallelism, Megatron-LM and XLA.
    """

    def __init__(
        self, *others: Any, checkpoint_options: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        super().__init__(*others, **keywords)
        self._checkpoint_options = dict(checkpoint_options or {})
        self._training: PreparedLoader | None = None
        self._fresh_schedules: dict[Any, Any] = {}
        #: The store that was saved to or loaded from last.
        self.checkpoints: Checkpointer | None = None

    def prepare(self, *objects: Any, **keywords: Any) -> Any:
        """As accelerate's. One `Loader` is for training, and any other for evaluation.

        That for training is the one with several epochs or no end, or else the first.

        If their `epochs` and `shuffle` leave that open, it is an error: use
        `prepare_data_loader(loader, evaluation=True)`. A loader for evaluation must be finite.
        """
        order = sorted(range(len(objects)), key=lambda at: _fitness(objects[at]) < _REPEATS)
        loaders = {at: self._prepare_loader(objects[at]) for at in order}
        prepared = super().prepare(
            *[loaders[at] or it for at, it in enumerate(objects)], **keywords
        )
        self._note_schedules()
        return prepared

    def prepare_data_loader(
        self, data_loader: Any, *others: Any, evaluation: bool = False, **keywords: Any
    ) -> Any:
        """As accelerate's. With `evaluation`, a `Loader` is never taken for that of training."""
        prepared = self._prepare_loader(data_loader, evaluation)
        return prepared or super().prepare_data_loader(data_loader, *others, **keywords)

    def _prepare_loader(self, data: Any, evaluation: bool = False) -> PreparedLoader | None:
        if (loader := _steps.unwrap(data)) is None:
            return None
        if self._training and loader is self._training.loader:
            if evaluation:
                raise InvalidError("evaluating would move the training Loader; make one of its own")
            return self._training
        if (
            self._training
            and not evaluation
            and _fitness(loader) >= _fitness(self._training.loader)
        ):
            raise InvalidError(
                "an earlier Loader has been prepared for training, but this one is no less likely "
                "to be meant for that; give each that is for evaluation to "
                "accelerator.prepare_data_loader(loader, evaluation=True)"
            )
        if self.dispatch_batches:
            raise refusal("dispatch_batches", "each rank's Loader reads that rank's rows")
        if self.dataloader_config.data_seed not in (None, loader._options["seed"]):
            raise refusal("data_seed", "give the Loader the same seed")
        config = self.parallelism_config
        if config and config.cp_size * config.sp_size > 1:
            why = "context and sequence parallelism have not been fitted to the Loader"
            raise refusal("parallelism_config", why)
        _steps.check_joined(loader, self.num_processes, "cpu=True")
        _steps.place(loader, self.num_processes // (config.tp_size if config else 1))
        if evaluation or self._training:
            return PreparedLoader(loader, self, is_training=False)
        prepared = self._training = PreparedLoader(loader, self, is_training=True)
        plugin, name = self.state.deepspeed_plugin, "train_micro_batch_size_per_gpu"
        if plugin and plugin.is_auto(name):
            # accelerate can take this only from a DataLoader.
            parts = self.gradient_accumulation_steps * loader._options["world_size"]
            plugin.deepspeed_config[name] = max(_steps.batch_sizes(loader)) // parts
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        self._note_schedules()
        return prepared

    def _note_schedules(self) -> None:
        """Keeps each new schedule as it is before its first step, for `_rescale`."""
        for schedule in self._schedulers:
            # DeepSpeed's engine holds a scheduler of any other type.
            if type(schedule) is AcceleratedScheduler and schedule not in self._fresh_schedules:
                groups = schedule.scheduler.optimizer.param_groups
                settings = [{key: it[key] for key in it.keys() - {"params"}} for it in groups]
                self._fresh_schedules[schedule] = copy.deepcopy((schedule.state_dict(), settings))
                if self._training:
                    _check_length(schedule, self._training, self.num_processes)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A prepared loader is where its checkpoint was already, so nothing is skipped twice.

        A count other than the loader's own is an error.
        """
        if not isinstance(dataloader, PreparedLoader):
            return super().skip_first_batches(dataloader, num_batches)
        if num_batches != dataloader.position:
            why = f"the Loader has resumed after {dataloader.position} of this epoch's batches"
            raise refusal(f"skip_first_batches({num_batches})", f"{why}; leave the call out")
        return dataloader

    def training_state(self) -> dict[str, Any]:
        """All that has been prepared or registered, as a state for a `Checkpointer` or a `Run`."""
        if self.distributed_type in ("MEGATRON_LM", "XLA"):
            raise refusal(f"distributed_type={self.distributed_type.value}", "it is unsupported")
        # An engine holds its optimizer.
        is_deepspeed = self.distributed_type == "DEEPSPEED"
        stateful = [it for it in self._dataloaders if getattr(it, "use_stateful_dataloader", False)]
        return {
            **numbered("model", self._models),
            **numbered("optimizer", [] if is_deepspeed else self._optimizers),
            **numbered("schedule", self._fresh_schedules),
            **numbered("dataloader", map(PerRank, stateful)),
            **numbered("custom", map(_custom, self._custom_objects)),
            **({"scaler": self.scaler} if self.scaler else {}),
            **({"loader": self._training.loader} if self._training else {}),
            "random": PerRank(_Generators(self.device)),
            "accelerator": FromFirstRank(self._progress, self._restore),
        }

    def save_state(
        self, output_dir: Location | None = None, safe_serialization: bool = True
    ) -> str:
        """Starts a save to the store at `output_dir`, and gives its name, as `STORE@STEP`.

        One store can hold all of a run's checkpoints, which is faster than a folder for each.

        A checkpoint holds all that was prepared or given to `register_for_checkpointing`, and
        each rank's random generators, which only as many ranks get back.
        """
        config = self.project_configuration
        if self._save_model_state_pre_hook:
            raise refusal("register_save_state_pre_hook", "use register_for_checkpointing")
        if config.save_on_each_node:
            raise refusal("save_on_each_node", "give local_dir in checkpoint_options")
        if self._training and self._training._pending:
            raise InvalidError(
                "save_state was called in the middle of an optimizer step, whose gradients would "
                "be lost; call it when accelerator.sync_gradients is true"
            )
        checkpoints = self._open(None if config.automatic_checkpoint_naming else output_dir)
        step = self._training.loader.step if self._training else config.iteration
        checkpoints.save(step, self.training_state())
        config.iteration += 1
        return f"{checkpoints.location}@{step}"

    def load_state(self, input_dir: Location | None = None, *, required: bool = True) -> int | None:
        """Loads a store's latest checkpoint, or `STORE@STEP`, and gives its step.

        accelerate steps a scheduler once for each process, so scripts multiply its lengths by
        `num_processes`. A load on another number of ranks puts the scheduler where it would be
        on that number, and is an error if that changes the learning rate.

        Args:
            required: With False, a store without a checkpoint gives None and is no error.
        """
        if self._load_model_state_pre_hook:
            raise refusal("register_load_state_pre_hook", "use register_for_checkpointing")
        store, step = (None, None) if input_dir is None else split_reference(input_dir)
        checkpoints = self._open(store)
        checkpoints.wait()
        return checkpoints.load(self.training_state(), step, required=required)

    def end_training(self) -> None:
        """Waits for the last save, and then does as accelerate's own."""
        self._close()
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._training, self._fresh_schedules = None, {}
        return super().free_memory(*objects)

    def _open(self, location: Location | None) -> Checkpointer:
        config, options = self.project_configuration, self._checkpoint_options
        if location is None and not config.automatic_checkpoint_naming:
            raise InvalidError("name a store, or turn automatic_checkpoint_naming on")
        if config.automatic_checkpoint_naming and config.total_limit is not None:
            options = {"keep_last": config.total_limit} | options
        named = f"{self.project_dir}/checkpoints" if location is None else as_text(location)
        named = os.path.expanduser(named)
        if self.checkpoints is None or self.checkpoints.location != named:
            self._close()
            self.checkpoints = Checkpointer(named, **options)
        return self.checkpoints

    def _close(self) -> None:
        checkpoints, self.checkpoints = self.checkpoints, None
        if checkpoints:
            checkpoints.close()

    def _progress(self) -> dict[str, int]:
        saves = self.project_configuration.iteration + 1
        return {"step": self.step, "iteration": saves, "processes": self.num_processes}

    def _restore(self, progress: dict[str, int]) -> None:
        self.project_configuration.iteration = progress["iteration"]
        # With a loader, each checkpoint lies between two steps, however many batches those have.
        self.step = 0 if self._training else progress["step"]
        if self._training:
            self._training._pending.clear()
        if self._training and progress["processes"] != self.num_processes:
            for schedule, fresh in self._fresh_schedules.items():
                _rescale(schedule, fresh, progress["processes"], self.num_processes)


class _Generators:
    """This rank's random generators."""

    def __init__(self, device: torch.device) -> None:
        self._modules = {"cpu": torch}
        if device.type != "cpu":
            self._modules[device.type] = torch.get_device_module(device)

    def state_dict(self) -> dict[str, Any]:
        states = {name: module.get_rng_state() for name, module in self._modules.items()}
        return states | {"python": random.getstate(), "numpy": np.random.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        for name, module in self._modules.items():
            module.set_rng_state(state[name])


def _fitness(data: Any) -> int:
    """How well a loader is made for training. One for evaluation reads its data once, in order."""
    if (loader := _steps.unwrap(data)) is None:
        return _IN_ORDER
    if (epochs := loader._options["epochs"]) is None:
        return _ENDLESS
    return _REPEATS if epochs > 1 else _SHUFFLES if loader._options["shuffle"] else _IN_ORDER


def _custom(value: Any) -> Any:
    """A registered object. As under accelerate, rank 0's state counts, unless it may be sharded."""
    if registry.handler_of(value):
        return value
    return FromFirstRank(value.state_dict, value.load_state_dict)


def _check_length(schedule: Any, batches: PreparedLoader, processes: int) -> None:
    """Refuses a schedule that was sized by `len(loader)`, as accelerate's examples would size it.

    That is all of a loader's steps, and not one epoch's micro-batches on all processes.
    """
    if not schedule.step_with_optimizer:
        return
    inner, loader, parts = schedule.scheduler, batches.loader, batches._parts
    # Those of transformers keep their length in a partial function.
    holders = [
        vars(inner),
        *(getattr(it, "keywords", {}) for it in vars(inner).get("lr_lambdas", ())),
    ]
    names = "num_training_steps", "T_max", "total_steps"
    ticks, steps = 1 if schedule.split_batches else processes, len(loader)
    for length in filter(None, (holder.get(name) for holder in holders for name in names)):
        if loader.last_step is None:
            is_mistaken = length >= steps // parts
        else:
            epochs = 1, loader._options["epochs"]
            usual = {it for n in epochs for it in (n * steps // parts, n * -(-steps // parts))}
            is_mistaken = length in usual - {steps * ticks}
        if is_mistaken:
            raise InvalidError(
                f"the schedule's length of {length} seems to come from len(loader), which counts "
                f"the optimizer steps of all epochs; give it {ticks} for each step that you will "
                f"take, of which an epoch has {batches._steps}"
            )


def _rescale(schedule: Any, fresh: Any, before: int, now: int) -> None:
    """Takes a schedule to where it would be if the run had always had this many processes.

    accelerate steps a scheduler once for each process, so scripts multiply its lengths by their
    number, and its saved position means something else on another number.
    """
    inner = schedule.scheduler
    is_by_metric = isinstance(inner, torch.optim.lr_scheduler.ReduceLROnPlateau)
    if schedule.split_batches or not schedule.step_with_optimizer or is_by_metric:
        return
    groups, (state, settings) = inner.optimizer.param_groups, copy.deepcopy(fresh)
    saved = [float(group["lr"]) for group in groups]
    # A chain of schedulers has no position of its own.
    counter = inner if hasattr(inner, "last_epoch") else inner._schedulers[0]
    count = counter.last_epoch // before * now
    inner.load_state_dict(state)
    for group, setting in zip(groups, settings, strict=True):
        group.update(setting)
    for _ in range(count):
        inner.step()
    for group, rate in zip(groups, saved, strict=True):
        if not math.isclose(group["lr"], rate, rel_tol=0.01, abs_tol=1e-12):
            raise InvalidError(
                f"the learning rate was {rate:.3g} on {before} processes, and would be "
                f"{float(group['lr']):.3g} on {now}, since accelerate steps a scheduler once for "
                "each; make the schedule's lengths proportional to accelerator.num_processes"
            )
