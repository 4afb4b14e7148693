"""The keyword arguments with which a transformers model sees only what it should.

Architectures differ in how they must be told of documents and prefixes, and most fail in silence
when they are told in another way. `styles.py` has the ways, `trial.py` tries one on a model, and
`choose.py` finds the one that works, once for each model.
"""

from collections.abc import Mapping
from typing import Any

from .._batch import check_maskable
from .._errors import InvalidError


def model_inputs(batch: Mapping[str, Any], model: Any = None) -> dict[str, Any]:
    """The keyword arguments with which a transformers model sees only what it should.

    With document masks or a prefix, the first call runs `model` on a few trial rows, and refuses
    one that would not give each document the logits that it gets alone. If the model is sharded,
    all ranks must make that call. Compute the loss from the logits and `batch["targets"]`.
    """
    inputs = {"input_ids": batch["input_ids"], "use_cache": False}
    if "decoder_input_ids" in batch:
        return inputs | {name: batch[name] for name in ("attention_mask", "decoder_input_ids")}
    if "segment_ids" not in batch and "prefix_mask" not in batch:
        return inputs | ({"position_ids": batch["position_ids"]} if "position_ids" in batch else {})
    if model is None:
        check_maskable(batch)
        raise InvalidError(
            "the arguments for document masks or a prefix depend on the model; call "
            "model_inputs(batch, model), or attention_mask(batch) for attention of your own"
        )
    from .choose import inputs_for, name_of

    try:
        check_maskable(batch)
    except InvalidError as error:
        raise InvalidError(f"{name_of(model)} cannot take this batch: {error.args[0]}") from None
    if "segment_ids" in batch and "position_ids" not in batch:
        raise InvalidError("the batch has lost its position_ids; pass on all that the loader gave")
    masked: dict[str, Any] = inputs_for(model, batch)
    return masked
