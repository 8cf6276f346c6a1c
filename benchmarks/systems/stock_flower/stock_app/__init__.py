"""A Flower app that uses nothing of fedweave."""
