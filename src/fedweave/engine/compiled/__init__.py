"""The compiled path: a model's calls, lowered to a list of kernel instructions."""
