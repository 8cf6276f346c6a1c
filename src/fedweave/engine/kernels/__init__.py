"""Numba kernels over raw float32 memory. They check nothing: `engine.compiled` sizes every access."""
