"""Local training as a differentiable function of synthetic data."""
