"""Privacy in a run: the budget, and both sides of a hidden sum."""
