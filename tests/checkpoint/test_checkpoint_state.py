"""Everything that a state can hold comes back as it was, in one process."""

import collections
import copy
import enum
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from shardmill import Checkpointer, InvalidError, PerRank, Shard
from support.commands import run


@pytest.fixture
def store(tmp_path):
    with Checkpointer(tmp_path / "store") as checkpoints:
        yield checkpoints


def raw(tensor):
    return tensor.contiguous().view(torch.uint8)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def train(model, optimizer, steps=2):
    inputs = torch.linspace(-1, 1, 20).reshape(5, 4).sin()

    def loss():
        optimizer.zero_grad()
        value = model(inputs.to(model[0].weight.dtype)).square().mean()
        value.backward()
        return value.detach()

    return [optimizer.step(loss).item() for _ in range(steps)]


@pytest.mark.parametrize("codec", ["none", "float"])
def test_every_dtype_keeps_its_bits(tmp_path, codec):
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    dtypes = [dtype for dtype in dtypes if not str(dtype).startswith("torch.q")]
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.bool} <= set(dtypes)
    bits = torch.randint(256, (3, 4096), dtype=torch.uint8, generator=torch.manual_seed(0))
    saved = {str(d): (bits & 1 if d is torch.bool else bits).view(d) for d in dtypes}
    loaded = {}
    with Checkpointer(tmp_path, codec=codec) as checkpoints:
        checkpoints.save(1, saved)
        checkpoints.load(loaded)
    assert {key: tensor.dtype for key, tensor in loaded.items()} == {str(d): d for d in dtypes}
    assert all(torch.equal(raw(loaded[key]), raw(tensor)) for key, tensor in saved.items())


def odd_tensors(fill):
    def new(*shape):
        return fill(torch.arange(int(np.prod(shape)), dtype=torch.float32).reshape(shape))

    return {
        "scalar": new() + fill(torch.tensor(3.0)),
        "empty": new(0, 3),
        "transposed": new(300, 200).T,
        "sliced": new(6, 8)[1::2, 2:7:2],
        "channels_last": new(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": new(3, 1).expand(3, 4),
        "conjugate": torch.complex(new(3), new(3)).conj(),
        "negative": torch.complex(new(3), new(3)).conj().imag,
        "parameter": nn.Parameter(new(2, 2)),
        "sparse": new(3, 3).to_sparse(),
        "csr": new(3, 3).to_sparse_csr(),
        "array": new(4, 3).numpy(),
        "reversed": new(4, 3).numpy()[::-1, ::2],
        "big_endian": new(5).numpy().astype(">f4"),
    }


@pytest.mark.filterwarnings("ignore:Sparse")
def test_tensors_of_any_memory_layout_are_filled_in_place(store):
    saved, state = odd_tensors(lambda tensor: tensor), odd_tensors(torch.zeros_like)
    before = dict(state)
    store.save(1, saved)
    store.load(state)
    for key, tensor in saved.items():
        assert state[key] is before[key]
        if isinstance(tensor, np.ndarray):
            assert np.array_equal(state[key], tensor), key
        else:
            assert torch.equal(state[key].to_dense(), tensor.to_dense()), key


def test_a_wrapper_subclass_is_stored_as_its_inner_tensors(store):
    from torch.testing._internal.two_tensor import TwoTensor

    store.save(1, {"w": TwoTensor(torch.ones(3), torch.arange(3.0))})
    state = {"w": TwoTensor(torch.zeros(3), torch.zeros(3))}
    store.load(state)
    assert (state["w"].a.tolist(), state["w"].b.tolist()) == ([1, 1, 1], [0, 1, 2])


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantized_tensor_keeps_its_scale(store):
    saved = torch.quantize_per_tensor(torch.linspace(-1, 1, 9), 0.01, 3, torch.qint8)
    state = {"q": torch.quantize_per_tensor(torch.zeros(9), 1.0, 0, torch.qint8)}
    store.save(1, {"q": saved})
    store.load(state)
    assert torch.equal(state["q"], saved)


PLAIN = [
    *(None, True, 2**200, -0.0, 0.1 + 0.2, float("inf"), 1 + 2j, "é\ud83d", b"\0\xff"),
    *((1, [2, (3,)]), {1: "a", (2, 3): None}, {"$tuple": 1}, {3, 1}, frozenset("ab"), {}, []),
    *(collections.Counter("aab"), collections.OrderedDict(b=1, a=2), collections.deque([1], 5)),
    *(np.float32(0.1), np.int64(7), np.bool_(True), Path("a/b"), bytearray(b"x")),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])),
]


