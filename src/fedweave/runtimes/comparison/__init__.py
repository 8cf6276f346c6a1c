"""Comparing methods over seeds, with tuning and references."""
