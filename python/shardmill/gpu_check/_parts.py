"""The parts of the check, in the order in which they run."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Part:
    name: str
    # As `module.function` in this package. It takes a `Bench`, and gives a dict of what it found.
    function: str
    what: str
    # A package without which it is skipped.
    needs: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)


# All others need these.
SET_UP = [
    Part("machine", "_bench.machine", "PyTorch can use the device"),
    Part("datasets", "_bench.make_datasets", "Made-up documents are ingested"),
]

PARTS = [
    Part("batches", "_copies.batches", "Batches equal the CPU's in every mode"),
    Part("streams", "_copies.streams", "Batches stay right on several busy streams"),
    Part("state", "_copies.state", "Strided and resharded state round-trips"),
    Part("race", "_copies.race", "An overlapped save races the optimizer, and is read back"),
    Part(
        "expandable",
        "_copies.expandable",
        "The last three pass with expandable_segments",
        environment=dict.fromkeys(
            ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"], "expandable_segments:True"
        ),
    ),
    Part("kill", "_recovery.saves", "A job that is killed during a save resumes"),
    Part("snapshots", "_recovery.snapshots", "A killed job resumes from its last snapshot"),
    Part("run", "_runs.no_syncs", "A step of Run never syncs, and a NaN is not saved"),
    Part("graph", "_runs.graph", "A Run captures and replays a CUDA graph between saves"),
    Part("fsdp", "_runs.fsdp", "FSDP2 over NCCL trains and resumes"),
    Part("gloo", "_runs.shared_device", "Two DDP ranks over gloo share the device"),
    Part("inputs", "_models.inputs", "model_inputs keeps documents apart", "transformers"),
    Part("train", "_models.train", "shardmill train resumes and replays", "transformers"),
    Part("attention", "_models.attention", "Each --attention has the same loss", "transformers"),
    Part("torchrun", "_models.torchrun", "train --fsdp --bf16 runs from scratch", "transformers"),
    Part("batch-time", "_speed.batches", "Getting a batch"),
    Part("snapshot-rate", "_speed.snapshot", "Snapshot"),
    Part("save-pause", "_speed.overlap", "Training blocked by an overlapped save"),
    Part("load-rate", "_speed.load", "Load into device memory, from a cold cache"),
]
