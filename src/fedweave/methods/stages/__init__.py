"""Stages: corrections and new weights for updates, before the rule."""
