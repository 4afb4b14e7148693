"""Models of transformers, under `model_inputs` and `shardmill train`."""

import functools
import importlib.util
import json
import math
import socket
import subprocess
import sys
from itertools import pairwise
from typing import Any

import torch

from .. import Loader, micro_batches, model_inputs
from ._bench import VOCABULARY, Bench, Found, expect, run_all
from ._training import Losses, expect_losses

STEPS = 6
# Kernels in bf16 round differently from each other.
BF16_TOLERANCE = 2e-2


def _llama(width: int, layers: int) -> Any:
    import transformers

    sizes: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 32,
    }
    return transformers.LlamaConfig(**sizes)


def _attentions(bench: Bench) -> list[str]:
    """On the CPU, FlexAttention has no backward pass."""
    return ["sdpa", "eager", *["flex_attention"] * bench.is_cuda]


def _keeps_documents_apart(bench: Bench, attention: str, dtype: torch.dtype) -> None:
    import transformers

    torch.manual_seed(0)
    make: Any = transformers.AutoModelForCausalLM.from_config
    model = make(_llama(64, 2), attn_implementation=attention, dtype=dtype).to(bench.device)
    alone = make(_llama(64, 2), attn_implementation="eager").to(bench.device)
    alone.load_state_dict(model.state_dict())
    loader = Loader(bench.data("zstd"), 256, 8, document_masks=True, device=bench.device)
    # The first call tries the model, and reads its outputs.
    model_inputs(next(loader), model)
    with bench.no_sync():
        parts = micro_batches(next(loader), 4)
        arguments = [model_inputs(part, model) for part in parts]
    expect(any(len(part["cu_seqlens"]) > 5 for part in parts), "no row has two documents")
    for part, keywords in zip(parts, arguments, strict=True):
        ids, bounds = part["input_ids"].flatten(), part["cu_seqlens"].tolist()
        with torch.no_grad():
            packed = model(**keywords).logits.flatten(0, 1).float()
            right = torch.cat([alone(ids[None, a:b]).logits[0] for a, b in pairwise(bounds)])
        error = float(((packed - right).norm(dim=1) / right.norm(dim=1)).max())
        expect(error < (0.05 if dtype.itemsize == 2 else 0.005), f"logits differ by {error:.1%}")


def inputs(bench: Bench) -> Found:
    cases = [(name, torch.bfloat16) for name in _attentions(bench)] + [("sdpa", torch.float32)]
    if bench.is_cuda and importlib.util.find_spec("flash_attn"):
        cases.append(("flash_attention_2", torch.bfloat16))
    check = functools.partial(_keeps_documents_apart, bench)
    return run_all({f"{case[0]} in {case[1]}": functools.partial(check, *case) for case in cases})


def _python(*arguments: object) -> str:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    what = " ".join(command[2:5])
    expect(done.returncode == 0, f"{what} ended with {done.returncode}: {done.stdout[-500:]}")
    return done.stdout


def _train(bench: Bench, name: str, *flags: object, launcher: tuple[object, ...] = ()) -> Losses:
    run, data = bench.work / name, bench.data("zstd")
    place = "--data", data, "--run-dir", run, "--steps", STEPS, "--save-every", 3, "--json"
    sizes = "--seq-len", 128, "--global-batch-size", 4, "--micro-batch-size", 2
    printed = _python(*launcher, "shardmill.train", *place, *sizes, "--document-masks", *flags)
    job = json.loads(max(run.glob("ledger/*/job.json")).read_text())["body"]
    expect(job["device"] == bench.device_name(), f"it trained on {job['device']}")
    # NCCL_DEBUG prints there too.
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return {line["step"]: line["loss"] for line in lines}


def _bf16(bench: Bench) -> list[str]:
    """Most processors only emulate it, as GPUs before compute capability 8.0 do."""
    return ["--bf16"] * (bench.is_cuda and torch.cuda.get_device_capability(bench.device)[0] >= 8)


def train(bench: Bench) -> Found:
    flags = "--model", "tiny", *_bf16(bench)
    whole = _train(bench, "whole", *flags)
    expect(whole[STEPS] < whole[1], f"the loss did not fall: {whole}")
    resumed = _train(bench, "resumed", *flags, "--init-from", bench.work / "whole@3")
    expect(min(resumed) == 4, f"it resumed at step {min(resumed)}")
    expect_losses(resumed, whole, BF16_TOLERANCE)
    _python("shardmill", "replay", bench.work / "whole", "--step", 5)
    return {"found": f"the loss fell from {whole[1]:.3f} to {whole[STEPS]:.3f}"}


def attention(bench: Bench) -> Found:
    losses: list[Losses] = []

    def check(name: str) -> None:
        losses.append(_train(bench, name, "--model", "tiny", "--attention", name, *_bf16(bench)))
        expect_losses(losses[-1], losses[0], BF16_TOLERANCE)

    return run_all({name: functools.partial(check, name) for name in _attentions(bench)})


def torchrun(bench: Bench) -> Found:
    """The model is large enough to be built on the meta device, unless the check is small."""
    (_llama(64, 2) if bench.small else _llama(768, 4)).save_pretrained(bench.work / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = "--master-addr", "127.0.0.1", "--master-port", port
    launcher = "torch.distributed.run", "--nproc-per-node", 1, *address, "-m"
    flags = "--model", bench.work / "model", "--from-scratch", "--fsdp", "--bf16", "--lr", 0.001
    losses = _train(bench, "run", *flags, launcher=launcher)
    is_sane = abs(losses[1] - math.log(VOCABULARY)) < 1 and losses[STEPS] < losses[1]
    expect(is_sane, f"the losses are not those of a new model: {losses}")
    return {"found": f"the loss fell from {losses[1]:.3f} to {losses[STEPS]:.3f}"}
