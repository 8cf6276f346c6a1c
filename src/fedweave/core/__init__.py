"""What every method and runtime shares: updates, the flat view of a model, the parts' interfaces and the server."""
