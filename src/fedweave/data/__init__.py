"""From a file to clients: sources, partitions and preprocessing."""

# Importing a partition registers its kind.
from fedweave.data import rotation

__all__ = ["rotation"]
