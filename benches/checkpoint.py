"""Saves and loads of GPT-2's training state, beside PyTorch DCP and safetensors."""

import sys

from .harness import CACHE, Row, corpus, measure, note, scratch

STATE = CACHE / "gpt2-state.safetensors"
CASES = (sys.executable, "-m", "benches.checkpoint_cases")


def seconds(name: str, ours: float, peer_name: str, peer: float, target: float | None) -> Row:
    return Row(name, "s", ours, peer_name, peer, target, lower_is_better=True)


def case(name: str) -> dict[str, float]:
    note(f"  {name}")
    with scratch("checkpoint") as folder:
        return measure(*CASES, name, STATE, folder, env={"OMP_NUM_THREADS": "1"}).json()


def train_state() -> None:
    if not STATE.exists():
        note("Training GPT-2 for a few steps")
        measure(*CASES, "train", STATE, *corpus())


def run() -> list[Row]:
    train_state()
    disk, columns, pause = case("save_and_load"), case("rows_to_columns"), case("pause")
    size, memory = case("size"), case("memory")
    return [
        seconds("Durable save", disk["save"], "DCP", disk["dcp_save default"], 3),
        seconds("Durable save", disk["save"], "DCP, all cores", disk["dcp_save threads"], 3),
        seconds("Durable save", disk["save"], "safetensors", disk["safetensors_save"], 1.3),
        seconds("Durable save", disk["save"], "the bare disk", disk["disk_write"], None),
        Row("A job's first save, into fresh buffers", "s", disk["first_save"]),
        seconds("Cold load", disk["load"], "DCP", disk["dcp_load"], 2.5),
        seconds("Cold load", disk["load"], "the bare disk", disk["disk_read"], None),
        seconds("Rows to columns, 2 ranks", columns["load"], "DCP", columns["dcp_load"], 2.5),
        Row("Rows to columns, bytes read", "of those wanted", columns["read"], limit=1.15),
        Row("Training blocked", "memcpys", pause["blocked"] / pause["memcpy"], limit=1.2),
        seconds("Training blocked", pause["blocked"], "one memcpy", pause["memcpy"], None),
        seconds("Training blocked", pause["blocked"], "DCP", pause["dcp_blocked"], None),
        seconds("Blocked, overlapped", pause["overlapped"], "DCP", pause["dcp_blocked"], 10),
        Row("Save beside a busy Python loop", "of idle", pause["busy"] / pause["idle"], limit=2),
        Row("bf16 weights", "of their size", size["bfloat16"], limit=0.68),
        Row("The whole state", "of its size", size["all"]),
        Row("A save with 5% changed", "% written", 100 * size["second"], limit=5.5),
        Row("Memory beyond the snapshot", "MiB", memory["beyond"], limit=256),
        Row("Memory growth from save 10 to 100", "MiB", memory["growth"], limit=16),
    ]
