"""The GPU paths, as far as they can run without a GPU. `gpu/tests` has the Rust side."""

import importlib.util
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import run
from support.paths import JOBS, ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux"),
]


@pytest.fixture(scope="module")
def double():
    return Path(run([ROOT / "tests/cuda/build"]).stdout.strip())


def test_the_ptx_is_what_the_source_compiles_to():
    script = runpy.run_path(str(ROOT / "gpu/kernels/compile.py"))
    assert script["compile_kernels"]() == script["PTX"].read_text(), "run `make ptx`"


def test_nvidias_assembler_takes_the_ptx_as_the_version_that_it_names(tmp_path):
    if not (triton := importlib.util.find_spec("triton")):
        pytest.skip("ptxas comes with PyTorch's CUDA builds")
    ptxas = Path(triton.origin).with_name("backends") / "nvidia/bin/ptxas"
    run([ptxas, "-arch=sm_90", ROOT / "gpu/kernels/kernels.ptx", "-o", tmp_path / "cubin"])


def test_the_package_runs_on_the_double(double, tmp_path):
    run([sys.executable, JOBS / "gpu_double.py", double, tmp_path])


def doctor(folder, **environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        # On a loaded machine the other probes may not end in time, which is not this test's matter.
        command = [sys.executable, "-m", "shardmill", "doctor", folder, "--seconds", "6", "--json"]
        report = json.loads(subprocess.run(command, capture_output=True).stdout)
    return report["gpu"]


def test_doctor_says_which_path_a_gpu_would_take_and_why(double, tmp_path):
    (store := tmp_path / "store").mkdir()
    on_double = {"LD_LIBRARY_PATH": double, "DOUBLE_ON_HOST": 1}
    found = doctor(store, **on_double, SHARDMILL_GPU_PATH="direct")
    assert (found["device"], found["path"]) == ("Double 0", "direct")
    found = doctor(store, **on_double)
    assert found["path"] == "pinned" and "SHARDMILL_GPU_PATH=direct" in found["reason"]

    old = tmp_path / "old.c"
    old.write_text("int cuInit(unsigned flags) { return 0; }")
    run(["cc", "-shared", old, "-o", tmp_path / "libcuda.so"])
    found = doctor(store, LD_LIBRARY_PATH=tmp_path)
    assert found["device"] is None and "the NVIDIA driver lacks cuGetErrorName" in found["reason"]