def test_plain_values_keep_their_types(store):
    store.save(1, dict(enumerate(PLAIN)))
    state = dict.fromkeys(range(len(PLAIN)))
    store.load(state)
    assert [repr(value) for value in state.values()] == [repr(value) for value in PLAIN]


def test_a_load_without_a_template_rebuilds_lists_tuples_and_odd_keys(store):
    one = torch.ones(1)
    saved = {"a/b": {"[0]": one, 7: one, "": one, "%2F": 3}, "list": [one] * 11, "pair": (one, 2)}
    store.save(1, saved)
    loaded = {}
    store.load(loaded)
    assert loaded == saved


def test_the_users_own_containers_are_updated_in_place(store):
    store.save(1, {"progress": {"tokens": 5}, "losses": [1.0, 2.0], "late": torch.ones(2)})
    progress, losses = {"tokens": 0}, []
    state = {"progress": progress, "losses": losses, "late": None}
    store.load(state)
    assert (progress, losses, state["late"].tolist()) == ({"tokens": 5}, [1.0, 2.0], [1, 1])


def test_random_generators_go_on_from_where_they_were(store):
    def generators(seed):
        all_kinds = [torch.Generator().manual_seed(seed), random.Random(seed)]
        return [*all_kinds, np.random.default_rng(seed), np.random.RandomState(seed)]

    def draw(first, *others):
        return [torch.rand((), generator=first).item(), *(other.random() for other in others)]

    saved, loaded = generators(1), generators(2)
    store.save(1, {"rng": PerRank(saved)})
    store.load({"rng": PerRank(loaded)})
    assert draw(*loaded) == draw(*saved)


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, amsgrad=True),
    "fused Adam": lambda p: torch.optim.Adam(p, lr=torch.tensor(0.01), fused=True),
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "Adafactor": torch.optim.Adafactor,
    "NAdam": torch.optim.NAdam,
    "ASGD": torch.optim.ASGD,
    "Adagrad": torch.optim.Adagrad,
    "LBFGS": lambda p: torch.optim.LBFGS(p, max_iter=3, lr=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_that_never_stepped_goes_on_exactly(store, name):
    def build(seed):
        model = network(seed)
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
        return {"optimizer": optimizer, "schedule": schedule, "model": model}

    def go_on(state):
        losses = train(state["model"], state["optimizer"])
        state["schedule"].step()
        return losses

    saved, loaded = build(0), build(1)
    go_on(saved)
    store.save(1, saved)
    store.load(loaded)
    assert go_on(loaded) + go_on(loaded) == go_on(saved) + go_on(saved)


def test_loading_step_0_takes_away_the_moments_of_later_steps(store):
    model = network(0)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    store.save(0, state)
    first = train(*state.values())
    store.load(state)
    assert train(*state.values()) == first


def test_optimizer_state_follows_names_and_not_the_order_or_the_number_of_optimizers(store):
    model, other = network(0), network(1)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    store.save(1, {"model": model, "optimizer": optimizer})
    backwards = list(other.parameters())[::-1]
    halves = [torch.optim.AdamW(backwards[:3]), torch.optim.AdamW(backwards[3:])]
    store.load({"model": other, "optimizer": halves})
    state = {**halves[0].state, **halves[1].state}
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert torch.equal(state[theirs]["exp_avg"], optimizer.state[ours]["exp_avg"])


def test_overwritten_hyperparameters_are_logged_or_can_be_kept(store, caplog):
    model = network(0)
    store.save(1, {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.5)})
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.25)}
    store.load(state, exclude="optimizer/groups")
    assert (state["optimizer"].param_groups[0]["lr"], caplog.text) == (0.25, "")
    store.load(state)
    assert state["optimizer"].param_groups[0]["lr"] == 0.5
    assert "lr 0.25 -> 0.5" in caplog.text


