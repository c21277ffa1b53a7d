"""The torch engine's int8 path on the CPU: kernels in Python, which Numba compiles for the processor."""
