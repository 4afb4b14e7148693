"""With `model_inputs`, a packed document gets its own logits, or the model is refused by name."""

import re
from itertools import pairwise

import peft
import pytest
import torch
import transformers

from shardmill import InvalidError, Loader, micro_batches, model_inputs
from support import fake_flash
from support.architectures import ARCHITECTURES, VOCAB, WINDOW, tiny_config, tiny_model
from support.commands import run, torchrun
from support.loader import counting_dataset
from support.paths import JOBS, ROOT
from support.sweeps import sliced

pytestmark = pytest.mark.slow

ROW = 5 * WINDOW

# These take neither document masks nor a prefix.
RECURRENT = """bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid inkling2_loop_text
    inkling2_text inkling_text jamba kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba mamba2 minimax
    nemotron_h olmo_hybrid qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen4
    qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rwkv xlstm zamba
    zamba2 zaya"""
WITHOUT_MASKS = "bloom blt cpmant deepseek_v4 kolibri1_1 openai-gpt prophetnet reformer xlm xlnet"
# These take no document masks.
WITHOUT_POSITIONS = """bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus
    plbart trocr"""
# These take document masks one row at a time, and no prefix.
ONE_ROW = "axk2 deepseek_v32 dots3_note dots3_note_text glm_moe_dsa hy_v4"
NO_PREFIX = "gpt_neo"
# Under flash attention these take no document masks, or take them one row at a time.
NO_FLASH = "falcon gpt_neo"
FLASH_ONE_ROW = "nemotron stablelm"
# In float32 these round by as much as is allowed, so they are compared in float64.
IMPRECISE = "dory"
# By default transformers itself refuses flash attention for these.
FOR_FLASH = {
    "gemma4_unified": {"text_config": {"use_bidirectional_attention": None}},
    "hrm_text": {"prefix_lm": False},
}


def names(*lists):
    return set(" ".join(lists).split())


def cases(*always):
    return pytest.mark.parametrize("name", sliced(ARCHITECTURES, always, count=3))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return counting_dataset(tmp_path_factory.mktemp("data"), range(1, 2000), longest=30)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def packed(data, **options):
    """Three rows with padding, in which documents are longer than a window and start anywhere."""
    options = {"packing": "best_fit", "document_masks": True} | options
    batch = next(Loader(data, ROW, 3, **options))
    return batch | {"input_ids": 3 + batch["input_ids"] * 7 % (VOCAB - 8)}


def logits(model, batch, rows=3):
    parts = [model(**model_inputs(part, model)).logits for part in micro_batches(batch, rows)]
    return torch.cat(parts).flatten(0, 1)


def alone(model, batch):
    ids, bounds = batch["input_ids"].flatten(), list(pairwise(batch["cu_seqlens"].tolist()))
    assert any(start % WINDOW and end - start > WINDOW for start, end in bounds)
    documents = [ids[None, start:end].clone() for start, end in bounds]
    return torch.cat([model(input_ids=it, use_cache=False).logits[0] for it in documents])


def assert_own_logits(model, batch, rows=3):
    if model.config.model_type in names(IMPRECISE):
        model.double()
    torch.testing.assert_close(logits(model, batch, rows), alone(model, batch), atol=3e-4, rtol=0)


def assert_refused(model, batch, reason=""):
    with pytest.raises(InvalidError, match=f"{type(model).__name__} .*cannot take.*{reason}"):
        model_inputs(batch, model)


def assert_right_or_refused(model, batch, refused, one_row):
    if refused:
        return assert_refused(model, batch)
    if one_row:
        assert_refused(model, batch, r"use micro_batches\(batch, 1\)")
    return assert_own_logits(model, batch, 1 if one_row else 3)


@cases("mistral", "gemma2", "gemma3_text", "llama4_text", "bloom", "mpt", "lfm2", "deepseek_v32")
def test_a_packed_document_gets_its_own_logits(data, name):
    refused = name in names(RECURRENT, WITHOUT_MASKS, WITHOUT_POSITIONS)
    for attention in None, "eager":
        model = tiny_model(name, attention)
        assert_right_or_refused(model, packed(data), refused, name in names(ONE_ROW))


