"""The loader and the batch helpers read nothing back from a device."""

import types

import pytest
import torch
import transformers

import shardmill
from shardmill import _cuda, _host, _layout
from shardmill._inputs.styles import Style
from support.device_waits import DeviceWaits
from support.loader import counting_dataset

MODES = [
    {"document_masks": True},
    {"document_masks": True, "objective": "prefix_lm", "packing": "best_fit"},
    {"packing": "none"},
]


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return counting_dataset(tmp_path_factory.mktemp("web"), range(1, 3000))


def on_device(web, waits, monkeypatch, **mode):
    """A loader whose batches are uploaded, to tensors that `waits` watches."""

    def upload(tensor, _device):
        waits.place(copy := tensor.clone())
        return copy

    monkeypatch.setattr(_cuda, "upload", upload)
    loader = shardmill.Loader(web, 32, 6, **mode)
    loader._feed = _cuda.Feed(torch.empty(0))
    return loader


def test_the_mode_sees_each_kind_of_wait_and_only_on_the_device():
    reads = [int, bool, torch.nonzero, lambda x: x.tolist(), lambda x: x.cpu(), lambda x: x[x > 0]]
    device, host = torch.ones(1), torch.ones(1)
    with DeviceWaits([device]) as waits:
        for count, read in enumerate(reads, 1):
            read(host + 1)
            assert len(waits.seen) == count - 1
            read((device + host)[torch.tensor([0])])
            assert len(waits.seen) == count


@pytest.mark.parametrize("kind", ["dense", "sparse", "bounds"])
def test_no_kind_of_mask_waits(web, monkeypatch, kind):
    waits, style = DeviceWaits(), Style(kind)
    loader = on_device(web, waits, monkeypatch, **MODES[0])
    with waits:
        for part in shardmill.micro_batches(next(loader), 4):
            assert waits.holds(part["cu_seqlens"]) and style.inputs(part)
            shardmill.attention_mask(dict(part))
    assert waits.seen == []


@pytest.mark.parametrize("mode", MODES)
def test_a_step_waits_for_nothing_once_the_model_has_been_tried(web, monkeypatch, mode):
    waits = DeviceWaits()
    loader = on_device(web, waits, monkeypatch, **mode)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=loader.vocab_size, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    shardmill.model_inputs(loader.batch_at(1), model)
    with waits:
        batch = next(loader)
        counts, total = loader._counts_of(batch), loader.global_loss_tokens(batch)
        parts = shardmill.micro_batches(batch, 4)
        for part in parts:
            shardmill.model_inputs(part, model)
    assert waits.seen == [] and waits.holds(total)
    assert counts == (total, 6 * 32)
    arrays = shardmill.Loader(web, 32, 6, framework="numpy", **mode).batch_at(1)
    for part, right in zip(parts, shardmill.micro_batches(arrays, 4), strict=True):
        assert {n: it.tolist() for n, it in part.items()} == {n: right[n].tolist() for n in right}


def test_a_batch_that_the_user_has_moved_is_read_once_for_all_its_micro_batches(web):
    batch = next(shardmill.Loader(web, 32, 6, document_masks=True))
    with DeviceWaits() as waits:
        for part in shardmill.micro_batches(waits.place_batch(batch), 1):
            shardmill.attention_mask(part)
    assert len(waits.seen) == 1


def test_the_hosts_copy_ends_with_a_write_or_with_its_tensor(web, monkeypatch):
    loader = on_device(web, DeviceWaits(), monkeypatch, document_masks=True)
    known = set(_host._COPIES)
    batch = next(loader)
    batch["loss_tokens"].fill_(3)
    assert loader._counts_of(batch)[0] == 3
    with torch.inference_mode():
        assert len(shardmill.micro_batches(next(loader), 2)) == 3
    del batch
    assert set(_host._COPIES) <= known


def test_a_count_that_nccl_has_summed_is_not_read_back(web, monkeypatch):
    """The meta device stands for the GPU, and refuses any copy to the host."""
    nccl = types.SimpleNamespace(
        get_backend_config=lambda group: "meta:nccl",
        get_world_size=lambda: 2,
        all_reduce=lambda total, group: summed.append(total.device.type),
    )
    loader, summed = shardmill.Loader(web, 32, 6, rank=0, world_size=2), []
    batch = next(loader)
    monkeypatch.setattr(_layout, "distributed", lambda: nccl)
    assert loader.global_loss_tokens(batch).is_meta and summed == ["meta"]


def test_no_batch_is_taken_during_a_capture(web, monkeypatch):
    loader = on_device(web, DeviceWaits(), monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(_cuda, "is_capturing", lambda device: True)
        with pytest.raises(shardmill.InvalidError, match="outside the capture"):
            next(loader)
    assert next(loader)["step"] == 1


def test_a_compiled_step_is_not_compiled_again_for_each_batch(web, monkeypatch):
    loader = on_device(web, DeviceWaits(), monkeypatch, document_masks=True)
    masked = torch.compile(lambda batch: shardmill.attention_mask(batch), backend="eager")
    batches = [next(loader) for _ in range(12)]
    with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
        for batch in batches:
            assert torch.equal(masked(batch), shardmill.attention_mask(batch))
