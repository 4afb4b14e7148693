"""Run on several ranks: refusals.py FOLDER CASE... Each case is a function of this file."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from shardmill import Checkpointer, InvalidError, PerRank


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def subgroup_without_a_cpu_backend(folder):
    """Rank 2 takes no part in the saves."""
    pair = dist.new_group([0, 1], backend="cuda:gloo")
    count = dist.get_pg_count()
    if dist.get_rank() < 2:
        for step in (1, 2):
            with Checkpointer(folder, group=pair) as checkpoints:
                checkpoints.save(step, {"own": PerRank(dist.get_rank())})
                checkpoints.load(state := {"own": PerRank(None)})
            assert state["own"].value == dist.get_rank()
    assert dist.get_pg_count() == count
    dist.all_reduce(total := torch.ones(()), group=dist.new_group(timeout=timedelta(seconds=30)))
    assert total == dist.get_world_size()


def state_that_ddp_does_not_keep_equal(folder):
    class ErrorFeedback(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["error"] = torch.full_like(weight, dist.get_rank())

    checkpoints, model = Checkpointer(folder), DistributedDataParallel(network())
    (optimizer := ErrorFeedback(model.parameters(), {})).step()
    with pytest.raises(InvalidError, match=r"different values under optimizer/state/0\.bias/error"):
        checkpoints.save(1, {"model": model, "optimizer": optimizer})
    checkpoints.save(1, {"model": model, "optimizer": PerRank(optimizer)})
    optimizer.state.clear()
    checkpoints.load({"model": model, "optimizer": PerRank(optimizer)})
    assert (optimizer.state[model.module[0].bias]["error"] == dist.get_rank()).all()

    (model := network()).register_buffer("seen", torch.zeros(2))
    wrapped = DistributedDataParallel(model, broadcast_buffers=False)
    model.seen += dist.get_rank()
    with pytest.raises(InvalidError, match="different values under model/seen"):
        checkpoints.save(2, {"model": wrapped})


def optimizers_that_could_not_be_loaded(folder):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

    checkpoints, model = Checkpointer(folder), DistributedDataParallel(network())
    local = PostLocalSGDOptimizer(torch.optim.SGD(model.parameters()), PeriodicModelAverager(4))
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, overlap_with_ddp=True)
    for optimizer in (local, zero):
        with pytest.raises(InvalidError, match=f"optimizer is a {type(optimizer).__name__}"):
            checkpoints.save(1, {"model": model, "optimizer": optimizer})
    FullyShardedDataParallel(inside := network(), device_id=torch.device("cpu"))
    with pytest.raises(InvalidError, match=r"model is the inside of .*FSDP1"):
        checkpoints.save(1, {"model": inside})
    assert checkpoints.steps() == []
    checkpoints.save(1, {"own": PerRank({"model": model, "optimizer": local})})
    assert checkpoints.load({"own": PerRank({"model": model, "optimizer": local})}) == 1


def fsdp1_weights_in_each_form(folder):
    from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

    # The `state_dict` of torch 2.11 fails to offload a model that is on the CPU already.
    first_only = FullStateDictConfig(offload_to_cpu=torch.__version__ >= "2.16", rank0_only=True)
    forms = [(kind, None) for kind in StateDictType] + [(StateDictType.FULL_STATE_DICT, first_only)]
    for step, form in enumerate(forms):
        models = [network(), network()]
        nn.init.zeros_(models[1][1].weight)
        saved, loaded = (
            FullyShardedDataParallel(it, device_id=torch.device("cpu")) for it in models
        )
        for model in (saved, loaded):
            FullyShardedDataParallel.set_state_dict_type(model, *form)
        with Checkpointer(folder) as checkpoints:
            checkpoints.save(step, {"model": saved})
            checkpoints.load({"model": loaded})
        assert torch.equal(loaded(torch.eye(8)), saved(torch.eye(8)))
    assert first_only.rank0_only


def empty_buffers_under_ddp(folder):
    def build():
        (model := network()).register_buffer("table", torch.arange(1.0, 9), persistent=False)
        return model

    checkpoints = Checkpointer(folder)
    checkpoints.save(1, {"model": DistributedDataParallel(build())})
    checkpoints.load({"model": DistributedDataParallel(build())})
    model = build().to("meta").to_empty(device="cpu")
    for tensor in (*model.parameters(), model.table):
        tensor.data.zero_()
    with pytest.raises(InvalidError, match="model/table is a buffer"):
        checkpoints.load({"model": DistributedDataParallel(model)})


def buffers_of_each_rank_under_fsdp2(folder):
    def build(device, width):
        with torch.device(device):
            model = nn.Linear(8, width)
            table = torch.arange(8.0 * dist.get_rank(), 8 * dist.get_rank() + 8).cos()
        model.register_buffer("table", table, persistent=False)
        return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))

    # An odd width makes FSDP pad the last rank's shards.
    for width in 8, 7:
        checkpoints = Checkpointer(folder / str(width))
        checkpoints.save(1, {"model": (saved := build("cpu", width))})
        checkpoints.load({"model": (model := build("cpu", width))})
        assert torch.equal(model.table, saved.table)
        model = build("meta", width).to_empty(device="cpu")
        for weight in model.parameters():
            weight._local_tensor.data.fill_(0.5)
        model.table.data.copy_(saved.table if dist.get_rank() == 0 else torch.zeros(8))
        with pytest.raises(InvalidError, match="model/table is a buffer"):
            checkpoints.load({"model": model})


dist.init_process_group("gloo")
for name in sys.argv[2:]:
    globals()[name](Path(sys.argv[1]) / name)
dist.barrier()
dist.destroy_process_group()
