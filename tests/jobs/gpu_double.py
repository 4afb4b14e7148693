"""Runs the package on the double of the driver, with CPU tensors standing in for CUDA ones.

The double then takes any address and does all work at once, so this tests the Python side's
addresses, shapes and fallbacks. Ordering is tested in `gpu/tests`.
"""

import ctypes
import logging
import os
import sys
import sysconfig
from pathlib import Path

import pytest

import shardmill
from shardmill import _native

libraries, folder = map(Path, sys.argv[1:])
os.environ.update(DOUBLE_ON_HOST="1", SHARDMILL_GPU_PATH="direct")
double = ctypes.CDLL(str(libraries / "libcuda.so"))
double.double_get.restype = ctypes.c_int64
# The first library of a name is the one that is found. PyTorch still needs NVIDIA's symbols.
ctypes.CDLL(str(libraries / "libcufile.so.0"))
for real in Path(sysconfig.get_path("platlib")).glob("nvidia/*/lib/libcufile.so.0"):
    ctypes.CDLL(str(real), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402

from shardmill import _cuda  # noqa: E402
from shardmill.__main__ import main  # noqa: E402
from shardmill.gpu_check import _bench, _copies, _speed  # noqa: E402
from support.device_waits import DeviceWaits  # noqa: E402

warnings = []
handler = logging.Handler(logging.WARNING)
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("shardmill").addHandler(handler)


def on_gpu(ordinal, **settings):
    """From now on all tensors count as being on that device."""
    _cuda.ordinal_of, _cuda.current_stream = lambda tensor: ordinal, lambda ordinal: 0
    for name, value in settings.items():
        double.double_set(ordinal, name.replace("_", " ", 1).encode(), ctypes.c_int64(value))
    warnings.clear()


def routes_of_a_right_run():
    """The paths of the batches, a save and a load."""
    data = folder / "data/zstd"
    loader = shardmill.Loader(data, 32, 4, document_masks=True)
    on_host = shardmill.Loader(data, 32, 4, document_masks=True, framework="numpy")
    for batch in [next(loader), loader.batch_at(2), next(loader), next(loader)]:
        for name, array in on_host.batch_at(int(batch["step"])).items():
            assert torch.equal(batch[name], torch.from_numpy(array)), name
    saved, loaded = torch.randn(50, 70).T, torch.zeros(70, 50)
    with shardmill.Checkpointer(folder / "store") as checkpoints:
        checkpoints.save(1, {"w": saved}).wait()
        checkpoints.load({"w": loaded})
    assert torch.equal(loaded, saved)
    routes = checkpoints.stats()["device"]
    return [route["path"] for route in (loader.stats()["device"], routes["save"], routes["load"])]


def on_the_double(part):
    """What a part of the GPU check finds."""
    (work := folder / f"{part.__module__}.{part.__name__}").mkdir()
    return part(_bench.Bench("cpu", folder, work, small=True))["found"]


def count(ordinal, *names):
    return sum(double.double_get(ordinal, name.encode()) for name in names)


on_gpu(0)
on_the_double(_bench.make_datasets)
assert "pinned (this objective" in on_the_double(_copies.batches)
assert "load by direct" in on_the_double(_copies.state)
for part in _copies.streams, _copies.race, _speed.snapshot:
    assert "no GPU" not in on_the_double(part)
assert routes_of_a_right_run() == ["pinned", "pinned", "direct"] and not warnings

on_gpu(1, fail_cuModuleLoadData=1)
assert routes_of_a_right_run() == ["plain"] * 3
assert len(warnings) == 2 and all("cuModuleLoadData failed" in text for text in warnings)

on_gpu(2, skip_copy_strided=1)
assert routes_of_a_right_run() == ["plain"] * 3
assert len(warnings) == 2 and all("differed" in text for text in warnings)

on_gpu(3)
_cuda.current_stream = lambda ordinal: 12345
loader = shardmill.Loader(folder / "data/zstd", 32, 4)
assert [int(next(loader)["step"]) for _ in range(3)] == [1, 2, 3]
assert loader.stats()["device"]["path"] == "plain" and "cuStreamWaitEvent" in warnings[0]

on_gpu(4)
os.environ["SHARDMILL_GPU_PATH"] = "plain"
assert routes_of_a_right_run() == ["plain"] * 3 and not warnings
assert double.double_get(4, b"calls cuLaunchKernel") == 0
del os.environ["SHARDMILL_GPU_PATH"]

# By default cuFile is not tried, whatever the machine has.
on_gpu(6)
assert routes_of_a_right_run() == ["pinned"] * 3 and not warnings
assert count(6, "direct reads") == 0 < count(0, "direct reads")

# A lack of device memory costs only the saves during which it lasts.
on_gpu(7, fail_cuMemAlloc_v2=1)
with shardmill.Checkpointer(folder / "full") as checkpoints:
    for step, path in enumerate(["plain", "pinned"]):
        checkpoints.save(step, {"a": torch.ones(9), "b": torch.zeros(9)}).wait()
        double.double_set(7, b"fail cuMemAlloc_v2", ctypes.c_int64(0))
        assert checkpoints.stats()["device"]["save"]["path"] == path
        _cuda._retry_at[7] = _cuda._retry_at[7] and 0.0
assert len(warnings) == 1 and "OUT_OF_MEMORY" in warnings[0]

# After start-up, steps with overlapped saves neither wait for the device nor allocate or pin.
COSTS = "host waits", "calls cuMemAlloc_v2", "calls cuMemHostRegister_v2", "calls cuMemFree_v2"
for ordinal, start_up in (8, "load"), (9, "overlap"):
    on_gpu(ordinal)
    model = torch.nn.Embedding(1000, 8)
    optimizer = torch.optim.SGD(model.parameters())
    loader = shardmill.Loader(folder / "data/zstd", 32, 4, document_masks=True)
    with shardmill.Checkpointer(folder / start_up) as checkpoints:
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        checkpoints.load(state) if start_up == "load" else checkpoints.overlap(optimizer)
        assert count(ordinal, "pinned bytes") >= 256 << 20
        checkpoints.overlap(optimizer)
        next(loader)
        before, waits = count(ordinal, *COSTS), DeviceWaits(model.parameters())
        for step in range(1, 21):
            with waits:
                batch = waits.place_batch(next(loader))
                loader._counts_of(batch)
                for part in shardmill.micro_batches(batch, 2):
                    shardmill.attention_mask(part)
                    model(part["input_ids"]).sum().backward()
            optimizer.step()
            if step % 5 == 0:
                with waits:
                    checkpoints.save(step, state)
        assert (waits.seen, count(ordinal, *COSTS)) == ([], before)
    assert count(ordinal, "pinned bytes") < 128 << 20 and count(ordinal, "faults") == 0

# The driver may fail in the check of the first batch.
on_gpu(5)
loader = shardmill.Loader(folder / "data/zstd", 32, 4)
staged = loader._loader.next_on(loader._feed.native)
on_gpu(5, fail_cuStreamWaitEvent=1)
first = loader._feed.tensors(staged, loader._loader.batch_at)
assert torch.equal(first["input_ids"], loader.batch_at(1)["input_ids"])
assert int(next(loader)["step"]) == 2 and "cuStreamWait" in loader.stats()["device"]["reason"]


def trained(name, *parts):
    """The losses and the batches' path of `shardmill train`, with a job for each of `parts`."""
    from shardmill._train.backend import Backend

    finished, losses, paths = Backend.finished, [], set()

    def note(backend, wait):
        paths.add(backend._feed.route()["path"])
        losses.extend(steps := finished(backend, wait))
        return steps

    flags = ["--data", folder / "data/zstd", "--model", "tiny", "--run-dir", folder / name]
    flags += ["--seq-len", 16, "--document-masks", "--micro-batch-size", 3, "--save-every", 2]
    flags += ["--warmup-steps", 1, "--decay", "none"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "finished", note)
        for steps in parts:
            with pytest.raises(SystemExit, match="0"):
                main(["train", *map(str, flags), "--steps", str(steps)])
    return [step["loss"] for step in losses], paths


# The trainer makes its batches on the device, and resumes from a save that it has overlapped.
_cuda.ordinal_of = lambda tensor: None
expected, _ = trained("on the host", 5)
on_gpu(10)
assert trained("on the device", 3, 5) == (expected, {"pinned"})
assert count(10, "calls cuLaunchKernel") > 0 and count(10, "faults") == 0
# A first batch that comes out wrong is made again on the host.
with pytest.MonkeyPatch.context() as patch:
    filled = _cuda.Feed._filled
    patch.setattr(_cuda.Feed, "_filled", lambda *it: filled(*it) | {"targets": torch.zeros(1)})
    assert trained("after a fault", 2) == (expected[:2], {"plain"})

# A child must neither use the driver nor hang, and the parent exits with batches on their way.
on_gpu(0)
loader = shardmill.Loader(folder / "data/zstd", 32, 4)
next(loader)
if (child := os.fork()) == 0:
    with pytest.raises(shardmill.Error, match="after a fork"):
        _native.Feed(0)
    del loader
    os._exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
assert int(next(loader)["step"]) == 2 and double.double_get(0, b"faults") == 0
