"""`shardmill train` on a stand-in for a GPU. Each rank also prints its host's waits."""

import json
import os
import sys

from shardmill.__main__ import main
from shardmill._train import backend
from support.late_gpu import LateGpu

gpu = LateGpu(2 + int(os.environ["RANK"]))


class Backend(backend.Backend):
    steps = 0

    def distribute(self):
        super().distribute()
        gpu.place(*self._model.parameters(), *self._model.buffers())
        self._timer._gpu = self._device

    def launch(self, step):
        gpu.begin_step()
        gpu.place_batch(self._batch)
        self.steps += 1
        return self.watched(super().launch, step)

    def finished(self, wait):
        return self.watched(super().finished, wait)

    def watched(self, method, argument):
        with gpu:
            result = method(argument)
        if gpu.seen:
            sys.stdout.write(json.dumps({"after": self.steps, "waits": gpu.seen[:3]}) + "\n")
            sys.stdout.flush()
        gpu.seen.clear()
        return result


backend.Backend = Backend
main(["train", *sys.argv[1:]])
