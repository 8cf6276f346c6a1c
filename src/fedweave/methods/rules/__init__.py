"""Rules: from the clients' updates to one direction."""
