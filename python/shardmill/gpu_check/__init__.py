"""`python -m shardmill.gpu_check`: tries the device paths on a real GPU, and measures them."""
