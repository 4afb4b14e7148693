"""A large model is made block by block, and comes out as transformers would have made it."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from shardmill._train import model as models
from shardmill._train import parallel, weights
from support.architectures import ARCHITECTURES, tiny_config, tiny_model
from support.paths import ROOT
from support.sweeps import sliced
from support.train_jobs import Job, train
from support.training import STEADY, assert_same_to_rounding, figures, flags

CPU = torch.device("cpu")
# It is `shardmill train`, to which every model is a large one.
LARGE = ROOT / "tests/jobs/train_large.py"
# The trainer refuses Whisper, whose encoder takes sound.
DECODERS = set(ARCHITECTURES) - {"whisper"}
# transformers cannot save and load their tiny models by itself.
UNSAVED = {"emu3", "mllama", "inkling2_text", "inkling2_loop_text"}
USUAL = ["gpt2", "gemma2", "mixtral"]
# One keeps what a constructor has drawn, and one would draw a tied weight in two ways.
ODD = ["openai-gpt", "modernbert-decoder"]
SEQ2SEQ = {
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2},
    "bart": {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2},
}


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(weights, "WHOLE_BYTES", 0)


def built(folder, *, from_scratch):
    """The trainer's model, and each matrix as it was when its block was made."""
    layout = {"fsdp": False, "tp": 1, "attention": None, "dropout": 0.0, "seed": 0}
    options = SimpleNamespace(model=str(folder), from_scratch=from_scratch, **layout)
    source = (
        weights.RandomWeights(CPU)
        if from_scratch
        else weights.PretrainedWeights(CPU, partial(parallel.own_boxes, options))
    )
    model = models.build(options, models.find_config(options), {}, source)
    assert not source.is_whole
    made = {}
    for block in parallel._blocks(model):
        source.fill(model, block)
        made |= {it: it.clone() for it in block.parameters() if it not in made}
    return model, made


def assert_same_frame(ours, theirs):
    """Their ties, their frozen weights and their buffers."""

    def frame(model):
        named, first = model.named_parameters(remove_duplicate=False), {}
        return {name: (first.setdefault(it, name), it.requires_grad) for name, it in named}

    assert frame(ours) == frame(theirs)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


@pytest.mark.parametrize("name", [*sliced(DECODERS, [*USUAL, *ODD], 3), *SEQ2SEQ])
def test_random_weights_are_drawn_as_from_config_draws_them(name, tmp_path):
    config = (
        transformers.AutoConfig.for_model(name, vocab_size=128, **SEQ2SEQ[name])
        if name in SEQ2SEQ
        else tiny_config(name)
    )
    config.save_pretrained(tmp_path)
    ours, made = built(tmp_path, from_scratch=True)
    torch.manual_seed(0)
    theirs = models._family(config).from_config(config, dtype=torch.float32)
    assert_same_frame(ours, theirs)
    for (key, own), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        # A block is sharded as soon as it is made, so no later draw may touch it.
        assert torch.equal(own, made[own]), key
        if own.numel() < 16:
            continue
        spread, error = float(other.detach().std()), 8 / math.sqrt(own.numel())
        moments = [torch.std_mean(it.detach()) for it in (own, other)]
        torch.testing.assert_close(*moments, rtol=1e-6, atol=error * spread, msg=key)
        assert torch.equal((own == 0).all(-1), (other == 0).all(-1)), key


@pytest.mark.parametrize("name", sliced(DECODERS - UNSAVED, [*USUAL, "afmoe"], 3))
def test_pretrained_weights_are_those_of_from_pretrained(name, tmp_path):
    tiny_model(name).to(torch.bfloat16).save_pretrained(tmp_path)
    ours, _ = built(tmp_path, from_scratch=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_frame(ours, theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    if models.is_decided_by(transformers.AutoConfig.from_pretrained(tmp_path)):
        # A resume builds it from the config, and loads all of its state from the checkpoint.
        blank, _ = built(tmp_path, from_scratch=True)
        blank.load_state_dict(ours.state_dict())
        assert_same_frame(blank, ours)
        assert blank.config.to_json_string() == ours.config.to_json_string()


def test_files_that_break_a_tie_or_lack_a_weight_load_as_in_transformers(tmp_path):
    model = tiny_model("llama", tie_word_embeddings=False)
    stored = model.state_dict()
    del stored[lacking := "model.layers.1.mlp.up_proj.weight"]
    model.config.tie_word_embeddings = True
    model.save_pretrained(tmp_path, state_dict=dict(stored))
    loaded = built(tmp_path, from_scratch=False)[0].state_dict()
    assert float(loaded.pop(lacking).std()) == pytest.approx(0.02, rel=0.2)
    torch.testing.assert_close(loaded, stored, rtol=0, atol=0)


def train_large(given, ranks, least_timeout=0):
    """The steps of a job, and the largest share of the weights that a rank held as it began."""
    with Job([*given, "--json"], ranks, LARGE) as job:
        lines = list(job)
        job.wait(0)
    assert min(line["timeout"] for line in lines if "held" in line) > least_timeout
    held = max(line["held"] for line in lines if "held" in line)
    return {line["step"]: line for line in lines if "step" in line}, held


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], ["--from-scratch"]], ids=["pretrained", "from scratch"])
def test_no_rank_holds_the_whole_model_and_no_layout_changes_it(words, tmp_path, start):
    sizes = {"vocab_size": 257, "num_hidden_layers": 8, "intermediate_size": 250}
    tiny_model("llama", tie_word_embeddings=bool(start), **sizes).save_pretrained(
        tmp_path / "model"
    )

    def given(name, *more, steps=2):
        more = [*start, *STEADY, *more]
        return flags(words / "data", tmp_path / name, *more, model=tmp_path / "model", steps=steps)

    alone = train_large(given("alone"), 1)[0] if start else train(given("alone"))
    first, held = train_large(given("run", "--tp", 2, "--hang-timeout", "2h", steps=1), 4, 2 * 3600)
    assert held < 0.6
    # A resume takes its weights from the checkpoint alone.
    (tmp_path / "model/model.safetensors").unlink()
    resumed, held = train_large(given("run", "--fsdp", "--hang-timeout", "2h"), 2, 2 * 3600)
    assert held < 0.8 and list(resumed) == [2]
    assert_same_to_rounding(first | resumed, alone)


@pytest.mark.slow
def test_a_large_mixture_of_experts_is_tried_once_it_is_sharded(words, tmp_path):
    balanced = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    tiny_model("mixtral", vocab_size=256, **balanced).save_pretrained(folder := tmp_path / "model")

    def given(name, *more):
        more = ["--document-masks", "--micro-batch-size", 2, *more]
        return flags(words / "data", tmp_path / name, *more, model=folder, steps=1)

    lines, _ = train_large(given("run", "--fsdp", "--bf16", "--activation-checkpointing"), 2)
    assert figures(lines) == pytest.approx(figures(train(given("alone"))), rel=2e-2)
