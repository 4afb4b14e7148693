"""One side of `bucket.py`, in its own environment: `bucket_cases.py SIDE [THREADS] STATE_FILE`.

Each side saves twice and loads twice, and the second of each is timed.
"""

import hmac
import http.client
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from typing import Any

import torch
from safetensors.torch import load_file

Tensors = dict[str, torch.Tensor]
# A save and a load, each of a numbered step.
Side = tuple[Callable[[int], object], Callable[[int], object]]
BUCKET = "bench"
BARE_BYTES, BARE_THREADS = 64 << 20, 8


def ours(state: Tensors) -> Side:
    import shardmill

    checkpoints = shardmill.Checkpointer(f"s3://{BUCKET}/ours")
    return (
        lambda step: checkpoints.save(step, state).wait(),
        lambda step: shardmill.Checkpointer(f"s3://{BUCKET}/ours").load(state),
    )


def connector(state: Tensors, threads: str) -> Side:
    import torch.distributed.checkpoint as dcp
    from s3torchconnector._s3client import S3Client
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    region = os.environ["AWS_REGION"]
    client = S3Client(region, endpoint=os.environ["AWS_ENDPOINT_URL"])

    def storage(kind: Any, step: int, **options: int) -> Any:
        made = kind(region, f"s3://{BUCKET}/dcp/{step}", **options)
        # The classes take no endpoint.
        made.fs._client = client
        return made

    def save(step: int) -> None:
        dcp.save(state, storage_writer=storage(S3StorageWriter, step, thread_count=int(threads)))

    return save, lambda step: dcp.load(state, storage_reader=storage(S3StorageReader, step))


def request(method: str, key: str, body: list[memoryview]) -> http.client.HTTPResponse:
    """Signed, with no checksum of its body."""
    host, region = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"), os.environ["AWS_REGION"]
    now, path = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), f"/{BUCKET}/{key}"
    headers = {"host": host, "x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": now}
    names, scope = ";".join(headers), [now[:8], region, "s3", "aws4_request"]
    lines = [method, path, "", *(f"{name}:{value}" for name, value in headers.items())]
    digest = sha256("\n".join([*lines, "", names, "UNSIGNED-PAYLOAD"]).encode()).hexdigest()
    signature = f"AWS4{os.environ['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in [*scope, "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), digest])]:
        signature = hmac.digest(signature, part.encode(), "sha256")
    credential = "/".join([os.environ["AWS_ACCESS_KEY_ID"], *scope])
    proof = f"Credential={credential},SignedHeaders={names},Signature={signature.hex()}"
    headers["authorization"] = f"AWS4-HMAC-SHA256 {proof}"
    connection = http.client.HTTPConnection(host)
    headers |= {"connection": "close", "content-length": str(sum(map(len, body)))}
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response


def bare(state: Tensors) -> Side:
    """What the server takes: the tensors' own memory in large objects, unchecked and uncopied."""
    objects: list[list[memoryview]] = [[]]
    for tensor in state.values():
        if sum(map(len, objects[-1])) >= BARE_BYTES:
            objects.append([])
        objects[-1].append(memoryview(tensor.view(-1).view(torch.uint8).numpy()))

    def put(step: int, number: int) -> None:
        request("PUT", f"bare/{step}/{number}", objects[number]).close()

    def get(step: int, number: int) -> None:
        with request("GET", f"bare/{step}/{number}", []) as response:
            for memory in objects[number]:
                assert response.readinto(memory) == len(memory)

    def each(move: Callable[[int, int], None], step: int) -> None:
        with ThreadPoolExecutor(BARE_THREADS) as threads:
            list(threads.map(partial(move, step), range(len(objects))))

    return partial(each, put), partial(each, get)


def timed(side: Side, state: Tensors) -> dict[str, float]:
    figures, (save, load) = {}, side
    for step in 1, 2:
        # A save can then share nothing with the one before.
        torch._foreach_neg_(list(state.values()))
        start = time.perf_counter()
        save(step)
        figures["save"] = time.perf_counter() - start
    saved = {key: tensor.clone() for key, tensor in state.items()}
    for _ in range(2):
        torch._foreach_neg_(list(state.values()))
        start = time.perf_counter()
        load(step)
        figures["load"] = time.perf_counter() - start
        assert all(torch.equal(state[key], tensor) for key, tensor in saved.items())
    return figures


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    name, *arguments, file = sys.argv[1:]
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    make: Any = {"ours": ours, "connector": connector, "bare": bare}[name]
    print(json.dumps(timed(make(tensors, *arguments), tensors)))
