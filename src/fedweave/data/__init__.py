"""From a file to clients: sources, partitions and preprocessing."""
