"""torchtitan's checkpoint manager, with a `Run` behind it."""

import logging
import sys
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torchtitan.components import checkpointer as stock
from torchtitan.components.checkpointer import DATALOADER, EMA, MODEL, TRAIN_STATE
from torchtitan.distributed.utils import dist_sum_tensor

from ..._batch import Batch
from ..._checkpoint import Checkpointer
from ..._checkpoint.options import CheckpointOptions
from ..._errors import InvalidError
from ..._run import Run
from ._data import DataLoader

# The keywords of a `Run` that torchtitan's settings decide, and those settings.
_DECIDED = {"steps": "training.steps", "save_every": "interval", "keep_last": "keep_latest_k"}


class _Stateful:
    """One of torchtitan's components, stored through its own two methods as DCP stores it."""

    def __init__(self, component: Any) -> None:
        self._component = component

    def state_dict(self) -> Mapping[str, Any]:
        # Ranks have different entries. A dict of plain values would be stored as one value.
        return UserDict(self._component.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._component.load_state_dict(state)


class CheckpointManager(stock.CheckpointManager):  # type: ignore[misc]
    """Saves asynchronously, and with Shardmill's `DataLoader` supervises the run too.

    The base class still reads the checkpoint that a run begins from, and writes the last step's
    model, since those are in its formats.
    """

    exclude_from_loading: list[str]

    @dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        """torchtitan's own settings, and `run_options`.

        Settings:
            folder, interval, keep_latest_k, purge_exempt, enable_first_step_checkpoint, load_only:
                These work as in torchtitan.
            async_mode: It has no effect, since every save is asynchronous.
            load_step: Goes back to that step, which becomes the latest.
            initial_load_path: With this and the other `initial_load_*` settings, torchtitan reads a
                DCP or safetensors folder until the run has saved.
            exclude_from_loading: It applies to `initial_load_path`, and a resume without that is an
                error.
            last_save_model_only, last_save_in_hf, export_dtype: torchtitan writes that model to
                `step-N`. The last step's whole state is saved too.
            run_options: `keep_best` needs `best_metric="loss"`, since torchtitan validates after it
                saves. With another data loader there is no `Run`, and these are a `Checkpointer`'s
                keywords.
        """

        run_options: dict[str, Any] = field(default_factory=dict)
        """Keywords of `shardmill.Run`, such as `local_dir`, `mirrors` or `time_limit`."""

    def __init__(self, config: Any, *, model_parts: list[Any], **components: Any) -> None:
        self.run: Run | None = None
        self._checkpoints: Checkpointer | None = None
        unthreaded = replace(config, async_mode="disabled", keep_latest_k=0)
        super().__init__(unthreaded, model_parts=model_parts, **components)
        self._engine = self.states[TRAIN_STATE]
        self._store = f"{self.folder.rstrip('/')}/checkpoints"
        self._state: dict[str, Any] = {key: _Stateful(it) for key, it in self.states.items()}
        self._state[MODEL] = model_parts
        data = self.states.get(DATALOADER)
        self._data = data if isinstance(data, DataLoader) else None
        self._check_settings(config)
        self._options: dict[str, Any] = config.run_options | {
            "keep_last": config.keep_latest_k or None
        }
        self._batch: Batch | None = None
        self._lr: float | None = None
        if self._data:
            self._data._rows_per_step = self._rows_per_step(self._data)
            self._state[DATALOADER] = self._data.loader
            embeddings = getattr(self._engine.model_config, "vocab_size", None)
            if embeddings and embeddings < self._data.loader.vocab_size:
                raise InvalidError(
                    f"the data has {self._data.loader.vocab_size} token ids, and the model's "
                    f"vocab_size is {embeddings}; ingest it with the model's tokenizer"
                )

    def _check_settings(self, config: Config) -> None:
        options = config.run_options
        for name in options.keys() & _DECIDED:
            raise InvalidError(f"checkpointer.run_options cannot set {name}; use {_DECIDED[name]}")
        if options.get("overlap"):
            raise InvalidError("checkpointer.run_options cannot set overlap under torchtitan")
        if options.get("keep_best") and options.get("best_metric") != "loss":
            raise InvalidError(
                "keep_best cannot rank by validation, which torchtitan runs after a step's save; "
                'give checkpointer.run_options best_metric="loss", or use purge_exempt'
            )
        if options.get("max_rewinds") and self._engine.config.optim.enable_cuda_graph:
            raise InvalidError(
                "max_rewinds cannot be used with optim.enable_cuda_graph, whose graph may keep the "
                "tensors that a rewind replaces"
            )
        supervising = sorted(options.keys() - CheckpointOptions.__annotations__.keys())
        if supervising and not self._data:
            raise InvalidError(
                f"checkpointer.run_options has {supervising[0]}, which is no keyword of a "
                "Checkpointer; a Run needs Shardmill's DataLoader too"
            )

    def _rows_per_step(self, data: DataLoader) -> int:
        config, context = self._engine.config, self._engine.parallelism_context
        if (tokens := config.training.num_tokens_per_train_step) > 0:
            return int(tokens // config.training.max_context_length)
        microbatches = config.parallelism.num_pp_microbatches if context.pp_enabled else 1
        return int(data._rows * data._world_size * microbatches)

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Resumes from `step`, or the latest. A new run begins as the base class would begin it."""
        data = None if self.load_only else self._data
        # Before a `Run`, it is only for the stores: the local tier and the peers are the run's.
        names = ("mirrors", "storage_timeout") if data else CheckpointOptions.__annotations__
        options = {name: value for name, value in self._options.items() if name in names}
        checkpoints = self._checkpoints = self._checkpoints or Checkpointer(self._store, **options)
        has_begun = False
        if not (steps := checkpoints.steps()):
            has_begun = self._begin(checkpoints, step)
        else:
            self._check_resume(steps[-1])
        chosen = step if steps and step != -1 else None
        if not data:
            rewind = chosen is not None and not self.load_only
            return checkpoints.load(self._state, chosen, rewind=rewind) is not None or has_begun
        if chosen is not None:
            checkpoints.load({DATALOADER: data.loader}, chosen, rewind=True)
        checkpoints.close()
        self._checkpoints = None
        return self._supervise(data) or has_begun

    def _begin(self, checkpoints: Checkpointer, step: int) -> bool:
        """Loads a checkpoint in torchtitan's format. A whole state becomes our first checkpoint."""
        if self._data:
            self.exclude_from_loading = [*self.exclude_from_loading, DATALOADER]
        has_loaded: bool = super().load(step)
        if completed := self._engine.num_completed_steps:
            if self._data:
                message = "the old loader's place does not carry over; the data goes on at step %d"
                logging.getLogger("shardmill").warning(message, completed + 1)
                self._data.loader.seek(completed + 1)
            if not self.load_only:
                checkpoints.save(completed, self._state).wait()
        return has_loaded

    def _check_resume(self, latest: int) -> None:
        if self.exclude_from_loading and not self.initial_load_path:
            raise InvalidError(
                f"{self.folder} resumes whole, so remove checkpointer.exclude_from_loading; or "
                'begin another folder with run_options={"init_weights": ...}'
            )
        # The last step's model is in that format too, and stays when the run is rewound.
        theirs = self._find_load_step()
        if theirs > latest and theirs != self._engine.config.training.steps:
            raise InvalidError(
                f"{self._create_checkpoint_id(theirs)} is later than Shardmill's step {latest}; "
                f"move it away, or move {self._store} away to go on from it"
            )

    def _supervise(self, data: DataLoader) -> bool:
        options: dict[str, Any] = {"flops_per_token": self._engine.num_flops_per_token or None}
        if "save_minutes" not in self._options:
            options["save_every"] = self.interval
        steps = self._engine.config.training.steps
        self.run = run = Run(self.folder, self._state, steps=steps, **options | self._options)
        if EMA in self.states and not run.step and self._options.get("init_weights"):
            self.states[EMA].load_state_dict({})
        data._supervised = self._batches()
        has_resumed = run.step > 0
        self._advance(run)
        return has_resumed

    def _advance(self, run: Run) -> None:
        """Ends the run's step and begins its next, which a rewind or a skip may have moved."""
        self._batch = next(run, None)
        if self._batch is not None:
            self._engine.num_completed_steps = run.step - 1
        elif run.state == "stopped":
            message = "the run has stopped at step %d; torchtitan will say that it ran out of data"
            logging.getLogger("shardmill").warning(message, run.step)

    def _batches(self) -> Iterator[Batch]:
        while self._batch is not None:
            yield self._batch

    def _maybe_wait_for_staging(self) -> None:
        """It is called before each update, the last time at which that update's rate is known."""
        if self.run:
            self._lr = next(iter(self._engine.optim.lr_schedulers.get_metrics().values()), None)

    def _loss(self, batch: Batch) -> Any:
        """The mean over this rank's rows. The engine has their share of the whole step's mean."""
        engine, context = self._engine, self._engine.parallelism_context
        if not engine.pp_has_last_stage:
            return None
        own = torch.full((), int(batch["loss_tokens"]), device=engine.device)
        total = dist_sum_tensor(own, context.get_optional_mesh("dp"))
        loss = dist_sum_tensor(engine.loss.detach(), context.get_optional_mesh("cp"))
        return loss.double() * total / own.clamp(min=1)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        is_due: bool = self._should_save(curr_step, last_step)
        is_pinned = is_due and self._is_purge_exempt(curr_step)
        if self.run and self._batch is not None:
            self.run.record(self._loss(self._batch), lr=self._lr)
            if is_pinned:
                self.run.pin()
            elif is_due:
                self.run.save()
            self._advance(self.run)
            # A rewind has taken this step back.
            last_step = last_step and self._engine.num_completed_steps == curr_step
        elif is_due and self._checkpoints:
            self._checkpoints.save(curr_step, self._state, milestone=is_pinned or last_step)
            if is_pinned:
                self._checkpoints.pin(curr_step)
            if last_step:
                self._checkpoints.wait()
        # Step 0 is a seed checkpoint, which only the base class writes and reads.
        if is_due and last_step and (self.last_save_model_only or curr_step == 0):
            self._save_last_step(curr_step)
        return is_due

    def maybe_wait_for_saving(self) -> None:
        """A `Run` waits for its own saves, as it ends."""
        if self._checkpoints and not sys.exc_info()[1]:
            self._checkpoints.wait()

    def _close(self) -> None:
        run, checkpoints, self.run, self._checkpoints = self.run, self._checkpoints, None, None
        # torchtitan closes the trainer while it handles the error that has ended the training.
        for opened in (run, checkpoints):
            if opened:
                opened.__exit__(*sys.exc_info())
