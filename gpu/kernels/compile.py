"""Compiles kernels.cu to kernels.ptx with NVRTC, which needs no GPU."""

import ctypes
import importlib.metadata
import re
from pathlib import Path

SOURCE = Path(__file__).with_name("kernels.cu")
PTX = SOURCE.with_suffix(".ptx")
OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17"]


def compile_kernels() -> str:
    wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
    folder = Path(str(wheel.locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.8"))
    nvrtc = ctypes.CDLL(str(folder / "libnvrtc.so.12"))
    program = ctypes.c_void_p()

    def text(what: str) -> str:
        size = ctypes.c_size_t()
        failed = getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if failed or getattr(nvrtc, f"nvrtcGet{what}")(program, buffer):
            raise RuntimeError(f"NVRTC gives no {what}")
        return buffer.value.decode()

    source = SOURCE.read_bytes()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None):
        raise RuntimeError("NVRTC cannot take the source")
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)):
        raise RuntimeError(text("ProgramLog"))
    # A driver refuses PTX that is labelled as newer than itself, and these kernels use nothing that
    # CUDA 12.0 lacks. NVIDIA's assembler holds each instruction to the label, and a test runs it.
    return re.sub(r"(?m)^\.version .*$", ".version 8.0", text("PTX")).rstrip() + "\n"


if __name__ == "__main__":
    PTX.write_text(compile_kernels())
