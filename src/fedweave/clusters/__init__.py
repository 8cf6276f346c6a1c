"""How the heads of clusters learn from each other, whatever carries their messages."""