@pytest.mark.parametrize("kind", ["StepLR", "OneCycleLR"])
def test_a_schedules_progress_is_no_overwritten_hyperparameter(store, caplog, kind):
    def training(lr):
        model = network(0)
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
        arguments = (1,) if kind == "StepLR" else (lr, 10)
        schedule = getattr(torch.optim.lr_scheduler, kind)(optimizer, *arguments)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    saved = training(0.5)
    saved["optimizer"].step()
    saved["schedule"].step()
    store.save(1, saved)
    store.load(resumed := training(0.5))
    rates = [it["optimizer"].param_groups[0]["lr"] for it in (saved, resumed)]
    assert rates[0] == rates[1] and caplog.text == ""
    store.load(training(0.25))
    assert "initial_lr" in caplog.text


def test_parameters_saved_with_different_settings_cannot_share_a_group(store):
    model = network(0)
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[2].parameters()}]
    store.save(1, {"model": model, "optimizer": torch.optim.AdamW(groups)})
    merged = torch.optim.AdamW([*model[0].parameters(), *model[2].parameters()])
    with pytest.raises(InvalidError, match=r"0\.weight and 2\.weight are in one group"):
        store.load({"model": model, "optimizer": merged})


def test_keys_are_free_of_the_wrappers_prefixes(store):
    model, plain = network(0), network(1)
    expected = copy.deepcopy(model.state_dict())
    model[0] = checkpoint_wrapper(model[0])
    model[2] = torch.compile(model[2])
    wrapped = nn.DataParallel(torch.compile(model))
    optimizer = torch.optim.AdamW(wrapped.parameters())
    store.save(1, {"model": wrapped, "optimizer": optimizer})
    store.load({"model": plain, "optimizer": torch.optim.AdamW(plain.parameters())})
    torch.testing.assert_close(plain.state_dict(), expected, rtol=0, atol=0)
    store.save(2, {"model": network(2)})
    store.load({"model": wrapped})
    assert torch.equal(model[2].weight, network(2)[2].weight)


def test_a_submodule_named_module_keeps_its_name_and_extra_state_is_restored(store):
    class Counting(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.module, self.count = nn.Linear(1, 1), count

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    store.save(1, {"model": Counting(3)})
    model, everything = Counting(0), {}
    store.load({"model": model})
    store.load(everything)
    assert model.count == 3
    assert set(everything["model"]) == {"_extra_state", "module.weight", "module.bias"}


def test_weights_that_differ_cannot_be_loaded_into_tied_ones(store):
    def pair(tied):
        model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
        model[1].weight = model[0].weight if tied else model[1].weight
        return model

    tied, untied = pair(True), pair(False)
    store.save(1, {"model": tied})
    store.save(2, {"model": untied})
    store.load({"model": untied}, 1)
    assert torch.equal(untied[1].weight, tied[0].weight)
    with pytest.raises(InvalidError, match="are one tensor in the state, but differ"):
        store.load({"model": tied}, 2)

    rows = [Shard(row[None], (3, 3), (n, 0)) for n, row in enumerate(untied[0].weight)]
    store.save(3, {"model": {"0.weight": rows, "1.weight": untied[0].weight}})
    store.save(4, {"model": {"0.weight": rows, "1.weight": -untied[0].weight}})
    store.load({"model": tied}, 3)
    with pytest.raises(InvalidError, match="are one tensor in the state, but differ"):
        store.load({"model": tied}, 4)


def test_moments_need_a_named_parameter_of_their_shape(store):
    model = network(0)
    train(model, optimizer := torch.optim.AdamW(model.parameters()))
    store.save(1, {"model": model, "optimizer": optimizer})
    with pytest.raises(InvalidError, match="put its module in the state too"):
        store.load({"optimizer": optimizer})
    model[2] = nn.Linear(6, 5)
    with pytest.raises(InvalidError, match=r"2.weight/exp_avg is stored as \[2, 6\]"):
        store.load(
            {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, exclude="model/2"
        )


def test_what_an_optimizers_hooks_add_is_kept(store):
    def hooked(count):
        optimizer = torch.optim.SGD([torch.ones(1)])
        optimizer.register_state_dict_post_hook(lambda _, state: state.update(count=count))
        optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["count"]))
        return {"optimizer": optimizer}

    seen = []
    store.save(1, hooked(7))
    store.load(hooked(0))
    assert seen == [7]


