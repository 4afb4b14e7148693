"""The transformers `Trainer` and TRL's `SFTTrainer`, against plain loops and unbroken runs."""

import json
import math
import os
import signal

import pytest
import torch
import transformers

import shardmill
from shardmill.integrations.transformers import Trainer, TrainerMixin
from support import in_trainers as job
from support.paths import JOBS
from support.training import status

pytestmark = pytest.mark.slow
full = pytest.mark.full

SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
QUIET = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4}


@pytest.fixture
def data(words):
    return words / "data"


def trainer(folder, loader, settings, kind=Trainer, model=None, **more):
    arguments = transformers.TrainingArguments(str(folder), **SGD | QUIET | settings)
    return kind(model or job.llama(), arguments, train_dataset=loader, **more)


def sft(folder, loader, words, settings, **more):
    import trl

    class SFTTrainer(TrainerMixin, trl.SFTTrainer):
        pass

    file = str(words / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<|endoftext|>")
    arguments = trl.SFTConfig(str(folder), bf16=False, **SGD | QUIET | settings)
    more |= {"train_dataset": loader, "processing_class": tokenizer}
    return SFTTrainer(job.llama(pad_token_id=0), arguments, **more)


def logged(trainer, name="loss"):
    return {line["step"]: line[name] for line in trainer.state.log_history if name in line}


class At(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.step = None
            self.action(control)


@pytest.mark.parametrize(
    "variant", ["plain", *(pytest.param(it, marks=full) for it in ("sft", "deepspeed", "fsdp"))]
)
def test_two_ranks_are_killed_and_resume(data, tmp_path, variant):
    job.assert_resumes(JOBS / "in_transformers.py", data, tmp_path, variant)
    assert status(tmp_path / "one")["state"] == "finished"


@full
def test_a_lost_node_costs_one_step(data, tmp_path):
    job.assert_recovers(JOBS / "in_transformers.py", data, tmp_path, "plain")


@full
@pytest.mark.parametrize("variant", ["deepspeed", "fsdp"])
def test_a_sharded_model_gets_its_best_weights_back(data, tmp_path, variant):
    _, figures = job.run_job(JOBS / "in_transformers.py", [data, tmp_path, "best", variant], 2)
    assert figures[0, "best"] < job.STEPS
    assert figures[0, "loaded"] == figures[0, "wanted"]


class OwnMean(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"]).logits
        return torch.nn.functional.cross_entropy(logits.mT, inputs["shift_labels"])


@full
@pytest.mark.parametrize("kind", [Trainer, OwnMean])
def test_accumulation_gives_the_loss_of_the_whole_batch(data, tmp_path, kind):
    # The last batch has micro-batches of nothing but padding.
    loader, reference = job.held_out(data), job.llama()
    assert (loader.batch_at(len(loader))["targets"][-2:] == -100).all()
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    ours = trainer(tmp_path, loader, settings, kind)
    next(iter(ours.get_train_dataloader()))
    assert ours.train().global_step == len(loader)
    losses = job.plain_loop(reference, loader, len(loader))
    assert list(logged(ours).values()) == pytest.approx(losses, rel=1e-5)
    job.assert_same_weights(ours.model, reference)


@full
@pytest.mark.parametrize("case", ["smoothing", "function"])
def test_a_loss_that_shifts_the_labels_matches_the_stock_trainer(data, tmp_path, case):
    def function(outputs, labels, num_items_in_batch):
        return ours.model.loss_function(outputs.logits, labels, 200, num_items_in_batch)

    loader, rows = job.uneven_loader(data), []
    for batch in map(loader.batch_at, (1, 2, 3)):
        has_loss = torch.nn.functional.pad(batch["targets"][:, :-1] != -100, (1, 0))
        labels = batch["input_ids"].where(has_loss, -100)
        rows += [
            {"input_ids": a, "labels": b} for a, b in zip(batch["input_ids"], labels, strict=True)
        ]
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    settings["label_smoothing_factor"] = 0.1 if case == "smoothing" else 0
    more = {"compute_loss_func": function} if case == "function" else {}
    ours = trainer(tmp_path / "ours", loader, settings, **more)
    ours.train()
    settings |= {"train_sampling_strategy": "sequential", "save_strategy": "no"}
    stock = trainer(tmp_path / "stock", rows, settings, transformers.Trainer, **more)
    stock.train()
    assert logged(ours) == pytest.approx(logged(stock), rel=1e-5)
    job.assert_same_weights(ours.model, stock.model)


class Own(torch.nn.Module):
    """A model that is not from transformers, and shifts its labels or does not."""

    def __init__(self, shift):
        super().__init__()
        torch.manual_seed(0)
        self.shift, self.table = shift, torch.nn.Embedding(200, 200)

    def forward(self, input_ids, labels=None, use_cache=False):
        logits, loss = self.table(input_ids), None
        if labels is not None:
            predicted = logits[:, : logits.shape[1] - self.shift]
            loss = torch.nn.functional.cross_entropy(predicted.mT, labels[:, self.shift :])
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def other_model(name):
    torch.manual_seed(0)
    if name == "bart":
        sizes = {"d_model": 16, "decoder_ffn_dim": 16, "decoder_layers": 1, "dropout": 0.0}
        return transformers.BartForCausalLM(transformers.BartConfig(vocab_size=200, **sizes))
    if name == "t5":
        sizes = {"d_model": 16, "d_ff": 16, "num_layers": 1, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=400, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)
    return Own(shift=int(name == "shifting"))


@full
@pytest.mark.parametrize("name", ["bart", "t5", "shifting", "unshifting"])
def test_each_model_gets_the_labels_that_its_loss_expects(data, tmp_path, name):
    # No row is full, so none has a last target to lose.
    objective = {"objective": "span_corruption"} if name == "t5" else {"packing": "none"}
    loader, reference = shardmill.Loader(data, 64, 8, **objective), other_model(name)
    settings = {"max_steps": 2, "per_device_train_batch_size": 2}
    ours = trainer(tmp_path, loader, settings, model=other_model(name))
    ours.train()
    losses = job.plain_loop(reference, loader, 2)
    assert list(logged(ours).values()) == pytest.approx(losses, rel=1e-5)


@pytest.fixture
def chats(words, tmp_path):
    template = "{% for turn in messages %}{{ turn.content }} {{ eos_token }}{% endfor %}"
    file = str(words / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=file, eos_token="<|endoftext|>", chat_template=template
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    with (tmp_path / "chats.jsonl").open("w") as lines:
        for n in range(2, 150):
            texts = {"user": f"w{n} w{n + 1}", "assistant": " ".join([f"w{n + 2}"] * (1 + n % 5))}
            turns = [{"role": role, "content": text} for role, text in texts.items()]
            print(json.dumps({"messages": turns}), file=lines)
    shardmill.ingest(
        tmp_path / "chats.jsonl",
        tmp_path / "tokenizer",
        tmp_path / "chats",
        messages_field="messages",
    )
    return tmp_path / "chats"


@full
@pytest.mark.parametrize("kind", ["plain", "sft"])
def test_packed_conversations_do_not_see_each_other(chats, words, tmp_path, kind):
    loader, settings = shardmill.Loader(chats, 32, 4), {"max_steps": 1}
    settings["per_device_train_batch_size"] = 2
    if kind == "sft":
        ours = sft(tmp_path / "run", loader, words, settings | {"assistant_only_loss": True})
    else:
        ours = trainer(tmp_path / "run", loader, settings, model=job.llama(pad_token_id=0))
    ours.train()

    batch, model, total = loader.batch_at(1), job.llama(pad_token_id=0), 0
    assert batch["segment_ids"].max() > 2
    for row, segments in enumerate(batch["segment_ids"]):
        for segment in range(1, segments.max() + 1):
            alone = {
                it: batch[it][row, segments == segment][None] for it in ("input_ids", "targets")
            }
            total = total + job.summed_loss(model, alone) / batch["loss_tokens"]
    total.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert logged(ours) == pytest.approx({1: total.item()}, rel=1e-5)
    job.assert_same_weights(ours.model, model)


@full
def test_evaluation_is_the_mean_over_all_targets(data, tmp_path):
    def count(prediction, compute_result):
        seen.append(int((prediction.label_ids != -100).sum()))
        return {"labels": sum(seen)} if compute_result else None

    loader, seen = job.held_out(data), []
    settings = {"per_device_eval_batch_size": 3, "batch_eval_metrics": True}
    ours = trainer(tmp_path, None, settings, eval_dataset={"web": loader}, compute_metrics=count)
    batches = list(job.held_out(data))
    total = sum(job.summed_loss(ours.model, batch).item() for batch in batches)
    mean = total / sum(int(batch["loss_tokens"]) for batch in batches)
    first = ours.evaluate()
    assert first["eval_web_loss"] == pytest.approx(mean, rel=1e-5)
    assert first["eval_web_labels"] == sum(int((b["targets"][:, :-1] >= 0).sum()) for b in batches)
    assert ours.evaluate()["eval_web_loss"] == first["eval_web_loss"]


@full
def test_the_best_checkpoint_outlives_the_limit_and_a_restart(data, tmp_path):
    def job_of(steps, *callbacks):
        def score(_):
            weights[ours.state.global_step] = ours.model.lm_head.weight.clone()
            return {"score": -abs(ours.state.global_step - 2)}

        best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
        settings = EVALUATED | best | {"max_steps": steps, "save_total_limit": 1}
        settings["restore_callback_states_from_checkpoint"] = True
        more = {"eval_dataset": job.held_out(data), "compute_metrics": score}
        ours = trainer(
            tmp_path, job.uneven_loader(data), settings, callbacks=list(callbacks), **more
        )
        ours.train()
        return ours

    weights = {}
    job_of(4, transformers.EarlyStoppingCallback(3))
    # The first job has used up one of the three.
    ours = job_of(20, transformers.EarlyStoppingCallback(3))
    assert (ours.state.global_step, ours.state.best_global_step) == (8, 2)
    assert list(logged(ours, "eval_score")) == [2, 4, 6, 8]
    assert job.steps_in(tmp_path / "checkpoints") == [2, 8]
    assert ours.state.best_model_checkpoint == f"{tmp_path}/checkpoints@2"
    assert torch.equal(ours.model.lm_head.weight, weights[2])


@full
def test_the_limit_spares_a_best_checkpoint_that_is_not_to_be_loaded(data, tmp_path):
    def score(_):
        return {"score": -ours.state.global_step}

    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 3}
    settings |= {"metric_for_best_model": "score", "save_total_limit": 1}
    more = {"eval_dataset": job.held_out(data), "compute_metrics": score}
    ours = trainer(tmp_path, job.uneven_loader(data), settings, **more)
    ours.train()
    assert job.steps_in(tmp_path / "checkpoints") == [1, 3]
    assert ours.state.best_model_checkpoint == f"{tmp_path}/checkpoints@1"


@full
def test_another_experiment_in_the_same_folder_does_not_get_the_first_model(data, tmp_path):
    def ours(**settings):
        return trainer(tmp_path, job.uneven_loader(data), {"max_steps": 1} | settings)

    ours().train()
    with pytest.raises(shardmill.InvalidError, match=r"learning_rate=0\.2 .*learning_rate=0\.1"):
        ours(learning_rate=0.2).train()
    assert ours(seed=1, max_steps=2).train(resume_from_checkpoint=True).global_step == 2


@full
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_resumes_bit_for_bit(data, tmp_path, precision):
    def job_of(name, *callbacks):
        settings = {"max_steps": 6, precision: True, "optim": "adamw_torch", "max_grad_norm": 1}
        settings["per_device_train_batch_size"] = 4
        ours = trainer(tmp_path / name, job.uneven_loader(data), settings, callbacks=[*callbacks])
        if precision == "fp16":
            # accelerate makes no scaler for the CPU. This one skips the first two steps.
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**50, backoff_factor=2.0**-20)
            ours.accelerator.scaler, ours.accelerator.native_amp = scaler, True
        ours.train()
        skipped = 2 if precision == "fp16" else 0
        assert ours.accelerator.native_amp
        assert ours.lr_scheduler.last_epoch == max(0, ours.state.global_step - skipped)
        return ours.model.state_dict()

    for step in 1, 4:
        job_of("broken", At(step, lambda control: setattr(control, "should_training_stop", True)))
    torch.testing.assert_close(job_of("broken"), job_of("whole"), atol=0, rtol=0)


@full
def test_padding_does_not_lower_the_figures_of_trl(data, words, tmp_path):
    settings = {"per_device_eval_batch_size": 1}
    ours = sft(tmp_path, job.uneven_loader(data), words, settings, eval_dataset=job.held_out(data))
    # A new model finds all tokens about equally likely.
    assert ours.evaluate()["eval_entropy"] == pytest.approx(math.log(200), rel=0.005)


@full
def test_epochs_are_counted_in_the_data(data, tmp_path):
    sizes = {"seq_len": 32, "global_batch_size": 128}
    settings = {"per_device_train_batch_size": 64, "num_train_epochs": 2, "eval_strategy": "epoch"}
    settings["save_strategy"] = "epoch"
    steps = -(-shardmill.Loader(data, **sizes).summary(1)[0]["rows"] // 128)
    stop = At(steps + 1, lambda control: setattr(control, "should_training_stop", True))
    for callbacks in [stop], []:
        more = {"eval_dataset": job.held_out(data), "callbacks": callbacks}
        ours = trainer(tmp_path, shardmill.Loader(data, **sizes), settings, **more)
        ours.train()
    assert logged(ours, "epoch") == {n: n / steps for n in range(1, 2 * steps + 1)}
    assert job.steps_in(tmp_path / "checkpoints") == [steps, steps + 1, 2 * steps]
    assert list(logged(ours, "eval_loss")) == [steps, steps + 1, 2 * steps]


@full
def test_a_signal_saves_and_stops_and_a_finished_run_trains_no_more(data, tmp_path):
    def job_of(*callbacks):
        settings = {"max_steps": 6, "save_steps": 1, "enable_jit_checkpoint": True}
        more = {"callbacks": list(callbacks), "run_options": {"mirrors": [tmp_path / "mirror"]}}
        ours = trainer(tmp_path / "run", job.uneven_loader(data), settings, **more)
        return ours.train().global_step, ours.run.state, ours

    class Publish(transformers.TrainerCallback):
        def on_train_end(self, *_, **__):
            pytest.fail("a model that is half trained was published")

    with pytest.raises(SystemExit) as exited:
        job_of(At(3, lambda _: os.kill(os.getpid(), signal.SIGTERM)), Publish())
    found = status(tmp_path / "run")
    assert (exited.value.code, found["state"], found["step"]) == (None, "stopped", 3)
    assert job_of()[:2] == (6, "finished")
    step, _, ours = job_of()
    reference = job.llama()
    losses = job.plain_loop(reference, job.uneven_loader(data), 6)
    assert (step, list(logged(ours).values())) == (6, pytest.approx(losses, rel=1e-5))
    job.assert_same_weights(ours.model, reference)
    assert job.steps_in(tmp_path / "mirror/checkpoints")[-1] == 6


@full
def test_the_strategy_no_saves_only_for_a_signal(data, tmp_path):
    def train(*callbacks):
        settings = {"max_steps": 4, "save_strategy": "no"}
        ours = trainer(tmp_path, job.uneven_loader(data), settings, callbacks=list(callbacks))
        return ours.train().global_step, job.steps_in(tmp_path / "checkpoints")

    assert train(At(2, lambda control: setattr(control, "should_training_stop", True))) == (2, [])
    assert train() == (4, [])
    with pytest.raises(SystemExit):
        train(At(1, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    assert train() == (4, [1])


@full
def test_a_rewind_takes_the_trainer_back_too(data, tmp_path):
    spoil = At(5, lambda _: ours.model.lm_head.weight.data.fill_(float("nan")))
    more = {"callbacks": [spoil], "run_options": {"max_rewinds": 1, "skip_around": 1}}
    ours = trainer(tmp_path, job.uneven_loader(data), {"max_steps": 12, "save_steps": 2}, **more)
    assert ours.train().global_step == 12
    losses = logged(ours)
    assert list(losses) == [1, 2, 3, 4, 8, 9, 10, 11, 12]
    assert all(4 < loss < 6 for loss in losses.values())


@full
def test_the_frozen_base_of_an_adapter_is_stored_once(data, tmp_path):
    import peft

    base = job.llama(hidden_size=256, intermediate_size=1024)
    size = sum(weight.nbytes for weight in base.parameters())
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    settings = {"max_steps": 4, "save_steps": 1}
    trainer(tmp_path, job.uneven_loader(data), settings, model=model).train()
    assert job.steps_in(tmp_path / "checkpoints") == [1, 2, 3, 4]
    files = filter(os.path.isfile, (tmp_path / "checkpoints").rglob("*"))
    assert sum(map(os.path.getsize, files)) < 1.2 * size


@full
def test_a_run_in_a_bucket_writes_nothing_under_its_name(data, tmp_path, bucket, monkeypatch):
    monkeypatch.chdir(tmp_path)
    place = f"{bucket}/{tmp_path.name}"
    ours = trainer(place, job.uneven_loader(data), {"max_steps": 2})
    ours.train()
    assert job.steps_in(f"{place}/checkpoints") == [2]
    with pytest.raises(shardmill.InvalidError, match="ckpt export"):
        ours.save_model()
    assert os.listdir(tmp_path) == ["trainer_output"]


@full
def test_what_cannot_be_honoured_is_refused_by_name(data, words, tmp_path):
    plain = {
        "auto_find_batch_size": True,
        "ignore_data_skip": True,
        "save_only_model": True,
        "save_on_each_node": True,
        "push_to_hub": True,
        "data_seed": 5,
        "train_sampling_strategy": "group_by_length",
        "dataloader_drop_last": True,
        "label_names": ["tags"],
        "include_num_input_tokens_seen": "non_padding",
        "accelerator_config": {"split_batches": True},
        "gradient_accumulation_steps": 3,
        "per_device_train_batch_size": 16,
        "max_steps": 1000,
        "num_train_epochs": 2,
    }
    of_sft = {
        "chat_template_path": "template.jinja",
        "dataset_text_field": "body",
        "eos_token": "w2",
        "padding_free": True,
        "max_length": 64,
        "pad_to_multiple_of": 5,
        "packing": True,
        "assistant_only_loss": True,
        "completion_only_loss": True,
    }
    for name, value in (plain | of_sft).items():
        loader = job.uneven_loader(data, epochs=1)
        with pytest.raises(shardmill.InvalidError, match=name):
            if name in plain:
                trainer(tmp_path, loader, {name: value}).train()
            else:
                sft(tmp_path, loader, words, {name: value})

    def ours(**more):
        settings = {"max_steps": 1, "save_total_limit": 2}
        return trainer(tmp_path, job.uneven_loader(data), settings, **more)

    (tmp_path / "checkpoint-5").mkdir()
    calls = {
        "data_collator": lambda: ours(data_collator=lambda rows: rows),
        "save_total_limit": lambda: ours(run_options={"keep_last": 1}).train(),
        "stock Trainer's": lambda: ours().train(resume_from_checkpoint=True),
        "init_from": lambda: ours().train(resume_from_checkpoint=f"{tmp_path}/checkpoint-5"),
        "must end": lambda: ours().evaluate(job.uneven_loader(data)),
        "push_to_hub": lambda: ours().push_to_hub(),
        "resume_from_checkpoint=False": lambda: ours().train() and ours().train(False),
    }
    for message, call in calls.items():
        with pytest.raises(shardmill.InvalidError, match=message):
            call()


def test_a_trainer_that_has_not_joined_its_job_is_told_how_to(data, tmp_path, monkeypatch):
    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=1, **QUIET)
    loader = shardmill.Loader(data, 8, 16, rank=0, world_size=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(shardmill.InvalidError, match=r"has not joined them.*use_cpu=True"):
        Trainer(job.llama(), arguments, train_dataset=loader)


def test_a_resume_says_so(data, tmp_path, caplog):
    for steps in 1, 2:
        assert "resumes" not in caplog.text
        settings = {"max_steps": steps, "per_device_train_batch_size": 2}
        trainer(tmp_path, shardmill.Loader(data, 8, 2), settings).train()
    assert f"{tmp_path} resumes at step 1" in caplog.text
