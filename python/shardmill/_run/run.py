"""A supervised training loop. `docs/runs.md` is the manual."""

import json
import logging
import traceback
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, SupportsIndex

from .. import _native
from .._batch import Batch
from .._checkpoint import cpu_group
from .._checkpoint.checkpointer import _step
from .._checkpoint.group import meet
from .._checkpoint.options import native_options
from .._checkpoint.sizing import SizeEstimate
from .._errors import InvalidError
from .._locations import Location, as_text
from . import readback, signals
from .options import RunOptions, SupervisionOptions
from .state import Callback, File, UserState

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .timing import OwnWorkTimer

# The loader's options that a resume may change.
_COMPARED = ("sources", "seq_len", "global_batch_size", "objective", "document_masks")
_SUPERVISION = SupervisionOptions.__optional_keys__


class Run:
    """Gives a training loop its batches, and supervises it.

    Making it loads the run's latest checkpoint into `state`. Between two batches it keeps the
    ledger, saves, obeys signals and goes back on spikes. All ranks make one, and take the same
    steps.

    >>> loader = shardmill.Loader("data/web", seq_len=16, global_batch_size=8, framework="numpy")
    >>> state = {"loader": loader, "weight": np.zeros(3)}  # or a model and its optimizer
    >>> with shardmill.Run("runs/first", state, steps=5) as run:
    ...     for batch in run:
    ...         state["weight"] += 1
    ...         run.record(loss=1 / run.step)
    >>> run.state, run.step
    ('finished', 5)

    Args:
        location: The run's folder or URL.
        state: As for a `Checkpointer`. One of its entries must be a `Loader`.
        steps: The step at which the run ends. By default, where the data does.
        save_every: Save at each multiple of this step.
        save_minutes: Save by the clock instead. "auto", the default, weighs the cost of a save
            against the rate of failures: those in the ledger, and an assumed one in 24 hours or
            50,000 device-hours. It leaves twice the time that a save takes to become durable.
            "never" saves only on request and at the end. A run that saves by the clock and deletes
            nothing warns of how much it may store a day.
        save_last: False leaves the last step unsaved when the run finishes or the loop is left.
            A signal, a `STOP` file or `time_limit` still saves.
        snapshot_every: Keep the state in `local_dir`, and on `peer_copies` other nodes, after so
            many steps. "auto", the default with `peer_copies`, goes by the measured cost. Without
            `peer_copies`, snapshots outlive only processes, and the default is "never".
        keep_best: Save each step that is among this many best so far, and keep those from being
            pruned. `best` names them. A tie goes to the earlier step, and a metric that is not
            finite is never the best. The ranking holds over restarts and goes back with a rewind,
            and another metric or mode begins a new one.
        best_metric: What ranks them: "validation", the default, for the mean of the figures put
            into `validation()`; "validation/NAME" for one of those; or "loss", which ranks only
            steps that are saved anyway. Ranking by validation takes a collective after each step.
        best_mode: "min", the default, or "max" for a metric such as an accuracy.
        files: Attached to each checkpoint by name: bytes, a `Path`, or a function that gives
            either. Rank 0 reads them at each save.
        time_limit: Save and stop within this long from now: seconds, or text such as "3h50m".
        hang_timeout: End the job when a rank hangs for this long. Without it, a rank is named
            after five minutes, and only the process group's own timeout ends the job.
        max_rewinds: On a spike or a NaN, go back and skip data, up to this often in the run.
            By default, never. It goes to the newest checkpoint or snapshot before the skipped
            steps, or else the oldest, so a new run saves after its first step.
        skip_around: The steps that are skipped on each side of the spike: 100, or 1% of a
            shorter run.
        spike_rise: A spike lies at least this share above the recent loss: 0.1 by default.
        init_from: `RUN` or `RUN@STEP`, whose whole state a new run begins with. It may also name
            a checkpoint store, and applies only until this run has saved.
        init_weights: The same, but for its modules alone.
        settings: Plain values such as the learning rate. A resume says which have changed.
        callback: Called on rank 0 with a dict of each step's figures, a little later. The
            figures of a validation are under "validation/NAME".
        flops_per_token: For MFU. By default from the size of the modules in `state`.
        peak_flops: One device's, for MFU. By default the dense bf16 peak of a known GPU.
        overlap: Promises what `Checkpointer.overlap` does, for the optimizers in `state`.
        replay: Compute this step again from the checkpoint before it, and write nothing.
            `verdict` then tells whether each rank's loss has repeated.
        mirrors: Other folders or URLs, which get a copy of each checkpoint, but not the ledger.
        options: `keep_last`, `keep_every`, `local_dir`, `peer_copies` and the others that a
            `Checkpointer` takes.
    """

    def __init__(
        self,
        location: Location,
        state: MutableMapping[Any, Any],
        *,
        steps: int | None = None,
        save_every: int | None = None,
        save_last: bool = True,
        settings: Mapping[str, Any] | None = None,
        files: Mapping[str, File] | None = None,
        callback: Callback | None = None,
        overlap: bool = False,
        replay: int | None = None,
        **options: "Unpack[RunOptions]",
    ) -> None:
        if "run" in options:
            raise InvalidError("a Run has no branches; give another location, and init_from")
        given = native_options(RunOptions, options)
        supervision = {name: given.pop(name) for name in given.keys() & _SUPERVISION}
        self.location = as_text(location)
        #: The location of the run's checkpoint store.
        self.checkpoints = f"{self.location.rstrip('/')}/checkpoints"
        ranks = cpu_group()
        place = (ranks.rank, ranks.size) if ranks else (0, 1)
        self._user_state = user_state = UserState(state, place, callback)
        user_state.files.update(files or {})
        loader = user_state.loader._arguments[0]
        own = {name: loader[name] for name in _COMPARED} | {"steps": steps}
        size = SizeEstimate(state)
        plan: dict[str, Any] = {
            "run_dir": self.location,
            "steps": steps,
            "save_every": save_every,
            "skips_last_save": not save_last,
            "supervision": supervision,
            "checkpoints": given,
            "weights": user_state.weights,
            "settings": own | _settings(settings or {}),
            "bytes": size.bytes,
            "gpu": size.gpu,
            "replay": None if replay is None else {"step": replay},
        }
        self._timer: OwnWorkTimer | None = None
        self._counts: tuple[int, int] | None = None
        self._is_recorded = False
        meet(ranks)
        with ExitStack() as undo:
            undo.callback(signals.catch())
            if user_state.modules:
                from . import models

                plan["device"] = models.device_name(user_state.modules)
                plan["flops_per_token"] = models.flops_per_token(
                    user_state.modules, loader["seq_len"]
                )
            listens = callback is not None and place[0] == 0
            self._native = _native.Run(plan, ranks, user_state, user_state.loader._loader, listens)
            self._hook(undo, overlap, compare_ranks=ranks is not None)
            self._undo = undo.pop_all()
        self._logs_verdict = place[0] == 0

    def _hook(self, undo: ExitStack, overlap: bool, compare_ranks: bool) -> None:
        user_state, native = self._user_state, self._native
        if overlap and user_state.optimizers:
            from .._frameworks.torch.overlap import TorchOverlap

            user_state.overlap = TorchOverlap(native.wait_copied)
            undo.callback(user_state.overlap.remove)
            for optimizer in user_state.optimizers:
                user_state.overlap.add(optimizer)
        if compare_ranks and user_state.modules:
            from .timing import OwnWorkTimer

            self._timer = OwnWorkTimer(user_state.modules, user_state.optimizers)
            undo.callback(self._timer.remove)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        """Ends the step that is under way, and gives this rank's batch of the next."""
        if self._counts and not self._is_recorded:
            self.record()
        self._counts, self._is_recorded = None, False
        with self._user_state.idle():
            step = self._native.next()
        if step is None:
            self._release()
            raise StopIteration
        batch = next(self._user_state.loader)
        self._counts = self._user_state.loader._counts_of(batch)
        self._user_state.begin_step()
        self._native.computing()
        if self._timer:
            self._timer.begin()
        return batch

    def record(
        self,
        loss: SupportsFloat | None = None,
        grad_norm: SupportsFloat | None = None,
        *,
        lr: SupportsFloat | None = None,
        row_losses: Any = None,
    ) -> None:
        """Tells what the step has come to, once the optimizer has taken it.

        It does not wait for a GPU: tensors are copied behind the step's work, and judged when they
        arrive. With a `GradScaler` in the state, a figure that is not finite is that of a step
        which the scaler has skipped. It is left out, as long as the weights are finite and the
        scale is at least 2**-24.

        Args:
            loss: The mean over this rank's targets. A rank that computes none leaves it out.
            grad_norm: Of the whole model's gradient.
            lr: The learning rate.
            row_losses: The sum over each of this rank's rows, by which `blame` sorts them. It
                makes `loss` needless, and lets a replay use fewer ranks.
        """
        if self._counts is None:
            raise InvalidError("no step is under way; call `record` inside the loop over the run")
        figures: list[Any] = [
            readback.number(loss),
            readback.number(grad_norm),
            readback.number(lr),
            readback.rows(row_losses),
            self._timer.end() if self._timer else None,
            *self._counts,
        ]
        pending = self._user_state.pending.steps
        if self._is_recorded and pending:
            pending[-1] = figures
        elif pending or readback.Later in map(type, figures):
            pending.append(figures)
            self._native.record_pending()
        else:
            self._native.record(*self._user_state.measured(*figures))
        self._is_recorded = True

    @contextmanager
    def validation(self) -> Iterator[dict[str, SupportsFloat]]:
        """Surrounds validating, after `record`. Rank 0's losses, put into the dict, are kept.

        It first waits until the device has ended the step, so that each gets its own time.
        """
        losses: dict[str, SupportsFloat] = {}
        self._native.validating()
        yield losses
        known = {str(name): readback.read_now(loss) or 0.0 for name, loss in losses.items()}
        self._native.validated(known)

    def save(self) -> None:
        """Has the step under way saved when it ends. All ranks call it in the same step."""
        self._native.save_step(False)

    def pin(self, step: SupportsIndex | None = None, pinned: bool = True) -> None:
        """Keeps a checkpoint from being pruned, or lets go of it.

        Without a `step`, it is as `save`, and that checkpoint is pinned. For a step that has ended,
        one rank's call will do, and it waits for the saves that are under way.
        """
        is_current = step is None or (self._counts is not None and _step(step) == self.step)
        if is_current and pinned:
            return self._native.save_step(True)
        with self._user_state.idle():
            self._native.pin(self.step if step is None else _step(step), pinned)

    def read_file(self, name: str, step: SupportsIndex | None = None) -> bytes:
        """An attached file, by default of the checkpoint that was loaded or saved last."""
        with self._user_state.idle():
            return self._native.read_file(name, None if step is None else _step(step))

    def wait_replicated(self) -> bool:
        """Waits until this rank's part of the last snapshot is on its peers, and says if it is."""
        with self._user_state.idle():
            return self._native.wait_replicated()

    def stats(self) -> dict[str, Any]:
        """How this rank's saves and snapshots have fared, as `Checkpointer.stats` tells it."""
        return self._native.stats()

    @property
    def files(self) -> dict[str, File]:
        """What is attached to the checkpoints from now on. It may be changed."""
        return self._user_state.files

    @property
    def best(self) -> list[tuple[int, float]]:
        """The steps that `keep_best` keeps, each with its metric, best first."""
        return self._native.best()

    @property
    def step(self) -> int:
        """The step under way, from 1, or else the last that the state has taken."""
        return self._native.step()

    @property
    def seed(self) -> int:
        """For that step's randomness, as in `torch.manual_seed(run.seed)`."""
        return self._native.seed()

    @property
    def state(self) -> Literal["running", "finished", "stopped", "failed"]:
        """How this job stands. It has "finished" only if the run has no more steps."""
        return self._native.state()

    @property
    def verdict(self) -> dict[str, Any] | None:
        """What `shardmill replay --json` would print, once a replay has ended."""
        return self._native.verdict()

    def close(self) -> None:
        """Ends a loop that has been left early. If its step is recorded, that is saved."""
        try:
            if self._counts and not self._is_recorded and self.state == "running":
                message = "the loop was left before step %d was recorded, so it is not saved"
                logging.getLogger("shardmill").warning(message, self.step)
                self._native.abandon("the end of its loop, in the middle of a step")
            with self._user_state.idle():
                self._native.leave()
        finally:
            self._release()

    def _release(self) -> None:
        self._undo.close()
        if self._logs_verdict and (verdict := self.verdict):
            self._logs_verdict = False
            logging.getLogger("shardmill").warning("%s", verdict["summary"])

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        _traceback: TracebackType | None,
    ) -> None:
        if error is None:
            return self.close()
        try:
            if isinstance(error, KeyboardInterrupt):
                self._native.abandon("Ctrl-C")
            else:
                self._native.fail("".join(traceback.format_exception_only(error)).strip())
        finally:
            self._release()

    def __repr__(self) -> str:
        return f"<Run {self.location!r}>"


def _settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What JSON cannot hold, such as a path or a dtype, is compared as text."""
    as_json: dict[str, Any] = json.loads(
        json.dumps(dict(settings), default=str), parse_constant=str
    )
    return as_json
