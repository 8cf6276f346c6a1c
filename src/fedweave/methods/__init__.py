"""The parts that methods are made of, and the presets that name them."""

# Importing a part registers its kind. The presets import all but these.
from fedweave.methods import presets, sparsify
from fedweave.methods.local import function, optimizer
from fedweave.methods.schedules import delayed
from fedweave.methods.stages import clip, staleness_weights

__all__ = ["clip", "delayed", "function", "optimizer", "presets", "sparsify", "staleness_weights"]
