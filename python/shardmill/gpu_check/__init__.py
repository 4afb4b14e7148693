"""`python -m shardmill.gpu_check`: tries the device paths on a real GPU, and measures them.

`__main__` runs each entry of `_parts.PARTS` in a `_worker` process of its own, so that a crashed
kernel or a hung collective costs only that part. It never touches CUDA itself.
"""
