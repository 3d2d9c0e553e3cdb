"""Routines: generators of the code that one thread block runs for each kind of kernel."""