def test_a_load_says_what_it_changes_in_a_schedule_and_removes_from_a_dict(store, caplog):
    def build(steps, progress):
        optimizer = torch.optim.SGD([torch.ones(1)])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"schedule": schedule, "progress": progress}

    store.save(1, build(10, {"step": 5, "seen": {"a": 1}}))
    store.load(state := build(20, {"step": 0, "tokens": 0, "seen": collections.defaultdict(int)}))
    assert "schedule: T_max 20 -> 10" in caplog.text and "removed ['tokens']" in caplog.text
    assert (state["progress"]["seen"]["a"], state["progress"]["seen"]["b"]) == (1, 0)


def test_an_expanded_tensor_cannot_take_different_values(store):
    store.save(1, {"w": torch.arange(4.0)})
    with pytest.raises(InvalidError, match="w is expanded"):
        store.load({"w": torch.zeros(1).expand(4)})


def test_declared_boxes_fused_parts_and_flat_ranges_make_up_one_tensor(store):
    whole = torch.arange(12 * 5.0).reshape(12, 5)
    sections = whole.split([6, 3, 3])
    parts = [torch.cat([section.chunk(2)[n] for section in sections]) for n in range(2)]
    store.save(1, {"w": [Shard.fused(part, [6, 3, 3], 0, n, 2) for n, part in enumerate(parts)]})

    box, flat = torch.zeros(4, 2), torch.zeros(70)
    store.load({"w": Shard(box, (12, 5), (5, 3))})
    assert torch.equal(box, whole[5:9, 3:])
    store.load({"w": Shard.flat(flat, (12, 5), -4)})
    assert flat.tolist() == [0] * 4 + whole.flatten().tolist() + [0] * 6
    store.load({"w": Shard.flat(flat[:9], Shard.fused(parts[1], [6, 3, 3], 0, 1, 2), 12)})
    assert torch.equal(flat[:9], parts[1].flatten()[12:21])


class Phase(enum.IntEnum):
    WARM_UP = 1


def nested(depth):
    return {"a": nested(depth - 1)} if depth else torch.ones(1)


def cyclic():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (nn.Linear(1, 1), "the state must be a dict"),
        ({}, "the state is empty"),
        ({"config": {"phase": Phase.WARM_UP}}, "config/phase is a Phase, which only pickle"),
        ({"f": [1, print]}, r"f/\[1\] is a builtin_function_or_method"),
        ({1.5: torch.ones(1)}, "has the key 1.5"),
        ({"names": np.array(["a"])}, "names is not a plain array of numbers"),
        ({"model": nn.Linear(1, 1, device="meta")}, "model/weight is on the meta device"),
        ({"model": nn.LazyLinear(1)}, "model/weight is not initialised"),
        ({"model": [nn.Linear(1, 1), nn.Linear(1, 1)]}, r"the state holds model/\w+ twice"),
        ({"w": Shard(torch.ones(2), (4,), (0,))}, "leave a gap in w"),
        ({"deep": nested(101)}, "more than 100 levels deep"),
        ({"loop": cyclic()}, "contains itself"),
    ],
)
def test_what_cannot_be_stored_is_named_and_nothing_is_committed(store, state, message):
    with pytest.raises(InvalidError, match=message):
        store.save(1, state).wait()
    assert store.steps() == []


def test_a_shard_that_does_not_fit_is_refused_at_once():
    with pytest.raises(InvalidError, match="does not lie in"):
        Shard(torch.ones(3), (4,), (2,))
    with pytest.raises(InvalidError, match="has 4 entries, but the tensor has 3"):
        Shard.fused(torch.ones(3), [4, 4], 0, 0, 2)


def test_arrays_and_values_need_no_torch(tmp_path):
    script = """
import sys, numpy, shardmill
checkpoints = shardmill.Checkpointer(sys.argv[1])
checkpoints.save(1, {"w": numpy.arange(3), "seen": (1, 2)})
state = {"w": numpy.zeros(3, int), "seen": None}
checkpoints.load(state)
print(state["w"], state["seen"], "torch" in sys.modules)
"""
    assert run([sys.executable, "-c", script, tmp_path]).stdout == "[0 1 2] (1, 2) False\n"
