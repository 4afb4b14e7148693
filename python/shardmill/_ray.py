"""An ingest's tasks on Ray. The plan, the tasks and the commit are Rust's."""

import contextlib
import os
import sys
from typing import Any

from . import _native
from ._errors import InvalidError, StorageError

# A task is repeatable, and a cluster of spot machines loses many workers.
RETRIES = 10


def ingest_task(folder: str, common: str, task: str) -> str:
    # Relative paths then mean what they do to the driver, on a shared filesystem.
    with contextlib.suppress(OSError):
        os.chdir(folder)
    return _native.run_ingest_task(common, task)


class Cluster:
    """Uses the caller's connection to Ray, or else makes one when the first task starts."""

    def __init__(self) -> None:
        try:
            import ray
        except ImportError:
            raise InvalidError("--executor ray needs Ray: pip install 'shardmill[ray]'") from None
        self._ray: Any = ray
        self._places: dict[Any, int] = {}
        self._ended: list[Any] = []
        self._exit = contextlib.ExitStack()
        # Ray prints its news, such as of a lost worker, where the results go.
        self._exit.enter_context(contextlib.redirect_stdout(sys.stderr))

    def start(self, common: str, tasks: list[str], cores: int) -> None:
        ray = self._ray
        if not ray.is_initialized():
            try:
                ray.init()
            except (OSError, ValueError) as error:
                raise InvalidError(f"cannot reach Ray; check RAY_ADDRESS: {error}") from error
            self._exit.callback(ray.shutdown)
        remote = ray.remote(num_cpus=cores, max_retries=RETRIES)(ingest_task).remote
        folder, shared = os.getcwd(), ray.put(common)
        self._places = {remote(folder, shared, task): at for at, task in enumerate(tasks)}

    def wait(self) -> tuple[int, str]:
        if not self._ended:
            # Each wait costs as much as there are tasks, so all that have ended are taken at once.
            running = list(self._places)
            self._ray.wait(running)
            self._ended, _ = self._ray.wait(running, num_returns=len(running), timeout=0)
        task = self._ended.pop()
        try:
            return self._places.pop(task), self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            raise StorageError(f"Ray failed, and the same command will go on: {error}") from error

    def close(self) -> None:
        with self._exit:
            for task in self._places:
                self._ray.cancel(task)
