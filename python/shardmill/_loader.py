"""Training batches, the same on any number of ranks. `docs/loader.md` is the manual."""

import logging
import multiprocessing.context
import numbers
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from . import _layout, _native
from ._batch import Batch
from ._consumers import Consumer, check_length, is_evaluation
from ._errors import InvalidError
from ._host import on_host
from ._locations import Location, absolute, as_text
from ._workers import WorkerHandoff, worker_id

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    from ._cuda import Feed

Weight = float | Mapping[int, float]

_MOST_STEPS = 1 << 40


class Loader:
    """An iterator over this rank's part of each optimizer step.

    `data` is one location, or a dict from locations to their shares of the samples. A weight or
    `global_batch_size` may be a dict from first steps, counted from 1, to values. A batch
    holds `input_ids`, and `targets` that are already shifted, with -100 where there is no loss.

    >>> sizes = {"seq_len": 16, "global_batch_size": 8, "framework": "numpy"}
    >>> loader = shardmill.Loader("data/web", **sizes)
    >>> next(loader)["input_ids"].shape
    (8, 16)
    >>> resumed = shardmill.Loader("data/web", **sizes, rank=1, world_size=2)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> np.array_equal(next(resumed)["targets"], next(loader)["targets"][4:])
    True

    Args:
        seq_len: The tokens in a row.
        global_batch_size: The rows of a step, over all ranks.
        seed: Decides the order, and an objective's noise.
        mesh: A device mesh, whose dimensions' names tell this process's rows and columns.
        rank: The data-parallel rank, given with `world_size` in place of a mesh. By default both
            are those of `torch.distributed`, also if that is initialised later, or 0 of 1.
        device: Where the tensors are made.
        epochs: The run ends when a source has been read this many times. None is endless.
        packing: "concat" cuts the joined documents into rows, "best_fit" fills rows with whole
            documents and the parts of longer ones (or of any, in a source of over 134 million),
            "whole" cuts the ends off the longer ones instead, and "none" gives each document its
            own row. "auto" keeps the packing of a loaded state, and is otherwise "whole" for a
            source with loss masks and "concat" for any other.
        objective: What the targets are.
        document_masks: Whether to keep attention and targets within each document.
        framework: "numpy" gives arrays, and needs no torch.
        shuffle: False gives the rows in their stored order.
        drop_last: Whether to leave out a last batch that is not full.
        split: "train" and "validation" divide the documents by `validation_fraction`.
        context_rank: With `context_size`, this rank's slice of each row, cut by `context_layout`.
        encoder_decoder: Whether a denoising objective gives a decoder its own inputs.
        noise_density: The share of tokens that span corruption hides, in spans of
            `mean_span_length` on average.
        memory_budget: The bytes that this rank may hold of what it has read.
        read_ahead: The seconds of training to read ahead for, within that budget.
        cache_dir: A folder on the node's disk, in which its ranks share up to `cache_size` bytes
            of what they read.
        storage_timeout: The seconds that one call to storage may go without progress. None is 300.
    """

    def __init__(
        self,
        data: Location | Mapping[Any, Weight],
        seq_len: int = 2048,
        global_batch_size: int | Mapping[int, int] = 32,
        seed: int = 0,
        *,
        mesh: "DeviceMesh | None" = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: "str | int | torch.device" = "cpu",
        epochs: int | None = None,
        packing: Literal["auto", "concat", "best_fit", "whole", "none"] = "auto",
        objective: Literal["causal", "prefix_lm", "span_corruption", "ul2"] = "causal",
        document_masks: bool = False,
        framework: Literal["torch", "numpy"] = "torch",
        shuffle: bool = True,
        drop_last: bool = False,
        split: Literal["all", "train", "validation"] = "all",
        validation_fraction: float = 0.01,
        context_rank: int | None = None,
        context_size: int | None = None,
        context_layout: Literal["contiguous", "zigzag"] = "contiguous",
        encoder_decoder: bool = True,
        noise_density: float = 0.15,
        mean_span_length: float = 3.0,
        memory_budget: int = 320 << 20,
        read_ahead: float = 120.0,
        cache_dir: Location | None = None,
        cache_size: int = 16 << 30,
        storage_timeout: float | None = None,
    ) -> None:
        ranks = _layout.ranks(
            mesh,
            rank=rank,
            world_size=world_size,
            context_rank=context_rank,
            context_size=context_size,
        )
        counts = {**ranks, "seq_len": seq_len, "seed": seed, "memory_budget": memory_budget}
        if isinstance(data, list | tuple):
            raise InvalidError("give several datasets as a dict from each location to its weight")
        weights = data if isinstance(data, Mapping) else {as_text(data): 1.0}
        options: dict[str, Any] = {
            **{name: _count(name, value) for name, value in counts.items()},
            "sources": [
                {
                    "location": as_text(location),
                    "weight": _schedule(f"the weight of {location}", weight, _real),
                }
                for location, weight in weights.items()
            ],
            "global_batch_size": _schedule("global_batch_size", global_batch_size, _count),
            "epochs": None if epochs is None else _count("epochs", epochs),
            "packing": packing,
            "objective": objective,
            "document_masks": bool(document_masks),
            "shuffle": bool(shuffle),
            "drop_last": bool(drop_last),
            "split": split,
            "validation_fraction": _real("validation_fraction", validation_fraction),
            "context_layout": context_layout,
            "encoder_decoder": bool(encoder_decoder),
            "noise_density": _real("noise_density", noise_density),
            "mean_span_length": _real("mean_span_length", mean_span_length),
            "read_ahead": _real("read_ahead", read_ahead),
            "cache_size": _count("cache_size", cache_size),
            "cache_dir": None if cache_dir is None else as_text(cache_dir),
        }
        if storage_timeout is not None:
            options["storage_timeout"] = _real("storage_timeout", storage_timeout)
        self._open(options, framework, device, {})
        self._mesh, self._handoff = mesh, WorkerHandoff()

    def _open(
        self, options: dict[str, Any], framework: str, device: Any, names: dict[str, str]
    ) -> None:
        """`names` gives the sources' locations by the names that a copy's original had for them."""
        self._convert, self._feed = _converter(framework, device)
        if data := sys.modules.get("torch.utils.data"):
            # This way the class is an IterableDataset, and importing it still imports no torch.
            data.IterableDataset.register(Loader)
        self._opened = _native.Loader(options)
        self._process = os.getpid()
        self._mesh = None
        self._names = names
        self._awaits_ranks = "rank" not in options
        self._consumer: Consumer | None = None
        # A copy may be opened in another working directory.
        paths = {each["location"]: absolute(each["location"]) for each in options["sources"]}
        sources = [each | {"location": paths[each["location"]]} for each in options["sources"]]
        options = options | {"sources": sources}
        self._arguments = options, framework, device, paths | names

    @property
    def _loader(self) -> _native.Loader:
        # A forked child has none of the parent's threads, so it opens its own loader.
        if self._process != os.getpid():
            self.__setstate__((self._arguments, self._opened.state(), self._handoff))
        if self._awaits_ranks and (ranks := _layout.joined()):
            self._reopen(**ranks)
        return self._opened

    @property
    def _options(self) -> dict[str, Any]:
        """Its arguments as the native loader takes them, with the place that it has by now."""
        place = (_layout.joined() if self._awaits_ranks else None) or {}
        return {"rank": 0, "world_size": 1, "context_size": 1} | self._arguments[0] | place

    def _reopen(self, **changes: Any) -> None:
        """Goes on from where it stands, with some of its options changed."""
        options, *others = self._arguments
        mesh = self._mesh
        self.__setstate__(((options | changes, *others), self._opened.state(), self._handoff))
        self._mesh = mesh

    def __len__(self) -> int:
        """The steps of the whole run, from step 1, or 2**40 if it is endless.

        Lightning reads one batch ahead of anything without a length, and a resume would skip it.
        """
        return _MOST_STEPS if (last := self.last_step) is None else last

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        # The work is on Rust threads already, and workers that took turns would each read it all.
        if worker_id():
            return iter(())
        self._handoff.check_position()
        self._consumer = None
        if (last := self.last_step) is not None and is_evaluation():
            self.seek(1)
        if last is not None and self.step >= last:
            logging.getLogger("shardmill").warning(
                "the loader has delivered its last step, %d; seek(1) starts it again", last
            )
        return self if self._handoff.is_owned() else self._handoff.worker_batches(self.__next__)

    def __next__(self) -> Batch:
        self._handoff.check_position()
        loader = self._loader
        if self._consumer is None or self._consumer.ident != threading.get_ident():
            self._check_ranks()
            self._consumer = Consumer()
        batch = self._feed.next(loader) if self._feed else loader.next()
        if batch is None:
            self._consumer = None
            raise StopIteration
        return batch if self._feed else self._convert(batch)

    def batch_at(self, step: int) -> Batch:
        """This rank's batch of any step, from 1. The loader's position stays as it is."""
        loader = self._loader
        self._check_ranks()
        return self._convert(loader.batch_at(_count("step", step)))

    def _check_ranks(self) -> None:
        if self._awaits_ranks:
            _layout.check_alone()

    def seek(self, step: int) -> None:
        """Makes `step`, from 1, the next to be delivered.

        That batch is what `batch_at(step)` gives, so a step from before a resume comes with the
        weights, batch size, length and objective that it had.
        """
        self._handoff.change(lambda: self._loader.seek(_count("step", step)))
        self._consumer = None

    def state_dict(self, *, step: int | None = None) -> dict[str, Any]:
        """Plain data that is equal on all ranks, and counts only delivered batches.

        With `step`, it is the state just after that step, as whatever reads ahead needs it.
        """
        if step is None:
            self._handoff.check_position()
            if self._consumer:
                self._consumer.check_position()
            return self._loader.state()
        return self._loader.state_after(_count("step", step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, with this loader's weights, batch size, length and objective."""
        length = len(self)
        self._handoff.change(lambda: self._loader.load_state(state))
        self._consumer = None
        check_length(length, len(self))

    @property
    def step(self) -> int:
        """The last step delivered, or 0."""
        self._handoff.check_position()
        return self._loader.step()

    @property
    def last_step(self) -> int | None:
        """The last step of a finite run."""
        return self._loader.last_step()

    @property
    def vocab_size(self) -> int:
        """The embeddings a model needs: the vocabulary, and any sentinels put past its end."""
        return self._loader.vocab_size()

    @property
    def sentinels(self) -> list[int]:
        """The ids that stand for hidden spans, in the order of their use."""
        return self._loader.sentinels()

    def stats(self) -> dict[str, Any]:
        """What this rank has delivered, read and waited for since the loader was opened.

        Keys:
            batches, tokens, padding_tokens, truncated_tokens: What was delivered.
            waits, wait_seconds: How often and how long the loop waited for a batch, the first
                included.
            buffered_steps, buffered_seconds: The coming steps that need no more reads, and how long
                they last at the loop's pace.
            reads, bytes_read: The requests for tokens, whether the cache or the store served them.
            cache: The disk cache's `hits`, `misses`, `hit_bytes`, `fetched_bytes` and `errors`, or
                None.
            storage: The sources' storage counters, summed. `Checkpointer.stats` describes them.
            device: For batches on a GPU, the `path` that they take and the `reason`.
        """
        return self._loader.stats() | {"device": self._feed.route() if self._feed else None}

    def summary(self, steps: int | None = None) -> list[dict[str, Any]]:
        """How many epochs of each source the first `steps` steps read, or a whole finite run.

        Each source's entry has `rows`, `samples`, `epochs` and `skipped_tokens`.
        """
        return self._loader.summary(None if steps is None else _count("steps", steps))

    def global_loss_tokens(self, batch: Mapping[str, Any]) -> "torch.Tensor":
        """The step's number of targets with loss. All ranks that share the step must call this.

        Under NCCL it is on the GPU even if the batch is not, since reading it back would sync.
        """
        import torch

        from ._cuda import upload

        count = torch.as_tensor(batch["loss_tokens"]).clone()
        options, dist = self._options, _layout.distributed()
        parts: int = options["world_size"] * options["context_size"]
        if parts == 1:
            return count
        if dist is None or (self._mesh is None and dist.get_world_size() % parts):
            raise InvalidError(
                f'torch.distributed does not join the {parts} ranks; sum batch["loss_tokens"] '
                "over them yourself"
            )
        for group in [None] if self._mesh is None else _layout.token_groups(self._mesh):
            kind = _layout.reducing_device(group, count.device.type)
            if count.is_cpu:
                count = upload(count, torch.device(kind))
            total = count if kind == count.device.type else count.to(kind)
            dist.all_reduce(total, group=group)
            count = total.to(count.device)
        return count // int(dist.get_world_size() // parts) if self._mesh is None else count

    def samples_at(self, step: int) -> list[dict[str, Any]]:
        """The source, epoch and row at each place of a step's global batch. Nothing is read."""
        return self._loader.samples_at(_count("step", step))

    def documents_at(self, step: int) -> list[dict[str, Any]]:
        """The documents of a step's global batch, each with its source, file and row.

        The keys are `batch_row`, `source`, `document`, `tokens`, `file`, `row` and `id`.
        """
        return self._loader.documents_at(_count("step", step))

    def skip_steps(self, first: int, last: int) -> None:
        """Never delivers steps `first` to `last`. All others keep their numbers and their data.

        Skips and masks are kept in the loader's state, and may name steps that were already
        delivered. Make the same calls on every rank, after loading a state.
        """
        self._amend(self._loader.skip_steps, _count("first", first), _count("last", last))

    def mask_documents(
        self, documents: Iterable[int], source: Location | None = None, from_step: int = 0
    ) -> None:
        """Takes the loss from a source's documents, from the next step on or from `from_step`."""
        self._amend(
            self._loader.mask_documents,
            self._source(source),
            [_count("a document's number", document) for document in documents],
            _count("from_step", from_step),
        )

    def mask_files(
        self,
        files: Location | Iterable[Location],
        source: Location | None = None,
        from_step: int = 0,
    ) -> None:
        """Takes the loss from all documents of `files`, named as `documents_at` names them."""
        names = [files] if isinstance(files, str | os.PathLike) else files
        self._amend(
            self._loader.mask_files,
            self._source(source),
            [as_text(name) for name in names],
            _count("from_step", from_step),
        )

    def _amend(self, change: Callable[..., None], *arguments: Any) -> None:
        self._handoff.check_position()
        self._handoff.change(lambda: change(*arguments))

    def _source(self, source: Location | None) -> str | None:
        name = None if source is None else as_text(source)
        return name and self._names.get(name, name)

    def _counts_of(self, batch: Mapping[str, Any]) -> tuple[int, int]:
        """This rank's targets with loss, and its tokens, in the batch that was delivered last."""
        rows, columns = batch["input_ids"].shape
        return int(on_host(batch["loss_tokens"])), rows * columns

    def _datasets(self) -> list[dict[str, Any]]:
        """The sources, as a checkpoint records them."""
        return self._loader.datasets()

    def __getstate__(self) -> tuple[Any, dict[str, Any], WorkerHandoff | None]:
        # Memory can be shared only with a process that is being started.
        is_spawning = (
            multiprocessing.context.get_spawning_popen() is not None and self._handoff.is_owned()
        )
        state = self.state_dict()
        return self._arguments, state, self._handoff if is_spawning else None

    def __setstate__(self, pickled: tuple[Any, dict[str, Any], WorkerHandoff | None]) -> None:
        arguments, state, handoff = pickled
        copy = object.__new__(Loader)
        copy._open(*arguments)
        copy._opened.load_state(state)
        vars(self).update(vars(copy), _handoff=handoff or WorkerHandoff())


def _converter(framework: str, device: Any) -> "tuple[Callable[[Batch], Batch], Feed | None]":
    if framework == "numpy":
        if str(device) != "cpu":
            raise InvalidError(f'numpy arrays cannot be on {device}; use framework="torch"')
        return lambda batch: batch, None
    if framework != "torch":
        raise InvalidError(f'framework must be "torch" or "numpy", not {framework!r}')
    try:
        import torch
    except ImportError as error:
        message = 'torch is missing: pip install "shardmill[train]", or use framework="numpy"'
        raise InvalidError(message) from error
    from . import _cuda

    wrap = torch.from_numpy
    try:
        like = torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InvalidError(f"cannot put batches on the device {device}: {error}") from error
    if like.is_cpu and _cuda.ordinal_of(like) is None:
        return lambda batch: {name: wrap(array) for name, array in batch.items()}, None
    feed = _cuda.Feed(like)
    return feed.copy, feed


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**63:
        raise InvalidError(f"{name} must be a whole number from 0 to 2**63 - 1, not {value!r}")
    return int(value)


def _real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise InvalidError(f"{name} must be a number, not {value!r}")
    return float(value)


def _schedule(name: str, value: Any, number: Callable[[str, Any], Any]) -> Any:
    if not isinstance(value, Mapping):
        return number(name, value)
    return [[_count(f"a step of {name}", step), number(name, at)] for step, at in value.items()]
