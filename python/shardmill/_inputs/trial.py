"""Runs a model on made-up rows, to see whether a style gives each document its own logits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch

from . import flash
from .styles import Style, attention_of

_ROWS = 4
_SHORT = 12
# Only so many tokens at the end of a long document are compared, as logits take much memory.
_TAIL = 32
# Uncompiled FlexAttention holds all of its scores at once, which only short rows can afford.
_LONGEST_UNCOMPILED_FLEX = 2048
# A difference counts only if it is this many times what rounding alone was seen to cause.
_MARGIN = 8

CROSSES = "sees across documents"


class MismatchError(Exception):
    """What a model did wrong in a trial, as the rest of a sentence that starts with its name."""


class Trial:
    """Trials of `module`, whose decoder has `config`, for batches like the ids `sample`."""

    def __init__(self, module: Any, config: Any, sample: torch.Tensor) -> None:
        self._module, self._length, self._device = module, sample.shape[1], sample.device
        self._attention = attention_of(config)
        self._vocabulary: int = getattr(config, "vocab_size", None) or int(sample.max()) + 1
        self._generator = torch.Generator().manual_seed(0)
        # The coarsest precision that the model computes in. A GPU may multiply fp32 as TF32.
        self._eps = 2.0**-15 if self._device.type == "cpu" else 2.0**-10
        self._noise = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Prepares the model for trials, and afterwards leaves it as it was."""
        device = self._device
        is_long_flex = self._attention == "flex_attention" and (
            self._length > _LONGEST_UNCOMPILED_FLEX
        )
        with ExitStack() as stack:
            for module in self._module.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if next(module.children(), None) is None:
                    stack.enter_context(module.register_forward_hook(self._note_precision))
            if hasattr(self._module, "reshard"):
                # FSDP keeps the root's weights gathered after a forward pass without a backward.
                stack.callback(self._module.reshard)
            if "flash" in self._attention:
                stack.enter_context(flash.stand_in(self._module))
            if not is_long_flex:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            devices = [] if device.type == "cpu" else [device]
            stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
            stack.enter_context(torch.no_grad())
            # Casts that autocast cached here would have no gradient in the caller's step.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            yield

    def check(self, style: Style | None, *, documents: bool, prefix: bool) -> bool:
        """Raises `MismatchError` unless the model sees what it should, given the ids in `style`.

        Gives False if the weights are too blank to tell: no token has any effect on another.
        """
        length = max(min(self._length, _SHORT), 6)
        # An odd start puts the second document out of step with any chunks.
        start = (length // 2 - 1) | 1 if documents else 0
        lengths = [start, length - start] if documents else [length]
        ids = self._ids(_ROWS, length)

        def run(ids: torch.Tensor) -> torch.Tensor:
            return self._packed(style, ids, lengths, 2 if prefix else None)

        def effect(changed: slice, seen: slice) -> float:
            # The rows trade tokens, so that each expert of a mixture keeps about the same work.
            other = ids.clone()
            other[:, changed] = ids[:, changed].roll(1, 0)
            return float(_distance(run(other), base)[:, seen].amax(1).median())

        base, half = run(ids), _ROWS // 2
        beside_others = run(torch.cat([ids[:half], self._ids(half, length)]))
        self._noise = float(_distance(beside_others[:half], base[:half]).max())
        context = effect(slice(start, start + 1), slice(start + 1, None))
        least = _MARGIN * self._noise + 1e-4 * context + 4e-6 * float(_size(base).median())
        if effect(slice(-1, None), slice(0, -1)) > least:
            raise MismatchError("sees the tokens that it should predict, as an encoder does")
        if documents and effect(slice(0, start), slice(start, None)) > least:
            raise MismatchError(CROSSES)
        if context == 0:
            return False
        if prefix and effect(slice(start + 1, start + 2), slice(start, start + 1)) <= min(
            least, context / 100
        ):
            raise MismatchError("cannot see a prefix both ways")
        if documents:
            self._check_starts(style, ids, start, least, prefix=prefix)
        if style is not None:
            self._check_alone(style, ids, lengths, prefix=prefix)
            self._check_full_rows(style, documents=documents, prefix=prefix)
        return True

    def _check_starts(
        self, style: Style | None, ids: torch.Tensor, start: int, least: float, *, prefix: bool
    ) -> None:
        """A document's first token sees only itself, so its column hardly affects rounding."""
        ids = ids.clone()
        ids[:, start] = ids[:, 0]
        outputs = self._packed(style, ids, [start, ids.shape[1] - start], 0 if prefix else None)
        first, second = outputs[:, 0], outputs[:, start]
        if (_distance(first, second) > least + self._eps * _size(first)).all():
            raise MismatchError("counts positions from the start of the row, not of the document")

    def _check_full_rows(self, style: Style, *, documents: bool, prefix: bool) -> None:
        """Windows, chunks and effects of a token's column show only in rows of the real length."""
        length = self._length
        if documents and length > _SHORT + 1:
            self._check_alone(style, self._ids(1, length), [5, length - 12, 7], prefix=prefix)
        if style.kind in ("dense", "sparse") and length > 1:
            self._check_alone(style, self._ids(1, length), [length], prefix=prefix)

    def _check_alone(
        self, style: Style, ids: torch.Tensor, lengths: Sequence[int], *, prefix: bool
    ) -> None:
        packed = self._packed(style, ids, lengths, 0 if prefix else None)
        kept = [min(length, _TAIL) for length in lengths]
        spread = float(_distance(packed, packed.roll(1, 1)).median())
        rounding = self._eps * (32 * spread + 2 * float(_size(packed).median()))
        for document, ours in zip(ids.split(list(lengths), 1), packed.split(kept, 1), strict=True):
            alone = self._packed(None, document.contiguous(), [document.shape[1]], None)
            # A near tie among experts may go either way, so a few tokens are allowed to differ.
            error = float(_distance(ours, alone).quantile(0.75))
            if not error <= rounding + _MARGIN * self._noise:
                raise MismatchError(
                    f"gives a document in a row of {ids.shape[1]} tokens other logits than it "
                    "gets alone"
                )

    def _packed(
        self, style: Style | None, ids: torch.Tensor, lengths: Sequence[int], prefix: int | None
    ) -> torch.Tensor:
        """The outputs at the end of each document, for rows with documents of `lengths`."""
        if style and style.one_row and len(ids) > 1:
            return torch.cat([self._packed(style, row, lengths, prefix) for row in ids.split(1)])
        batch = _batch(ids, lengths, prefix)
        inputs = style.inputs(batch) if style else {"input_ids": ids, "use_cache": False}
        output = self._module(**inputs)
        if not isinstance(output, torch.Tensor):
            logits = getattr(output, "logits", None)
            output = output[0] if logits is None else logits
        if hasattr(output, "full_tensor"):
            output = output.full_tensor()
        if output.ndim != 3 or output.shape[:2] != ids.shape:
            raise MismatchError("does not give one output for each token")
        return torch.cat([part[:, -_TAIL:].float() for part in output.split(list(lengths), 1)], 1)

    def _ids(self, rows: int, length: int) -> torch.Tensor:
        """Ordinary tokens, which differ within a column. Special ones lie at either end."""
        low, count = self._vocabulary // 4, max(self._vocabulary // 2, 1)
        first = torch.randint(count, (length,), generator=self._generator, device="cpu")
        steps = torch.arange(rows, device="cpu")[:, None] * max(count // _ROWS, 1)
        return (low + (first + steps) % count).to(self._device)

    def _note_precision(self, _module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            eps = min(torch.finfo(output.dtype).eps, torch.finfo(torch.bfloat16).eps)
            self._eps = max(self._eps, eps)


def _batch(ids: torch.Tensor, lengths: Sequence[int], prefix: int | None) -> dict[str, Any]:
    """What a loader gives for such rows, where each document has a prefix of `prefix` tokens."""
    rows, device = len(ids), ids.device
    positions = torch.cat([torch.arange(n, device=device) for n in lengths]).repeat(rows, 1)
    bounds = list(accumulate(list(lengths) * rows, initial=0))
    batch = {
        "input_ids": ids,
        "position_ids": positions,
        "segment_ids": (positions == 0).cumsum(1).int(),
        "cu_seqlens": torch.tensor(bounds, dtype=torch.int32, device=device),
        "max_seqlen": max(lengths),
    }
    return batch if prefix is None else batch | {"prefix_mask": positions < prefix}


def _size(outputs: torch.Tensor) -> torch.Tensor:
    return outputs.square().mean(-1).sqrt()


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """For each token. Logits that a model rules out with infinities count as equal."""
    return _size(torch.where(first == second, 0, first - second))
