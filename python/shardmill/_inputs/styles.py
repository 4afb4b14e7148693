"""The ways in which a model can be told of a batch's documents and prefixes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from .._batch import dense, sparse, visibility


@dataclass(frozen=True)
class Span:
    """How far a layer's attention reaches. By default it has no limit."""

    window: int | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class Style:
    """One way to make a model's keyword arguments."""

    # With "positions" the model makes its own masks, and finds the documents by their positions.
    kind: Literal["positions", "bounds", "dense", "sparse"]
    # The span of the one mask, or that of each type of layer.
    spans: Span | Mapping[str, Span] = Span()
    dtype: torch.dtype | None = None
    first_position: int = 0
    # Some models take the bounds of documents only for a batch of one row.
    one_row: bool = False

    def inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {"input_ids": batch["input_ids"], "use_cache": False}
        if (positions := batch.get("position_ids")) is not None:
            first = self.first_position
            inputs["position_ids"] = positions + first if first else positions
        if self.kind == "bounds":
            longest = int(batch["max_seqlen"])
            for side in "qk":
                inputs[f"cu_seq_lens_{side}"] = batch["cu_seqlens"]
                inputs[f"max_length_{side}"] = longest
        elif self.kind != "positions":
            inputs["attention_mask"] = (
                self._mask(batch, self.spans)
                if isinstance(self.spans, Span)
                else {name: self._mask(batch, span) for name, span in self.spans.items()}
            )
        return inputs

    def _mask(self, batch: Mapping[str, Any], span: Span) -> Any:
        sees, ids = visibility(batch, span.window, span.chunk), batch["input_ids"]
        return sparse(sees, ids) if self.kind == "sparse" else dense(sees, ids, self.dtype)


def candidates(model: Any, attention: str, length: int, *, prefix: bool) -> list[Style]:
    """The styles that may suit `model` on rows of `length`, the likeliest first."""
    if "flash" in attention:
        styles = [Style("bounds")]
    else:
        kind: Literal["dense", "sparse"] = "sparse" if attention == "flex_attention" else "dense"
        config, dtype = text_config(model), getattr(model, "dtype", None)
        # The model's own masks come first, as they keep any pattern that its config hides from us.
        # But its chunks start with the row, which a trial can miss where they are long.
        has_chunks = _limit(config, "attention_chunk_size", length) is not None
        styles = [] if prefix or has_chunks else [Style("positions")]
        styles += [Style(kind, spans, dtype) for spans in _spans(config, length)]
    # RoBERTa and its kin count their positions from just past the id of the padding token.
    embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
    if (padding := getattr(embeddings, "padding_idx", None)) is not None:
        styles = [replace(style, first_position=padding + 1) for style in styles] + styles
    return styles if prefix else [*styles, Style("bounds", one_row=True)]


def attention_of(config: Any) -> str:
    return str(getattr(config, "_attn_implementation", ""))


def text_config(model: Any) -> Any:
    """The config of the model's decoder, or None for a model that is not from transformers."""
    config = getattr(model, "config", None)
    return config.get_text_config() if config and hasattr(config, "get_text_config") else config


def _limit(config: Any, name: str, length: int) -> int | None:
    """The config's size of that name, if it has any effect on rows of `length`."""
    size = getattr(config, name, None)
    return size if isinstance(size, int) and 0 < size < length else None


def _spans(config: Any, length: int) -> list[Span | Mapping[str, Span]]:
    local = {
        "sliding_attention": Span(window=_limit(config, "sliding_window", length)),
        "chunked_attention": Span(chunk=_limit(config, "attention_chunk_size", length)),
    }
    layers = getattr(config, "layer_types", None) or [n for n in local if local[n] != Span()]
    spans = {name: local.get(name, Span()) for name in layers}
    distinct = set(spans.values())
    if len(distinct) > 1:
        return [spans]
    # A config may name a window that its model does not use.
    return list(dict.fromkeys([*distinct, Span()]))
