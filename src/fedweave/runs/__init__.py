"""Experiments: their files, running them, and the folders they leave."""