@cases("mistral", "gemma2", "llama4_text", "gpt_neo")
def test_a_prefix_is_seen_both_ways_and_keeps_the_window(data, name):
    model, batch = tiny_model(name), packed(data, objective="prefix_lm")
    if name in names(RECURRENT, WITHOUT_MASKS, WITHOUT_POSITIONS, ONE_ROW, NO_PREFIX):
        return assert_refused(model, batch)
    # A prefix of one token changes nothing, so transformers' causal logits are the reference.
    assert_own_logits(model, batch | {"prefix_mask": batch["position_ids"] == 0})
    batch["prefix_mask"] = batch["position_ids"] < 3
    changed = batch | {"input_ids": batch["input_ids"].masked_fill(batch["position_ids"] == 2, 5)}
    moved = (logits(model, changed) - logits(model, batch)).abs().amax(1) > 1e-5
    starts = batch["cu_seqlens"][:-1]
    return torch.testing.assert_close(moved[starts], batch["cu_seqlens"].diff() > 2)


FLASH = [
    name
    for name in ARCHITECTURES
    if transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
        transformers.CONFIG_MAPPING[name]
    ]._supports_flash_attn
]


@pytest.mark.parametrize("name", sliced(FLASH, ["falcon", "gpt_neo", "llama", "mistral"], 3))
def test_the_same_holds_under_flash_attention(data, name, monkeypatch):
    fake_flash.install(monkeypatch)
    model = tiny_model(name, fake_flash.NAME, **FOR_FLASH.get(name, {}))
    refused = name in names(RECURRENT, WITHOUT_MASKS, WITHOUT_POSITIONS, NO_FLASH)
    assert_right_or_refused(model, packed(data), refused, name in names(ONE_ROW, FLASH_ONE_ROW))
    assert model.config._attn_implementation == fake_flash.NAME


def test_flash_attention_takes_no_slice_and_no_prefix(data, monkeypatch):
    fake_flash.install(monkeypatch)
    model = tiny_model("llama", fake_flash.NAME)
    with pytest.raises(InvalidError, match=r"LlamaForCausalLM .*context-parallel slice"):
        model_inputs(packed(data, rank=0, world_size=1, context_rank=1, context_size=2), model)
    assert_refused(model, packed(data, objective="prefix_lm"), "try sdpa")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["mistral", "gemma2", "llama4_text"])
@pytest.mark.parametrize("objective", ["causal", "prefix_lm"])
def test_the_same_holds_under_flex_attention(data, name, objective):
    batch = packed(data, objective=objective)
    with torch.compiler.set_stance("force_eager"):
        flexible = logits(tiny_model(name, "flex_attention"), batch)
    torch.testing.assert_close(
        flexible, logits(tiny_model(name, "eager"), batch), atol=3e-4, rtol=0
    )
    if objective == "causal":
        assert_own_logits(tiny_model(name, "eager"), batch)


def test_the_manual_lists_what_is_refused():
    manual = (ROOT / "docs/models.md").read_text()
    listed = set(re.findall(r"`([\w-]+)`", manual.partition("## Refused models")[2]))
    lists = RECURRENT, WITHOUT_MASKS, WITHOUT_POSITIONS, ONE_ROW, NO_PREFIX, NO_FLASH, FLASH_ONE_ROW
    assert listed & set(ARCHITECTURES) == names(*lists)


def test_falcon_keeps_its_alibi(data):
    for attention in "sdpa", "eager":
        assert_own_logits(tiny_model("falcon", attention, alibi=True), packed(data))


LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {"is_decoder": False}),
        ("llama", {"rope_parameters": LONG_ROPE}),
        ("llama4_text", {"floor_scale": 16, "attn_scale": 2.0}),
    ],
)
def test_a_setting_that_breaks_packing_is_refused(data, name, settings):
    assert_refused(tiny_model(name, **settings), packed(data))


def test_llama4_takes_rows_up_to_the_column_at_which_it_scales_attention(data):
    assert_own_logits(tiny_model("llama4_text", floor_scale=ROW + 1), packed(data))
    assert_refused(tiny_model("llama4_text", floor_scale=ROW), packed(data), f"to {ROW - 1}")


