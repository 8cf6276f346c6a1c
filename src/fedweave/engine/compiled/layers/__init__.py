"""Each known torch function, forward and backward, as kernel instructions."""

from fedweave.engine.compiled.layers import (
    convolution,
    dense,
    elementwise,
    normalisation,
    pooling,
    rearranging,
    recurrent,
)

__all__ = ["convolution", "dense", "elementwise", "normalisation", "pooling", "rearranging", "recurrent"]
