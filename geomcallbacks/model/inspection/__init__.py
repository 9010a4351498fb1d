"""Learning from the user's own steps how a group is run, and what its task and loss are."""
