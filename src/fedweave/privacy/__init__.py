"""Differential privacy and secure sums: their settings, arithmetic and protocol."""
