"""A graph over whole sequences, as one that takes a block of steps and carries a state."""
