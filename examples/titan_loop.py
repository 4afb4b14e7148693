"""A loop in the shape of torchtitan's: FSDP2 with tensor parallelism, built on the meta device.

    torchrun --nproc-per-node 4 examples/titan_loop.py DATASET RUN STEPS [TP]

No rank ever holds the whole model. A killed run goes on exactly, or on another mesh to rounding.
"""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import shardmill

WIDTH, HEAD, LAYERS, SEQ_LEN = 64, 16, 2, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = functional.rms_norm(x, [WIDTH])
        q, k, v = (f(h).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(heads.transpose(1, 2).flatten(2))
        h = functional.rms_norm(x, [WIDTH])
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Transformer(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.output = nn.Linear(WIDTH, words, bias=False)
        self.register_buffer("positions", torch.empty(SEQ_LEN, WIDTH), persistent=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.embedding(ids) + self.positions)
        return self.output(functional.rms_norm(x, [WIDTH]))

    @torch.no_grad()
    def initialize(self) -> None:
        """Also before a resume, since no checkpoint holds a buffer that is not persistent."""
        angles = torch.arange(SEQ_LEN)[:, None] / 1e4 ** torch.linspace(0, 1, WIDTH)
        self.positions.copy_(0.02 * angles.sin())
        draw = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            whole = 0.02 * torch.randn(weight.shape, generator=draw)
            mesh, placements = weight.device_mesh, weight.placements
            weight.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None))


def parallelize(model: Transformer, mesh: DeviceMesh) -> None:
    for block in model.blocks:
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        plan |= {name: RowwiseParallel() for name in ("o", "down")}
        parallelize_module(block, mesh["tp"], plan)
        fully_shard(block, mesh=mesh["dp"])
    ends = {
        "embedding": ColwiseParallel(output_layouts=Replicate()),
        "output": RowwiseParallel(input_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tp"], ends)
    fully_shard(model, mesh=mesh["dp"])


def main(data: str, location: str, steps: int, tp: int = 2) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    loader = shardmill.Loader(data, SEQ_LEN, global_batch_size=8, mesh=mesh, device=device)
    with torch.device("meta"):
        model = Transformer(loader.vocab_size)
    parallelize(model, mesh)
    model.to_empty(device=device).initialize()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    state = {"model": model, "optimizer": optimizer, "loader": loader}

    with shardmill.Run(location, state, steps=steps, save_every=4, callback=show) as run:
        for batch in run:
            logits = model(batch["input_ids"])
            losses = functional.cross_entropy(logits.mT, batch["targets"], reduction="none")
            losses.mean().backward()
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            run.record(grad_norm=grad_norm, row_losses=losses.sum(1))
    dist.destroy_process_group()


def show(figures: dict[str, float]) -> None:
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
