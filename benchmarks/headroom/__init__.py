"""A bound on the CUDA kernels' speed that needs no GPU: `python -m benchmarks.headroom`."""
