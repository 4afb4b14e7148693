"""What the link and the disk can do, and how large a state the machine has room and time for."""

import mmap
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ._bench import Bench

FULL_BYTES = 16 * 10**9
SMALL_BYTES = 4 << 20
# The peers write a state several times, so it is no larger than the disk takes in this long.
WRITE_SECONDS = 6
# Nor than this, since on a fast disk they are bound by one core, to about 1 GB/s.
WRITE_BYTES = 6 * 10**9
BLOCK = 8 << 20


def matrices(bench: Bench, size: int) -> list[torch.Tensor]:
    """About `size` bytes of zeros, in matrices about as large as a model's."""
    rows, columns = (256, 256) if bench.small else (2048, 4096)
    count = max(1, size // (4 * rows * columns))
    return [torch.zeros(rows, columns, device=bench.device) for _ in range(count)]


def link(bench: Bench, to_device: bool) -> float:
    """Bytes a second, for one long copy between the device and pinned memory."""
    size = SMALL_BYTES if bench.small else 1 << 30
    host = torch.ones(size, dtype=torch.uint8, pin_memory=bench.is_cuda)
    device = torch.ones(size, dtype=torch.uint8, device=bench.device)
    target, source = (device, host) if to_device else (host, device)
    return size / min(bench.seconds(lambda: target.copy_(source, True)) for _ in range(5))


def room(bench: Bench) -> int:
    """The largest state that fits the device twice and the host's memory four times."""
    if bench.small:
        return SMALL_BYTES
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        host = min(host, int(text))
    device = torch.cuda.mem_get_info(bench.device)[0] if bench.is_cuda else host // 2
    return min(FULL_BYTES, device // 2, host // 4)


def writable(bench: Bench) -> int:
    """The largest state that also fits the disk four times, and is written in good time."""
    block, start, written = os.urandom(BLOCK), time.perf_counter(), 0
    with (probe := bench.work / "probe").open("wb") as file:
        while written < (BLOCK if bench.small else 512 << 20):
            written += file.write(block)
        os.fsync(file.fileno())
    timely = WRITE_SECONDS * written / (time.perf_counter() - start)
    probe.unlink()
    return int(min(room(bench), timely, WRITE_BYTES, shutil.disk_usage(bench.work).free // 4))


def evict(folder: Path) -> list[Path]:
    """Drops the files in a folder from the page cache, and gives them."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return files


def disk(folder: Path) -> float:
    """Bytes a second, for reading a folder's files with 16 threads that keep nothing."""
    files = {path: path.stat().st_size for path in evict(folder)}
    blocks = [(path, at) for path, size in files.items() for at in range(0, size, BLOCK)]

    def read(thread: int) -> None:
        buffer = mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE)
        for path, at in blocks[thread::16]:
            try:
                file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            except OSError:
                file = os.open(path, os.O_RDONLY)
            os.preadv(file, [buffer], at)
            os.close(file)

    start = time.perf_counter()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(read, range(16)))
    return sum(files.values()) / (time.perf_counter() - start)
