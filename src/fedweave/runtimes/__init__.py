"""What drives the server."""