def test_long_chunks_start_with_each_document(data):
    model = tiny_model("llama4_text", attention_chunk_size=ROW - 2)
    assert_own_logits(model, packed(data, packing="concat"))


class Smeared(transformers.LlamaForCausalLM):
    """Each token takes in a little of the one before it."""

    def forward(self, input_ids, **others):
        embeds = self.model.embed_tokens(input_ids)
        embeds[:, 1:] += 0.02 * embeds[:, :-1].clone()
        return super().forward(inputs_embeds=embeds, **others)


class Columned(transformers.LlamaForCausalLM):
    """Late columns of a row have an embedding of their own, whatever `position_ids` says."""

    def forward(self, input_ids, **others):
        embeds = self.model.embed_tokens(input_ids)
        embeds[:, 3 * WINDOW :] += 0.1
        return super().forward(inputs_embeds=embeds, **others)


class Narrowed(transformers.LlamaForCausalLM):
    """It has a window that its config does not tell of, and that a given mask would replace."""

    def forward(self, input_ids, attention_mask=None, **others):
        if attention_mask is None:
            place = torch.arange(input_ids.shape[1])
            back = (place[:, None] - place)[None, None]
            attention_mask = (back >= 0) & (back < 2 * WINDOW)
        return super().forward(input_ids, attention_mask, **others)


@pytest.mark.parametrize("kind", [Smeared, Columned, Narrowed])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_unknown_architecture_is_not_silently_wrong(data, kind, dtype):
    model = kind(tiny_config("llama"))
    model.load_state_dict(tiny_model("llama").state_dict())
    assert_refused(model.to(dtype), packed(data))


def test_positions_that_are_ignored_show_in_fresh_bfloat16_weights(data):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("plbart"))
    assert_refused(model.bfloat16(), packed(data), "counts positions from the start of the row")


def test_blank_weights_do_not_settle_the_matter(data):
    model, batch = tiny_model("bloom"), packed(data)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    for layer in model.transformer.h:
        layer.self_attention.dense.weight.zero_()
    assert_own_logits(model, batch)
    model.load_state_dict(weights)
    assert_refused(model, batch)


@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "qwen3_moe", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_rounding_is_no_reason_to_refuse(data, name, autocast):
    model, batch = tiny_model(name), packed(data)
    expected = alone(model, batch)
    with torch.autocast("cpu", enabled=autocast):
        found = logits(model if autocast else model.bfloat16(), batch)
    assert (found - expected).abs().median() < 0.05 * expected.std()


def test_a_model_is_tried_once_and_left_as_it_was(data):
    model, batch, calls = tiny_model("mistral", attention_dropout=0.5).train(), packed(data), []
    model.model.norm.eval()
    model.register_forward_hook(lambda *_: calls.append(1))
    modes, seed = [module.training for module in model.modules()], torch.get_rng_state()
    with torch.enable_grad(), torch.autocast("cpu"):
        inputs = model_inputs(batch, model)
        assert torch.equal(torch.get_rng_state(), seed)
        model(**inputs).logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert [module.training for module in model.modules()] == modes
    calls.clear()
    for part in micro_batches(batch, 2):
        model_inputs(part, model)
    assert not calls


def test_masks_need_the_model(data):
    with pytest.raises(InvalidError, match=r"call model_inputs\(batch, model\)"):
        model_inputs(packed(data))


@pytest.mark.parametrize("wrapper", ["peft", "compile"])
def test_a_wrapped_model_keeps_its_window_or_its_refusal(data, wrapper):
    def wrapped(name, targets):
        if wrapper == "compile":
            return torch.compile(tiny_model(name), backend="eager")
        lora = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(tiny_model(name), lora)

    model, batch = wrapped("mistral", ["q_proj", "v_proj"]), packed(data)
    with torch.compiler.set_stance("force_eager"):
        expected = alone(model, batch)
    torch.testing.assert_close(logits(model, batch), expected, atol=3e-4, rtol=0)
    with pytest.raises(InvalidError, match="BloomForCausalLM"):
        model_inputs(batch, wrapped("bloom", ["dense"]))


def test_a_model_that_is_spread_among_ranks_keeps_its_window(data):
    run(torchrun(2, JOBS / "loader_wrappers.py", data))
