"""Secure sums for buffers and cohorts. The parties pass each other nothing but bytes."""
