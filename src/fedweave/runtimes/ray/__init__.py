"""Spreading work over a Ray cluster. Only `connection` can be imported where Ray is not installed."""
