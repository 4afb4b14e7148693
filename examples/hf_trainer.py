"""The transformers `Trainer` under `shardmill.Run`, alone or with DDP.

    pip install accelerate
    python examples/hf_trainer.py DATASET RUN STEPS

The run takes the place of the Trainer's DataLoader and of its checkpoints, so a resume reads no
batch twice and needs no `resume_from_checkpoint`.
"""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import shardmill


class SupervisedTrainer(transformers.Trainer):
    """`supervision` holds the arguments of `shardmill.Run`."""

    def __init__(self, loader: shardmill.Loader, supervision: dict[str, Any], **others: Any):
        super().__init__(**others)
        self._loader, self._supervision = loader, supervision
        self._loss: torch.Tensor | None = None

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        with contextlib.ExitStack() as self._stack:
            return super().train(*arguments, **keywords)

    def get_train_dataloader(self) -> Any:
        return self._batches()

    def _batches(self) -> Iterator[dict[str, Any]]:
        # This first runs when the Trainer has made its optimizer and asks for a batch.
        state = {"model": self.model_wrapped, "optimizer": self.optimizer, "loader": self._loader}
        state["schedule"] = self.lr_scheduler
        run = shardmill.Run(state=state, steps=self.args.max_steps, **self._supervision)
        self._run = self._stack.enter_context(run)
        for batch in run:
            # After a rewind the Trainer would log nothing until it was back where it had been.
            self.state.global_step = self._globalstep_last_logged = run.step - 1
            torch.manual_seed(run.seed)
            yield batch
        self.control.should_training_stop = True

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
        # A batch's targets are shifted already, so they are no `labels`.
        logits = model(**shardmill.model_inputs(inputs, model)).logits.float()
        self._loss = torch.nn.functional.cross_entropy(logits.mT, inputs["targets"])
        return self._loss

    def log(self, logs: dict[str, float], *_: Any, **__: Any) -> None:
        """With `logging_steps=1` the Trainer calls this at the end of each step."""
        if "learning_rate" in logs:
            self._run.record(self._loss, logs.get("grad_norm"), lr=logs["learning_rate"])


def main(data: str, location: str, steps: int) -> None:
    # Under torchrun this joins the other ranks, so it comes before the loader.
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        max_steps=steps,
        learning_rate=0.003,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=20,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=True,
    )
    loader = shardmill.Loader(data, seq_len=32, global_batch_size=8)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=loader.vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        attention_dropout=0.1,
    )
    model = transformers.LlamaForCausalLM(config)
    supervision = {"location": location, "save_every": 4, "callback": show}
    SupervisedTrainer(loader, supervision, model=model, args=arguments).train()


def show(figures: dict[str, float]) -> None:
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
