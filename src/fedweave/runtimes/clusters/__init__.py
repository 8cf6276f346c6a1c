"""Simulating several clusters and the network between their heads."""
