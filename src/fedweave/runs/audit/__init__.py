"""The leakage audit: what inverting their updates recovers of simulated clients."""
