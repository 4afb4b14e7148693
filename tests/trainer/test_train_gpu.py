"""What `shardmill train` does for a GPU's sake, as far as the CPU can show it."""

from contextlib import nullcontext

import pytest
import torch

from shardmill import InvalidError, Loader, model_inputs
from shardmill._train import group
from shardmill._train.masks import lean_masks
from support.architectures import LAYERS, tiny_model
from support.paths import ROOT
from support.train_jobs import Job, train
from support.training import figures, flags, saved_steps

LATE = ROOT / "tests/jobs/train_late.py"


@pytest.mark.parametrize(
    ("gpus", "variables", "expected"),
    [
        (0, {"LOCAL_WORLD_SIZE": "2"}, "cpu"),
        (0, {"CUDA_VISIBLE_DEVICES": "-1"}, "cpu"),
        (8, {"LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "3"}, "cuda:3"),
        (2, {"LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "0"}, "has 4 ranks and only 2 GPU"),
        (1, {"LOCAL_RANK": "1"}, "has 2 ranks and only 1 GPU"),
        (0, {"CUDA_VISIBLE_DEVICES": "0,1"}, "finds no GPU"),
    ],
)
def test_too_few_gpus_is_an_error(monkeypatch, gpus, variables, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidError, match=expected) if " " in expected else nullcontext():
        assert str(group.choose_device()) == expected


def test_a_node_without_the_gpus_that_another_has_is_an_error(monkeypatch):
    (store := torch.distributed.HashStore()).set("shardmill/device", "cuda")
    monkeypatch.setattr(group, "rendezvous", lambda _: iter([(store, 8, 16)]))
    with pytest.raises(InvalidError, match="rank 8 has no GPU and another rank has one"):
        group.start_group()


@pytest.mark.parametrize("objective", ["causal", "prefix_lm"])
def test_all_layers_share_one_dense_mask_and_compute_the_same(words, objective):
    model, length = tiny_model("llama", vocab_size=256), 37
    batch = next(Loader(words / "data", length, 2, document_masks=True, objective=objective))

    def masks_and_gradients(context):
        kept = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda it: kept.append(it) or it, lambda it: it
        )
        with context, torch.autocast("cpu", torch.bfloat16), hooks:
            logits = model(**model_inputs(batch, model)).logits
        masks = {it.data_ptr() for it in kept if it.shape[-2:] == (length, length)}
        return len(masks), torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    usual, expected = masks_and_gradients(nullcontext())
    lean, gradients = masks_and_gradients(lean_masks(has_documents=True))
    assert (usual, lean) == (LAYERS, 1)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "more"),
    [(1, []), (2, ["--fsdp", "--bf16", "--document-masks"])],
    ids=["alone", "fsdp"],
)
def test_the_host_waits_only_after_the_first_step_and_for_a_save(words, tmp_path, ranks, more):
    def given(name):
        common = ["--micro-batch-size", 2, "--save-every", 6, *more]
        return flags(words / "data", tmp_path / name, *common, steps=9)

    with Job([*given("late"), "--json"], ranks, LATE) as job:
        lines = list(job)
        job.wait(0)
    waits = [line for line in lines if "waits" in line]
    assert {line["after"] for line in waits} == {1, 6, 9}, waits
    assert saved_steps(tmp_path / "late") == [6, 9]
    late = {line["step"]: line for line in lines if "step" in line}
    assert figures(late) == pytest.approx(figures(train(given("now"), ranks)), rel=1e-6)


@pytest.mark.slow
def test_each_attention_and_mixed_precision_only_round_the_losses(words, tmp_path):
    def given(name, *more):
        return flags(words / "data", tmp_path / name, "--document-masks", *more, steps=3)

    usual = figures(train(given("usual")))
    mixed = figures(train(given("mixed", "--attention", "eager", "--bf16", "--tp", 2), 2))
    assert mixed != usual and mixed == pytest.approx(usual, rel=2e-2)
    with Job(given("flex", "--attention", "flex_attention")) as job:
        assert [line["loss"] for line in job] == usual[::2]
        assert "flex_attention trains only on a GPU" in job.wait(0)
    with Job(given("flash", "--attention", "flash_attention_2")) as job:
        assert "give --bf16" in job.wait(2)


@pytest.mark.slow
def test_a_launcher_with_one_rank_gets_a_real_group_and_its_run_replays(
    words, tmp_path, monkeypatch
):
    given = flags(words / "data", tmp_path / "plain", "--bf16", "--fsdp", steps=3)
    autocast = figures(train(given))
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "one")
    mixed = figures(train(flags(words / "data", tmp_path / "run", "--bf16", "--fsdp", steps=3)))
    assert mixed != autocast and mixed == pytest.approx(autocast, rel=2e-2)
    [verdict] = train([tmp_path / "run", "--step", 3], program="replay").values()
    assert verdict["repeats"]
