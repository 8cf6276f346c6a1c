"""Tables: from files to cells, from cells to typed columns, and from those to a model's inputs."""
