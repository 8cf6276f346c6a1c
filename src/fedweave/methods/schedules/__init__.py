"""Schedules: who trains, and when the server steps."""
