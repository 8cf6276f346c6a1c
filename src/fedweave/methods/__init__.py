"""The parts that methods are made of, and the presets that name them."""

# Importing a part registers its kind. The presets import all but these.
from fedweave.methods import presets
from fedweave.methods.local import optimizer

__all__ = ["optimizer", "presets"]
