"""Local programs: what a client does with the model."""
