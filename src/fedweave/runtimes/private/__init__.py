"""Privacy in a simulation: the budget, and the parties to a hidden sum played in one process."""
