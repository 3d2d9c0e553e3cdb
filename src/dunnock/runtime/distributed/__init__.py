"""Data parallelism over MPI: one call on the joined batch of several processes."""
